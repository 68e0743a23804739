//! A bounded history in memory, for log lines and events.

use std::collections::VecDeque;

use futures_util::{Stream, stream};
use tokio::sync::watch;

const CAPACITY: usize = 1000;

/// The latest thousand items, which any number of readers can follow. A slow reader misses items
/// and delays nobody.
#[derive(Clone)]
pub struct Ring<T>(watch::Sender<VecDeque<(u64, T)>>);

impl<T> Default for Ring<T> {
    fn default() -> Ring<T> {
        Ring(watch::Sender::default())
    }
}

impl<T: Clone + Send + Sync + 'static> Ring<T> {
    pub fn push(&self, item: T) {
        self.0.send_modify(|items| {
            let number = items.back().map_or(1, |(last, _)| last + 1);
            if items.len() == CAPACITY {
                items.pop_front();
            }
            items.push_back((number, item));
        });
    }

    /// Oldest first, each with its number. Numbers start at 1.
    pub fn items(&self) -> Vec<(u64, T)> {
        self.0.borrow().iter().cloned().collect()
    }

    /// Every item with a higher number, now and from now on.
    pub fn after(&self, number: u64) -> impl Stream<Item = (u64, T)> + use<T> {
        stream::unfold(
            (self.0.subscribe(), number),
            async |(mut receiver, seen)| {
                let items = receiver
                    .wait_for(|items| items.back().is_some_and(|(last, _)| *last > seen))
                    .await
                    .ok()?;
                let first_unseen = items.partition_point(|(number, _)| *number <= seen);
                let (number, item) = items.get(first_unseen)?.clone();
                drop(items);

                Some(((number, item), (receiver, number)))
            },
        )
    }
}
