//! Keeps what the platform says of this host, such as its name and its network, current and on
//! disk.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use crate::{
    errand,
    paths::Paths,
    platform::{Facts, Platform, PlatformError},
    warnings::Warnings,
};

const SUBJECT: &str = "platform";
const RETRY: Duration = Duration::from_secs(10);
const SAVE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct HostFacts {
    pub latest: watch::Sender<Facts>,
    platform: Arc<Platform>,
    paths: Paths,
}

impl HostFacts {
    /// Starts from the platform's answers of an earlier boot.
    pub fn load(platform: Arc<Platform>, paths: &Paths) -> HostFacts {
        HostFacts {
            latest: watch::Sender::new(Facts::load(paths)),
            platform,
            paths: paths.clone(),
        }
    }

    pub async fn refresh(&self) -> Result<(), PlatformError> {
        let Some(facts) = self.platform.facts().await? else {
            return Ok(());
        };
        if facts == *self.latest.borrow() {
            return Ok(());
        }
        let (to_save, paths) = (facts.clone(), self.paths.clone());
        let saved = errand::bounded(SAVE_PATIENCE, move || to_save.save(&paths)).await;
        if let Some(Err(error)) = saved {
            let cause = error.to_string();
            tracing::warn!(cause, "the platform's facts are not saved");
        }
        self.latest.send_replace(facts);
        Ok(())
    }

    /// For a node that already has its config, and so does not wait for the platform.
    pub async fn refresh_until_answered(self, warnings: Warnings) {
        while let Err(cause) = self.refresh().await {
            let warning =
                format!("the platform cannot be asked, so its last answers stand: {cause}");
            warnings.set(SUBJECT, warning);
            tokio::time::sleep(RETRY).await;
        }
        warnings.clear(SUBJECT);
    }
}
