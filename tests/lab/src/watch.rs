//! Background observers that measure outages while a cluster is changed.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::process::Pid;

use crate::{Gateway, Node, Session, ensure, eventually, processes::etcd_in};

/// Repeats steps, each in a thread of its own, until it is dropped.
#[derive(Default)]
struct Background {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Background {
    fn repeat(&mut self, pause: Duration, mut step: impl FnMut() + Send + 'static) {
        let is_over = self.is_over.clone();
        self.threads.push(thread::spawn(move || {
            while !is_over.load(Ordering::Relaxed) {
                step();
                thread::sleep(pause);
            }
        }));
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            thread.join().unwrap();
        }
    }
}

/// Counts how many members are down at once. A member is down from the end of its process until the
/// next one serves.
pub struct Watch {
    most_down: Arc<Mutex<Vec<String>>>,
    background: Background,
}

struct Watched {
    hostname: String,
    netns: String,
    etcd: Gateway,
    /// The last process that is known to have served.
    served: Option<Pid>,
}

impl Watched {
    fn is_down(&mut self) -> bool {
        let Some(pid) = etcd_in(&self.netns) else {
            return true;
        };
        // etcd completes no handshake on its client port before it has joined a quorum.
        if self.served != Some(pid) && self.etcd.served_certificate(2379).is_ok() {
            self.served = Some(pid);
        }
        self.served != Some(pid)
    }
}

impl Watch {
    /// Starts to watch the members, which must all be serving.
    pub fn start<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Watch {
        let watched = |node: &Node| Watched {
            hostname: node.hostname.clone(),
            netns: node.netns.clone(),
            etcd: node.etcd.clone(),
            served: node.etcd_pid(),
        };
        let mut members: Vec<Watched> = nodes.into_iter().map(watched).collect();
        let mut watch = Watch {
            most_down: Arc::default(),
            background: Background::default(),
        };
        let most_down = watch.most_down.clone();
        watch.background.repeat(Duration::from_millis(20), move || {
            let mut down: Vec<&mut Watched> = members.iter_mut().collect();
            // Check twice, since one pass is not a snapshot: a member may come back while the next
            // is being checked.
            down.retain_mut(|member| member.is_down());
            down.retain_mut(|member| member.is_down());
            let mut most_down = most_down.lock().unwrap();
            if down.len() > most_down.len() {
                *most_down = down.iter().map(|member| member.hostname.clone()).collect();
            }
        });
        watch
    }

    /// Ends the watch, and panics if two members were ever down at once.
    #[track_caller]
    pub fn saw_one_down_at_most(self) {
        drop(self.background);
        let most_down = self.most_down.lock().unwrap();
        assert!(
            most_down.len() <= 1,
            "these members were down at once: {most_down:?}"
        );
    }
}

/// Measures the longest time in which no member acknowledged a write. Its connections are kept
/// alive, so that the figure holds no handshakes.
pub struct Pulse {
    beats: Arc<Mutex<Beats>>,
    background: Background,
}

#[derive(Default)]
struct Beats {
    last: Option<Instant>,
    longest_gap: Duration,
}

impl Beats {
    fn record(&mut self) {
        let now = Instant::now();
        if let Some(last) = self.last.replace(now) {
            self.longest_gap = self.longest_gap.max(now - last);
        }
    }
}

impl Pulse {
    /// Each member gets `lanes` writers, which rest for `pause` after each write. Returns once one
    /// is acknowledged.
    pub fn start<'a>(
        nodes: impl IntoIterator<Item = &'a Node>,
        lanes: usize,
        pause: Duration,
    ) -> Pulse {
        let mut pulse = Pulse {
            beats: Arc::default(),
            background: Background::default(),
        };
        for node in nodes {
            for _ in 0..lanes {
                let mut session = Session::new(&node.etcd);
                let beats = pulse.beats.clone();
                pulse.background.repeat(pause, move || {
                    if session.put("pulse").is_ok() {
                        beats.lock().unwrap().record();
                    }
                });
            }
        }
        eventually("a first write", || {
            ensure(pulse.beats.lock().unwrap().last.is_some(), ())
        });
        pulse
    }

    /// Ends the writing. A gap that is still open counts too.
    pub fn longest_gap(self) -> Duration {
        let mut beats = self.beats.lock().unwrap();
        beats.record();
        beats.longest_gap
    }
}
