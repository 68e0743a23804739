//! Ends a stream whose reader has stopped reading.

use std::time::Duration;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{sync::mpsc, time::timeout};
use tonic::Status;

/// Drops the source once an item has waited for `patience`. A snapshot that is not read keeps etcd
/// from reusing its pages, until the quota is gone. A reader that comes back gets an error, so that
/// it does not take what it has for the whole.
pub fn while_read<T, E>(
    mut source: BoxStream<'static, Result<T, E>>,
    patience: Duration,
) -> BoxStream<'static, Result<T, E>>
where
    T: Send + 'static,
    E: From<Status> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let pump = async {
            while let Some(item) = source.next().await {
                timeout(patience, sender.send(item)).await?.ok();
            }
            Ok::<(), tokio::time::error::Elapsed>(())
        };
        let is_stalled = tokio::select! {
            pumped = pump => pumped.is_err(),
            () = sender.closed() => false,
        };
        drop(source);
        if is_stalled {
            let seconds = patience.as_secs();
            let message =
                format!("the stream was ended, since its data went unread for {seconds} s");
            sender
                .send(Err(Status::deadline_exceeded(message).into()))
                .await
                .ok();
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::time::sleep;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(20);

    /// A hundred items, from a source that holds on to `pin`.
    fn numbers(pin: &Arc<()>) -> BoxStream<'static, Result<u32, Status>> {
        let pin = pin.clone();
        while_read(
            stream::iter(0..100)
                .map(Ok)
                .inspect(move |_| _ = &pin)
                .boxed(),
            PATIENCE,
        )
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_gets_everything() {
        let mut stream = numbers(&Arc::new(()));
        for number in 0..100 {
            sleep(PATIENCE - Duration::from_secs(1)).await;
            assert_eq!(stream.next().await.unwrap().unwrap(), number);
        }
        assert!(stream.next().await.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_stops_frees_the_source_and_later_gets_an_error() {
        let pin = Arc::new(());
        let stream = numbers(&pin);
        sleep(PATIENCE + Duration::from_secs(1)).await;
        assert_eq!(Arc::strong_count(&pin), 1);

        let items: Vec<_> = stream.collect().await;
        assert!(items.last().unwrap().is_err());
    }
}
