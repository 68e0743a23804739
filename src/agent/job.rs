//! Work that takes too long for the loop. The loop starts it, and collects its result on a later
//! tick.

use tokio::task::JoinSet;

use super::channels::Wake;

/// At most one piece of work at a time. Dropping the job cancels it.
pub struct Job<T> {
    task: JoinSet<T>,
    wake: Wake,
}

impl<T: Send + 'static> Job<T> {
    pub fn new(wake: Wake) -> Job<T> {
        Job {
            task: JoinSet::new(),
            wake,
        }
    }

    /// The loop is woken when the work ends.
    pub fn start(&mut self, work: impl Future<Output = T> + Send + 'static) {
        let wake = self.wake.clone();
        self.task.spawn(async move {
            let result = work.await;
            // The runtime has one thread, so the loop cannot run before this task has ended.
            wake.notify_one();
            result
        });
    }

    /// True from the start until the result is taken, so that the loop sees even the quickest work.
    pub fn is_busy(&self) -> bool {
        !self.task.is_empty()
    }

    pub fn take_result(&mut self) -> Option<T> {
        self.task.try_join_next()?.ok()
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn finished_work_wakes_the_loop_and_counts_until_its_result_is_taken() {
        let wake = Wake::default();
        let mut job = Job::new(wake.clone());
        job.start(async { 7 });
        assert_eq!(job.take_result(), None);

        wake.notified().await;
        assert!(job.is_busy());
        assert_eq!(job.take_result(), Some(7));
        assert!(!job.is_busy());
    }

    #[tokio::test]
    async fn dropping_a_job_cancels_its_work() {
        let (held, released) = oneshot::channel::<()>();
        let mut job = Job::new(Wake::default());
        job.start(async move {
            let _held = held;
            std::future::pending::<()>().await;
        });
        drop(job);
        assert!(released.await.is_err());
    }
}
