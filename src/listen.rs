//! What every TCP server of the agent needs: a port that may be taken for now, and a limit on idle
//! sockets.

use std::{collections::VecDeque, io, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::sleep,
};

use crate::warnings::Warnings;

const BIND_RETRY: Duration = Duration::from_millis(200);
/// A failure to accept, such as a lack of file descriptors, would otherwise become a busy loop.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Tries until the port is free, and keeps a warning under `purpose` meanwhile.
pub async fn bind_when_free(
    purpose: &'static str,
    warnings: &Warnings,
    bind: impl Fn() -> io::Result<TcpListener>,
) -> TcpListener {
    loop {
        match bind() {
            Ok(listener) => {
                warnings.clear(purpose);
                return listener;
            }
            Err(cause) => warnings.set(purpose, format!("cannot listen for {purpose}: {cause}")),
        }
        sleep(BIND_RETRY).await;
    }
}

/// Waits for the next connection, past any failure.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => sleep(ACCEPT_RETRY).await,
        }
    }
}

/// A limited number of tasks, of which the oldest makes way for a new one. So idle sockets cannot
/// lock anyone out.
pub struct NewestTasks<T> {
    tasks: JoinSet<T>,
    oldest_first: VecDeque<AbortHandle>,
    limit: usize,
}

impl<T: Send + 'static> NewestTasks<T> {
    pub fn new(limit: usize) -> NewestTasks<T> {
        NewestTasks {
            tasks: JoinSet::new(),
            oldest_first: VecDeque::new(),
            limit,
        }
    }

    pub fn spawn(&mut self, task: impl Future<Output = T> + Send + 'static) {
        self.oldest_first.push_back(self.tasks.spawn(task));
        self.oldest_first.retain(|task| !task.is_finished());

        let surplus = self.oldest_first.len().saturating_sub(self.limit);
        for oldest in self.oldest_first.drain(..surplus) {
            oldest.abort();
        }
    }

    /// Waits for a task to finish by itself. The owner has to keep calling this, or the results
    /// pile up.
    pub async fn next_result(&mut self) -> T {
        while let Some(ended) = self.tasks.join_next().await {
            if let Ok(result) = ended {
                return result;
            }
        }
        std::future::pending().await
    }
}
