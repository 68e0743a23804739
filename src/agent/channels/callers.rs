//! The other agents that have called lately. Each is a hint for discovery.

use std::{collections::BTreeMap, mem, net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

const MAX_CALLERS: usize = 64;
/// How long an agent that has called stays a hint.
const MEMORY: Duration = Duration::from_secs(60);

pub struct PeerCall {
    pub address: IpAddr,
    /// Its report has changed since the loop last asked for the callers.
    pub has_news: bool,
}

struct LastCall {
    at: Instant,
    has_news: bool,
}

/// The API notes each call here, and the loop takes them.
#[derive(Clone)]
pub struct Callers {
    calls: watch::Sender<BTreeMap<IpAddr, LastCall>>,
    wake: Arc<Notify>,
}

impl Callers {
    pub fn new(wake: Arc<Notify>) -> Callers {
        Callers {
            calls: watch::Sender::default(),
            wake,
        }
    }

    pub fn note(&self, caller: PeerCall) {
        self.calls.send_modify(|calls| {
            let earlier = calls.get(&caller.address);
            // A first call is news too, and so is one whose earlier news the loop has yet to take.
            let has_news = caller.has_news || earlier.is_none_or(|call| call.has_news);
            if earlier.is_some() || calls.len() < MAX_CALLERS {
                let at = Instant::now();
                calls.insert(caller.address, LastCall { at, has_news });
            }
            if has_news {
                self.wake.notify_one();
            }
        });
    }

    /// Every recent caller. Its news counts as heard from now on.
    pub fn take(&self) -> Vec<PeerCall> {
        let mut callers = Vec::new();
        self.calls.send_modify(|calls| {
            calls.retain(|_, call| call.at.elapsed() < MEMORY);
            for (address, call) in calls {
                callers.push(PeerCall {
                    address: *address,
                    has_news: mem::take(&mut call.has_news),
                });
            }
        });
        callers
    }
}
