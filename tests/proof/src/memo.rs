//! Planning is most of a model check's work, and many states look the same to a planner.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex},
};

/// The results of one pure function. Like the checker's states, its inputs are told apart by a
/// 64-bit hash.
pub struct Memo<T>(Mutex<HashMap<u64, Arc<T>>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<T> Memo<T> {
    /// `compute` must go by `input` alone.
    pub(crate) fn get(&self, input: impl Hash, compute: impl FnOnce() -> T) -> Arc<T> {
        let mut hasher = DefaultHasher::new();
        input.hash(&mut hasher);
        let key = hasher.finish();
        if let Some(known) = self.0.lock().unwrap().get(&key) {
            return known.clone();
        }
        let result = Arc::new(compute());
        self.0.lock().unwrap().insert(key, result.clone());
        result
    }
}
