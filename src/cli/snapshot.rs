//! `quorumd snapshot`: saves a snapshot from a node, or lists the stored ones.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use tokio::signal::{
    ctrl_c,
    unix::{SignalKind, signal},
};

use super::{
    error::CliError,
    output::{complain, say, show},
    progress::metered,
    remote::Targets,
    render,
    verify::{self, Subject},
};
use crate::{
    backup::{BackupError, Encoding, Name, file, read_file, verified},
    disk::At,
    fleet::Connection,
    model::readable_size,
    rpc::proto::quorumd::{SnapshotList, snapshot_request::Source},
};

#[derive(clap::Args)]
pub struct Options {
    /// Where to save it. An existing file is replaced only by a whole snapshot. With --verify, the
    /// file to verify
    #[arg(required_unless_present_any = ["list", "verify"])]
    file: Option<PathBuf>,
    /// List the snapshots on the node and in its S3 store
    #[arg(long, conflicts_with_all = ["file", "stored", "database", "verify"])]
    list: bool,
    /// Download one that --list shows
    #[arg(long, value_name = "NAME", conflicts_with = "database")]
    stored: Option<String>,
    /// Copy the node's database file, which needs no quorum. It may lack the last moments of
    /// writes
    #[arg(long, conflicts_with = "verify")]
    database: bool,
    /// Restore FILE, the --stored one or else the newest stored one apart from the cluster, and
    /// print its revision, key count and age
    #[arg(long)]
    verify: bool,
    /// The snapshot is encrypted to this age identity. It is decrypted here, and not on the node
    #[arg(long, value_name = "FILE", requires = "verify")]
    identity: Option<PathBuf>,
    /// Restore it on this machine, with this etcd and the etcdutl beside it [default: on the node]
    #[arg(long, value_name = "PATH", requires = "verify")]
    etcd: Option<PathBuf>,
}

/// `targets` is called only if a node is needed.
pub async fn run(
    targets: impl FnOnce() -> Result<Targets, CliError>,
    options: &Options,
) -> Result<(), CliError> {
    let mut terminate = signal(SignalKind::terminate()).map_err(CliError::Runtime)?;
    // Returning drops the work, which deletes its unfinished files.
    tokio::select! {
        result = act(targets, options) => result,
        Ok(()) = ctrl_c() => Err(CliError::Interrupted),
        _ = terminate.recv() => Err(CliError::Interrupted),
    }
}

async fn act(
    targets: impl FnOnce() -> Result<Targets, CliError>,
    options: &Options,
) -> Result<(), CliError> {
    if options.verify {
        let request = verify::Request {
            subject: options.subject()?,
            identity: options.identity.as_deref(),
            etcd: options.etcd.as_deref(),
        };
        return verify::run(targets, request).await;
    }
    let agent = targets()?.connect_to_one().await?;
    match &options.file {
        Some(path) => save(&agent, options, path).await,
        None => list(&agent).await,
    }
}

impl Options {
    fn subject(&self) -> Result<Subject<'_>, CliError> {
        match (&self.file, &self.stored) {
            (Some(_), Some(_)) => Err(CliError::TwoToVerify),
            (Some(file), None) => Ok(match file.to_str() {
                Some(url) if url.starts_with("s3://") => Subject::Stored(url),
                Some(name) if Name::parse(name).is_some() && !file.exists() => {
                    Subject::Stored(name)
                }
                _ => Subject::File(file),
            }),
            (None, Some(name)) => Ok(Subject::Stored(name)),
            (None, None) => Ok(Subject::Newest),
        }
    }

    fn source(&self) -> Option<Source> {
        match &self.stored {
            Some(name) => Some(Source::Stored(name.clone())),
            None => self.database.then_some(Source::Database(true)),
        }
    }
}

async fn save(agent: &Connection, options: &Options, path: &Path) -> Result<(), CliError> {
    if let Ok(existing) = path.symlink_metadata()
        && !existing.is_file()
    {
        return Err(CliError::NotAPlainFile(path.to_owned()));
    }
    let snapshot = agent.snapshot(options.source()).await?;
    let pieces = metered("saving", snapshot);

    let (_, encoding) = Encoding::split(options.stored.as_deref().unwrap_or_default());
    let mut verdict = "and its hash is right";
    let length = if encoding.is_plain() {
        file::save(verified(pieces), path, 0).await?
    } else if encoding.is_encrypted {
        verdict = "still encrypted; --verify with --identity checks it";
        file::save(pieces, path, 0).await?
    } else {
        let draft = file::Draft::write(pieces, path, 0).await?;
        check_packed(draft.path()).await?;
        draft.keep_as(path)?
    };
    let length = readable_size(length);
    say(&format!("saved {}: {length}, {verdict}", path.display()))
}

async fn check_packed(path: &Path) -> Result<(), BackupError> {
    let packed = File::open(path).at("open", path)?;
    let snapshot = read_file(packed, path, None).await?;
    file::drain(verified(snapshot.pieces)).await
}

async fn list(agent: &Connection) -> Result<(), CliError> {
    let SnapshotList {
        snapshots,
        problems,
    } = agent.list_snapshots().await?;
    if snapshots.is_empty() && problems.is_empty() {
        complain("this node has no stored snapshots");
    }

    let rows: Vec<[String; 2]> = snapshots
        .into_iter()
        .map(|stored| [stored.name, readable_size(stored.size)])
        .collect();
    show(&render::columns(&rows))?;

    if !problems.is_empty() {
        return Err(CliError::UnlistedStores(problems));
    }
    Ok(())
}
