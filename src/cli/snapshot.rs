//! `quorumd snapshot`.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Failed, client::Connection, complain, progress::metered, render, say};
use crate::{
    backup::{BackupError, Snapshot, file, verified},
    model::readable_size,
    rpc::proto::quorumd::{
        LIST_SNAPSHOTS, ListSnapshotsRequest, SNAPSHOT, SnapshotList, SnapshotPiece,
        SnapshotRequest, snapshot_request::Source,
    },
};

#[derive(clap::Args)]
pub struct Options {
    /// Where to save it. An existing file is replaced only by a verified snapshot
    #[arg(required_unless_present = "list")]
    file: Option<PathBuf>,
    /// List the snapshots on the node and in its S3 store
    #[arg(long, conflicts_with_all = ["file", "stored", "database"])]
    list: bool,
    /// Download one that --list shows
    #[arg(long, value_name = "NAME", conflicts_with = "database")]
    stored: Option<String>,
    /// Copy the node's database file, which needs no quorum. It may lack the last moments of writes
    #[arg(long)]
    database: bool,
}

pub async fn run(agent: &Connection, options: Options) -> Result<(), Failed> {
    let Some(path) = options.file else {
        return list(agent).await;
    };
    let source = options
        .stored
        .map(Source::Stored)
        .or(options.database.then_some(Source::Database(true)));
    tokio::select! {
        result = save(agent, source, &path) => result,
        // Returning deletes the unfinished file.
        Ok(()) = tokio::signal::ctrl_c() => Err("interrupted; nothing was saved".into()),
    }
}

async fn save(agent: &Connection, source: Option<Source>, path: &Path) -> Result<(), Failed> {
    if path
        .symlink_metadata()
        .is_ok_and(|existing| !existing.is_file())
    {
        return Err(format!("{} exists and is not a plain file", path.display()).into());
    }
    let mut replies = agent
        .exchange::<SnapshotPiece>(SNAPSHOT, stream::iter([SnapshotRequest { source }]))
        .await?;
    let first = replies
        .try_next()
        .await
        .map_err(BackupError::from)?
        .unwrap_or_default();
    let size = first.size;
    let pieces = stream::iter([Ok(first)])
        .chain(replies)
        .map_ok(|piece| piece.bytes.into())
        .err_into()
        .boxed();
    let length = file::save(
        verified(metered("saving", Snapshot { size, pieces })),
        path,
        0,
    )
    .await?;
    Ok(say(&format!(
        "saved {}: {}, and its hash is right",
        path.display(),
        readable_size(length)
    ))?)
}

async fn list(agent: &Connection) -> Result<(), Failed> {
    let SnapshotList {
        snapshots,
        problems,
    } = agent.call(LIST_SNAPSHOTS, ListSnapshotsRequest {}).await?;
    if snapshots.is_empty() && problems.is_empty() {
        complain("this node has no stored snapshots");
    }
    let rows: Vec<[String; 2]> = snapshots
        .into_iter()
        .map(|it| [it.name, readable_size(it.size)])
        .collect();
    io::stdout().write_all(render::columns(&rows).as_bytes())?;
    if problems.is_empty() {
        Ok(())
    } else {
        Err(problems.join("; ").into())
    }
}
