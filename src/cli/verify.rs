//! `quorumd snapshot --verify`: restores a backup apart from the cluster, and says what it holds.

use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, SystemTime},
};

use super::{
    backup_file::{BackupFile, read_identities},
    error::CliError,
    output::{say, show},
    progress::metered,
    remote::Targets,
    render::{self, fact},
};
use crate::{
    backup::{Snapshot, rehearse, time_in},
    disk::At,
    fleet::Connection,
    paths::Paths,
    rpc::proto::quorumd::Contents,
};

/// Which snapshot to verify.
pub enum Subject<'a> {
    File(&'a Path),
    Stored(&'a str),
    Newest,
}

pub struct Request<'a> {
    pub subject: Subject<'a>,
    pub identity: Option<&'a Path>,
    /// The etcd on this machine that restores it. Without one, the node does.
    pub etcd: Option<&'a Path>,
}

/// `targets` is called only if a node is needed.
pub async fn run(
    targets: impl FnOnce() -> Result<Targets, CliError>,
    request: Request<'_>,
) -> Result<(), CliError> {
    let identities = read_identities(request.identity)?;
    if let (Subject::File(path), Some(etcd)) = (&request.subject, request.etcd) {
        let file = BackupFile::local(path, identities)?;
        return report(&file, restore_here(&file, etcd).await?);
    }

    let connected = targets()?.connect_to_one().await;
    let agent = connected.map_err(|cause| CliError::NoRestorer(Box::new(cause)))?;
    let file = match request.subject {
        Subject::File(path) => BackupFile::local(path, identities)?,
        Subject::Stored(name) => BackupFile::download(&agent, name, identities).await?,
        Subject::Newest => BackupFile::download(&agent, &newest(&agent).await?, identities).await?,
    };
    let contents = match request.etcd {
        Some(etcd) => restore_here(&file, etcd).await?,
        None => agent.verify_snapshot(with_progress(&file).await?).await?,
    };
    report(&file, contents)
}

/// The newest in the S3 store if there is one, since that is what outlasts the nodes.
async fn newest(agent: &Connection) -> Result<String, CliError> {
    let list = agent.list_snapshots().await?;
    if !list.problems.is_empty() {
        return Err(CliError::UnlistedStores(list.problems));
    }
    let names = list.snapshots.into_iter().map(|stored| stored.name);
    let newest = names.max_by_key(|name| {
        let file = name.rsplit('/').next().unwrap_or(name);
        (name.starts_with("s3://"), time_in(file))
    });
    newest.ok_or(CliError::NothingStored)
}

async fn with_progress(file: &BackupFile) -> Result<Snapshot, CliError> {
    let snapshot = file.read().await?;
    Ok(Snapshot {
        size: snapshot.size,
        pieces: metered("restoring", snapshot),
    })
}

async fn restore_here(file: &BackupFile, etcd: &Path) -> Result<Contents, CliError> {
    // etcd's user has to get to its own folder below this one.
    let root = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o711))
        .tempdir()
        .at("create a folder in", &std::env::temp_dir())?;
    let contents = rehearse(with_progress(file).await?, etcd, &Paths::new(root.path())).await;
    contents.map_err(|cause| file.blame(cause))
}

fn report(file: &BackupFile, contents: Contents) -> Result<(), CliError> {
    let age = match file.taken() {
        Some((taken, source)) => format!("{}, {source}", age_of(taken)),
        None => "unknown, since its name gives no time".to_owned(),
    };
    say(&format!("{} restores", file.name.display()))?;
    show(&render::columns(&[
        fact("revision", contents.revision),
        fact("keys", contents.keys),
        fact("age", age),
    ]))
}

fn age_of(taken: SystemTime) -> String {
    let seconds = taken.elapsed().unwrap_or_default().as_secs();
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
