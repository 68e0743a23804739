//! `quorumd recover`: shows what a recovery would do, asks for consent, and then has it done.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::Path,
};

use futures_util::{StreamExt, TryStreamExt, future::ready};

use super::{
    client::{CallError, Connection},
    error::CliError,
    output::{say, show},
    progress::metered,
    render,
};
use crate::{
    backup::{BackupError, Snapshot, packing_of, unpacked, verified},
    disk::At,
    etcd::Backend,
    rpc::proto::{
        machine::Data,
        quorumd::{Outcome, RecoverRequest, StatusRequest, recover_request::Source},
    },
    status::Status,
};

/// The node knows an uploaded file by this many of its last bytes.
const ENDING_LENGTH: usize = 32;

#[derive(clap::Args)]
pub struct Options {
    /// A snapshot, plain or in gzip, zstd, zip or tar: a file here, or an s3:// URL that the node
    /// fetches [default: the node's own data]
    #[arg(long, value_name = "FILE|URL")]
    from: Option<String>,
    /// Accept a snapshot without checking its hash, such as a copy of etcd's member/snap/db
    #[arg(long, requires = "from")]
    skip_hash_check: bool,
    /// Go past nodes that listen and cannot say whether a quorum answers. A quorum that does
    /// answer still refuses
    #[arg(long)]
    force: bool,
    /// Go ahead without asking
    #[arg(long)]
    yes: bool,
}

impl Options {
    /// The snapshot to upload, if `--from` names a file on this machine.
    fn local_file(&self) -> Option<&Path> {
        let from = self.from.as_deref()?;
        if from.starts_with("s3://") {
            return None;
        }
        Some(Path::new(from))
    }
}

pub async fn run(agent: &Connection, options: &Options) -> Result<(), CliError> {
    let mut request = RecoverRequest {
        source: options.from.clone().map(Source::Url),
        skip_hash_check: options.skip_hash_check,
        force: options.force,
        ..RecoverRequest::default()
    };
    let mut to_check = None;
    if let Some(path) = options.local_file() {
        let snapshot = open(path).await.map_err(about(path))?;
        request.source = Some(Source::Uploaded(Vec::new()));
        request.size = snapshot.size;
        to_check = Some((path, snapshot));
    }

    let dry_run = RecoverRequest {
        dry_run: true,
        ..request.clone()
    };
    let verdict = match agent.recover(dry_run).await {
        // A file that cannot fit is not worth reading.
        Err(refusal) if refusal.is_for_lack_of_room() => return Err(refusal.into()),
        verdict => verdict,
    };
    if let Some((path, snapshot)) = to_check {
        let ending = check(snapshot, options).await.map_err(about(path))?;
        request.source = Some(Source::Uploaded(ending));
    }

    preview(agent, verdict, options).await?;
    if !options.yes && !is_confirmed().map_err(CliError::Prompt)? {
        return Err(CliError::NotConfirmed);
    }

    if let Some(path) = options.local_file() {
        upload(agent, path).await?;
    }
    let outcome = agent.recover(request).await?;
    say(&outcome.message)
}

fn about(path: &Path) -> impl Fn(BackupError) -> CliError {
    move |cause| CliError::CheckSnapshot {
        path: path.to_owned(),
        cause: Box::new(cause),
    }
}

/// The snapshot in a file. It is unpacked here, so that an agent of any release can take it.
async fn open(path: &Path) -> Result<Snapshot, BackupError> {
    let file = File::open(path).at("open", path)?;
    if let Some(packing) = packing_of(&file, path)? {
        return unpacked(file, packing).await;
    }
    if Backend::of(&file).is_none() {
        return Err(BackupError::NotADatabase);
    }
    Snapshot::in_file(file, path)
}

/// Reads the whole snapshot, and returns its last bytes.
async fn check(snapshot: Snapshot, options: &Options) -> Result<Vec<u8>, BackupError> {
    let mut pieces = metered("checking", snapshot);
    if !options.skip_hash_check {
        pieces = verified(pieces);
    }

    let mut ending = Vec::new();
    while let Some(piece) = pieces.try_next().await? {
        ending.extend_from_slice(&piece);
        ending.drain(..ending.len().saturating_sub(ENDING_LENGTH));
    }
    Ok(ending)
}

/// Prints what the recovery would do, by the verdict of a dry run.
async fn preview(
    agent: &Connection,
    verdict: Result<Outcome, CallError>,
    options: &Options,
) -> Result<(), CliError> {
    // How far each node's data goes is shown even if the node has refused.
    let reply = agent.status(StatusRequest::default()).await?;
    let status: Status = serde_json::from_str(&reply.json).map_err(CliError::UnreadableHoldings)?;
    show(render::holdings(&status).trim_start())?;

    say(&verdict?.message)?;
    for line in consequences(&status.name, options.from.as_deref()) {
        say(&line)?;
    }
    Ok(())
}

async fn upload(agent: &Connection, path: &Path) -> Result<(), CliError> {
    // A read error just ends the upload. The node then finds that the file's last bytes are not
    // those that were announced.
    let messages = metered("uploading", open(path).await?)
        .take_while(|piece| ready(piece.is_ok()))
        .filter_map(|piece| ready(piece.ok()))
        .map(|bytes| Data {
            bytes: bytes.into(),
        });
    Ok(agent.upload_snapshot(messages).await?)
}

fn consequences(node: &str, from: Option<&str>) -> [String; 4] {
    let (source, loss) = match from {
        Some(from) => (from, "Writes from after that snapshot are lost."),
        None => (
            "its own data",
            "It keeps every write that it knows to be committed. Later ones may be lost.",
        ),
    };
    [
        format!("{node} becomes the only voter of a new cluster, made from {source}."),
        loss.to_owned(),
        "The revision rises by at least 1,000,000,000 and all earlier ones are compacted, so watchers start over."
            .to_owned(),
        "Former members set their data aside and join. Make sure that those which do not answer are really down."
            .to_owned(),
    ]
}

fn is_confirmed() -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(false);
    }
    write!(io::stderr(), "Type yes to go ahead: ")?;

    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim() == "yes")
}
