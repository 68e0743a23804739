//! A connection lasts only as long as its certificate would get a new one in.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use rustls::pki_types::CertificateDer;
use tokio::time::sleep;
use tonic::Status;

use crate::{agent::channels::Latest, config::Config, pki};

/// Timers do not follow a step of the wall clock, so that is read this often.
const CLOCK_CHECK: Duration = Duration::from_secs(1);

/// Shared by a connection and its calls.
#[derive(Clone, Debug, Default)]
pub struct Revocation(Arc<AtomicBool>);

impl Revocation {
    pub fn check(&self) -> Result<(), Status> {
        if self.0.load(Ordering::Relaxed) {
            return Err(Status::unauthenticated(
                "this connection's certificate has expired, or its CA is no longer trusted",
            ));
        }
        Ok(())
    }

    /// Returns once the chain is revoked. The config decides, since the certificates that follow
    /// from it may come late. An empty chain, from maintenance mode, lasts until there is a config.
    pub async fn watch(&self, chain: &[CertificateDer<'static>], mut config: Latest<Config>) {
        loop {
            let cas = config
                .borrow_and_update()
                .as_ref()
                .map(|config| config.machine_cas());
            let Some(cas) = cas else {
                changed(&mut config).await;
                continue;
            };
            let Some(end) = pki::trusted_until(chain, &cas, SystemTime::now()) else {
                return self.0.store(true, Ordering::Relaxed);
            };
            tokio::select! {
                () = changed(&mut config) => {}
                () = wall_clock_reaches(end) => {}
            }
        }
    }
}

/// Never returns once the agent is stopping.
async fn changed(config: &mut Latest<Config>) {
    if config.changed().await.is_err() {
        std::future::pending().await
    }
}

async fn wall_clock_reaches(moment: SystemTime) {
    while let Ok(left) = moment.duration_since(SystemTime::now()) {
        sleep(left.min(CLOCK_CHECK)).await;
    }
}
