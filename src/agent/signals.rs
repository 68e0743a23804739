//! The signals that stop the agent, and the one that has it read its config again.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    pub stop: Stop,
    pub reload: Signal,
}

pub struct Stop([Signal; 2]);

impl Signals {
    pub fn install() -> io::Result<Signals> {
        let stop = Stop([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]);
        Ok(Signals {
            stop,
            reload: signal(SignalKind::hangup())?,
        })
    }
}

impl Stop {
    pub async fn wait(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
