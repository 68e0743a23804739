//! Keeps a new cluster from being founded where snapshots of an earlier one exist.

use std::sync::Arc;

use super::{BackupError, Bucket, Folder};
use crate::{
    cloud::Cloud,
    config::S3,
    errand,
    model::{Blocker, Code},
};

/// A snapshot is proof that a cluster has existed, and a store that cannot be read may hold one.
pub async fn veto(folder: &Folder, s3: Option<&S3>, cloud: &Arc<Cloud>) -> Option<Blocker> {
    match find_snapshot(folder, s3, cloud).await {
        Ok(None) => None,
        Ok(Some(place)) => Some(Blocker::new(
            Code::SnapshotExists,
            format!("the snapshot {place} shows that a cluster has existed"),
            "Restore it with `quorumd recover --from`, or start an empty cluster with `quorumd bootstrap`.",
        )),
        Err(error) => Some(Blocker::new(
            Code::SnapshotExists,
            format!("a snapshot may show that a cluster has existed: {error}"),
            "Nothing is founded until the store answers. `quorumd bootstrap` overrides this.",
        )),
    }
}

/// The path or URL of a snapshot. The bucket is asked only if the folder has none.
async fn find_snapshot(
    folder: &Folder,
    s3: Option<&S3>,
    cloud: &Arc<Cloud>,
) -> Result<Option<String>, BackupError> {
    let listed = folder.clone();
    let mut files = errand::apart(async move { listed.list() }).await?;
    if let Some((file, _)) = files.pop() {
        return Ok(Some(folder.path.join(file).display().to_string()));
    }

    let Some(s3) = s3 else {
        return Ok(None);
    };
    let bucket = Bucket::open(s3, cloud).await?;
    let objects = bucket.list("").await?;
    Ok(objects.last().map(|(file, _)| bucket.url(file)))
}
