//! How much callers may ask of the agent at once.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};
use tonic::Status;

use super::messages::Messages;
use crate::errand;

pub const MAX_REQUEST: usize = 64 << 10;
/// For each message of a snapshot or a bundle that is uploaded.
pub const MAX_PIECE: usize = 1 << 20;
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a caller may leave a stream's data unread.
pub const UNREAD_TIMEOUT: Duration = Duration::from_secs(20);

/// Operators' calls in progress, streams included.
static CALLS: Semaphore = Semaphore::const_new(256);
/// Configs in progress, of up to 4 MiB each. A config that is forwarded holds one permit of each
/// kind, so with a single kind two nodes could wait for each other.
static CONFIGS_FROM_OPERATORS: Semaphore = Semaphore::const_new(2);
static CONFIGS_FROM_NODES: Semaphore = Semaphore::const_new(2);
static SNAPSHOT_UPLOADS: Semaphore = Semaphore::const_new(1);
static REHEARSALS: Semaphore = Semaphore::const_new(1);
/// Each of these holds a thread for as long as the disk hangs, even after its caller has gone.
static DISK_WORK: Semaphore = Semaphore::const_new(32);

/// What it was taken for counts against its limit until this is dropped.
pub type Permit = SemaphorePermit<'static>;

pub fn count_call() -> Result<Permit, Status> {
    CALLS.try_acquire().map_err(|_| busy())
}

/// Waits for room to hold one more config in memory.
pub async fn count_config(is_from_node: bool) -> Result<Permit, Status> {
    let configs = if is_from_node {
        &CONFIGS_FROM_NODES
    } else {
        &CONFIGS_FROM_OPERATORS
    };
    await_room(configs).await
}

/// Runs the work on a thread of its own, so that a disk that hangs holds up only its caller.
pub async fn on_disk<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    let permit = await_room(&DISK_WORK).await?;
    errand::apart(async move {
        let _permit = permit;
        work.await
    })
    .await
}

async fn await_room(limit: &'static Semaphore) -> Result<Permit, Status> {
    match timeout(REQUEST_TIMEOUT, limit.acquire()).await {
        Ok(Ok(permit)) => Ok(permit),
        _ => Err(busy()),
    }
}

pub fn count_snapshot_upload() -> Result<Permit, Status> {
    SNAPSHOT_UPLOADS
        .try_acquire()
        .map_err(|_| Status::resource_exhausted("another snapshot is being uploaded"))
}

pub fn count_rehearsal() -> Result<Permit, Status> {
    REHEARSALS
        .try_acquire()
        .map_err(|_| Status::resource_exhausted("another snapshot is being verified"))
}

pub fn unless_stalled<T: Send + 'static>(upload: Messages<T>) -> Messages<T> {
    let pieces = stream::try_unfold(upload, async |mut upload| {
        let Ok(piece) = timeout(REQUEST_TIMEOUT, upload.try_next()).await else {
            return Err(Status::deadline_exceeded("the upload stalled for 30 s"));
        };
        Ok(piece?.map(|piece| (piece, upload)))
    });
    pieces.boxed()
}

fn busy() -> Status {
    Status::resource_exhausted("too many calls are in progress; try again")
}
