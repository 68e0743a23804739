//! What the tasks beside the agent's loop have to complain of. `status` shows it.

use std::collections::BTreeMap;

use tokio::sync::watch;

/// At most one warning for each subject. Clones share them.
#[derive(Clone, Default)]
pub struct Warnings(watch::Sender<BTreeMap<&'static str, String>>);

impl Warnings {
    pub fn set(&self, subject: &'static str, warning: String) {
        self.0.send_modify(|warnings| {
            warnings.insert(subject, warning);
        });
    }

    /// Sets the warning while the condition holds, and clears it otherwise.
    pub fn set_if(&self, holds: bool, subject: &'static str, warning: &str) {
        if holds {
            self.set(subject, warning.to_owned());
        } else {
            self.clear(subject);
        }
    }

    pub fn clear(&self, subject: &'static str) {
        self.0.send_modify(|warnings| {
            warnings.remove(subject);
        });
    }

    pub fn all(&self) -> Vec<String> {
        self.0.borrow().values().cloned().collect()
    }
}
