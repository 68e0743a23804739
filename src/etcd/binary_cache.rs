//! Finds the etcd binary at a path, and inspects it again whenever the file is replaced.

use std::{path::PathBuf, time::Duration};

use tokio::time::Instant;

use super::binary::{Binary, BinaryError, PATIENCE};
use crate::{
    disk::Stamp,
    errand::Errand,
    process::executable::{Access, can_enter, locate},
};

/// The user and group that Talos runs etcd as, so a data directory can move between the two.
const ETCD_USER: u32 = 60;
/// How long a failed inspection of an unchanged file stands.
const RETRY: Duration = Duration::from_secs(2);

pub struct BinaryCache {
    /// A path, or a bare name to look for in `PATH`.
    wanted: PathBuf,
    /// etcd's user must be able to enter these.
    directories: Vec<PathBuf>,
    access: Access,
    last: Option<Inspection>,
    question: Option<Question>,
}

/// An inspection that is under way.
struct Question {
    stamp: Stamp,
    answer: Errand<Result<Binary, BinaryError>>,
}

struct Inspection {
    stamp: Stamp,
    at: Instant,
    result: Result<Binary, BinaryError>,
}

impl BinaryCache {
    pub fn new(wanted: PathBuf, directories: Vec<PathBuf>) -> BinaryCache {
        BinaryCache {
            wanted,
            directories,
            access: Access::ByPath,
            last: None,
            question: None,
        }
    }

    /// A cache for a copy that the agent keeps in its own state directory.
    pub fn of_copy(&self, path: PathBuf) -> BinaryCache {
        BinaryCache {
            access: Access::ByDescriptor,
            ..BinaryCache::new(path, self.directories.clone())
        }
    }

    pub async fn current(&mut self) -> Result<Binary, BinaryError> {
        let Some(stamp) = locate(&self.wanted) else {
            self.question = None;
            return Err(BinaryError::Missing(self.wanted.clone()));
        };
        self.last.take_if(|last| last.stamp != stamp);
        self.question.take_if(|question| question.stamp != stamp);
        if let Some(last) = &self.last
            && (last.result.is_ok() || last.at.elapsed() < RETRY)
        {
            return last.result.clone();
        }

        let mut question = self.question.take().unwrap_or_else(|| self.ask(&stamp));
        // A binary that has failed before is not waited for again.
        let patience = if self.last.is_some() {
            Duration::ZERO
        } else {
            PATIENCE
        };
        match question.answer.within(patience).await {
            Some(result) => {
                let at = Instant::now();
                self.last = Some(Inspection {
                    stamp: stamp.clone(),
                    at,
                    result,
                });
            }
            None => self.question = Some(question),
        }
        match &self.last {
            Some(last) => last.result.clone(),
            None => Err(BinaryError::Unanswered(stamp.path)),
        }
    }

    fn ask(&self, stamp: &Stamp) -> Question {
        let (path, user, access) = (stamp.path.clone(), self.preferred_user(), self.access);
        Question {
            stamp: stamp.clone(),
            answer: Errand::start(async move { Binary::inspect(&path, user, access).await }),
        }
    }

    /// etcd's own user, if the agent may switch to it and it can get to etcd's files.
    fn preferred_user(&self) -> Option<u32> {
        let is_usable = rustix::process::geteuid().is_root()
            && self
                .directories
                .iter()
                .all(|path| can_enter(ETCD_USER, path));
        is_usable.then_some(ETCD_USER)
    }
}
