//! Defragments this node's etcd, beside the loop.

use std::time::Duration;

use tokio::{sync::oneshot, time::timeout};

use super::{
    channels::{OwnEtcd, Wake},
    job::Job,
};
use crate::{etcd::admin, plan::Answer};

const TIME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
enum DefragmentError {
    #[error("{}", .0.message())]
    Call(#[from] tonic::Status),
    #[error("it took over an hour")]
    TimedOut,
}

pub struct Defragmenter {
    etcd: OwnEtcd,
    job: Job<Result<(), DefragmentError>>,
    last_error: Option<DefragmentError>,
}

impl Defragmenter {
    pub fn new(etcd: OwnEtcd, wake: Wake) -> Defragmenter {
        Defragmenter {
            etcd,
            job: Job::new(wake),
            last_error: None,
        }
    }

    /// An operator who asked for it gets the answer from the work itself, so that other commands
    /// need not wait for it.
    pub fn start(&mut self, operator: Option<oneshot::Sender<Answer>>) {
        let etcd = self.etcd.clone();
        self.job.start(async move {
            let result = match timeout(TIME_LIMIT, defragment(&etcd)).await {
                Ok(result) => result,
                Err(_) => Err(DefragmentError::TimedOut),
            };
            if let Some(operator) = operator {
                let answer = match &result {
                    Ok(()) => Answer::Done("the database was defragmented".to_owned()),
                    Err(error) => Answer::Refused(error.to_string()),
                };
                // The operator may have stopped waiting.
                operator.send(answer).ok();
            }
            result
        });
    }

    pub fn is_busy(&self) -> bool {
        self.job.is_busy()
    }

    /// If a defragmentation has just ended, returns whether it worked.
    pub fn collect(&mut self) -> Option<bool> {
        let ended = self.job.take_result()?;
        let result = ended.as_ref().map_err(ToString::to_string);
        tracing::info!(?result, "the defragmentation is over");
        self.last_error = ended.err();
        Some(self.last_error.is_none())
    }

    pub fn warning(&self) -> Option<String> {
        let cause = self.last_error.as_ref()?;
        Some(format!("the last defragmentation failed: {cause}"))
    }
}

async fn defragment(etcd: &OwnEtcd) -> Result<(), DefragmentError> {
    let channel = etcd.connect().await?;
    Ok(admin::defragment(&channel).await?)
}
