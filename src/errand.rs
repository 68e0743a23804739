//! Work that may hang, because it touches a disk or runs a program. The agent has one thread, so
//! such work gets another, and is waited for only so long.

use std::time::Duration;

use tokio::{
    runtime::Handle,
    sync::oneshot,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

/// Dropping it cancels the work at its next `await`. A system call that hangs keeps its thread.
pub struct Errand<T> {
    receiver: Option<oneshot::Receiver<T>>,
    result: Option<T>,
    started: Instant,
}

impl<T: Send + 'static> Errand<T> {
    pub fn start(work: impl Future<Output = T> + Send + 'static) -> Errand<T> {
        let (mut sender, receiver) = oneshot::channel();
        let runtime = Handle::current();
        spawn_blocking(move || {
            let result = runtime.block_on(async {
                tokio::select! {
                    biased;
                    () = sender.closed() => None,
                    result = work => Some(result),
                }
            });
            result.and_then(|result| sender.send(result).ok());
        });
        Errand {
            receiver: Some(receiver),
            result: None,
            started: Instant::now(),
        }
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns once the result is there to be taken.
    pub async fn ended(&mut self) {
        let Some(receiver) = &mut self.receiver else {
            return;
        };
        let Ok(result) = receiver.await else {
            // The runtime is shutting down, and has dropped the work.
            return std::future::pending().await;
        };
        self.receiver = None;
        self.result = Some(result);
    }

    /// Takes the result, if it is there by the time that the errand is `patience` old. So only the
    /// first of several calls waits.
    pub async fn within(&mut self, patience: Duration) -> Option<T> {
        let deadline = self.started + patience;
        timeout_at(deadline, self.ended()).await.ok()?;
        self.result.take()
    }
}

/// Runs the work on a thread of its own, and waits for as long as it takes.
pub async fn apart<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let mut errand = Errand::start(work);
    errand.ended().await;
    errand
        .result
        .expect("an errand that has ended has a result")
}

/// `None` if the work takes longer than `patience`. It may then still have its effect.
pub async fn bounded<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    Errand::start(async move { work() }).within(patience).await
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn work_that_blocks_holds_up_nothing_and_gives_its_result_later() {
        let (release, released) = mpsc::channel();
        let mut errand = Errand::start(async move { released.recv().unwrap() });
        assert_eq!(errand.within(Duration::from_millis(1)).await, None);

        release.send(7).unwrap();
        errand.ended().await;
        assert_eq!(errand.within(Duration::ZERO).await, Some(7));
    }

    #[tokio::test]
    async fn dropping_an_errand_cancels_its_work() {
        let (held, released) = oneshot::channel::<()>();
        drop(Errand::start(async move {
            let _held = held;
            std::future::pending::<()>().await;
        }));
        assert!(released.await.is_err());
    }
}
