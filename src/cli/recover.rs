//! `quorumd recover`: shows what a recovery would do, asks for consent, and then has it done.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use futures_util::{StreamExt, TryStreamExt, future::ready};

use super::{
    backup_file::{BackupFile, read_identities},
    error::CliError,
    output::{say, show},
    progress::{JobLog, metered},
    remote::Targets,
    render,
};
use crate::{
    backup::{BackupError, Snapshot, verified},
    fleet::{CallError, Connection, rollback::Rollback},
    rpc::proto::{
        machine::Data,
        quorumd::{Outcome, RecoverRequest, StatusRequest, recover_request::Source},
    },
};

/// The node knows an uploaded file by this many of its last bytes.
const ENDING_LENGTH: usize = 32;

#[derive(clap::Args)]
pub struct Options {
    /// A snapshot, plain or in gzip, zstd, zip or tar: a file here, or an s3:// URL that the node
    /// fetches [default: the node's own data]
    #[arg(long, value_name = "FILE|URL")]
    from: Option<String>,
    /// The snapshot is encrypted to this age identity. It is decrypted here, and not on the node
    #[arg(long, value_name = "FILE", requires = "from")]
    identity: Option<PathBuf>,
    /// Accept a snapshot without checking its hash, such as a copy of etcd's member/snap/db
    #[arg(long, requires = "from")]
    skip_hash_check: bool,
    /// Go past nodes that listen and cannot say whether a quorum answers. A quorum that does
    /// answer still refuses
    #[arg(long)]
    force: bool,
    /// Roll a running cluster back to the snapshot. Every voter has to answer
    #[arg(long, requires = "from")]
    replace_running: bool,
    /// Go ahead without asking
    #[arg(long)]
    yes: bool,
}

impl Options {
    /// `None` unless the snapshot has to come from this machine.
    async fn file_to_upload(&self, agent: &Connection) -> Result<Option<BackupFile>, CliError> {
        let identities = read_identities(self.identity.as_deref())?;
        match self.from.as_deref() {
            Some(path) if !path.starts_with("s3://") => {
                BackupFile::local(Path::new(path), identities).map(Some)
            }
            Some(url) if identities.is_some() => {
                BackupFile::download(agent, url, identities).await.map(Some)
            }
            _ => Ok(None),
        }
    }
}

pub async fn run(targets: &Targets, options: &Options) -> Result<(), CliError> {
    if options.replace_running {
        return roll_back(targets, options).await;
    }
    let agent = targets.connect_to_one().await?;
    let request = prepare(&agent, options, None).await?;
    say(&agent.recover(request).await?.message)
}

async fn roll_back(targets: &Targets, options: &Options) -> Result<(), CliError> {
    let mut fleet = targets.fleet();
    let rollback = Rollback::prepare(&mut fleet, &mut JobLog::new()).await;
    let rollback = rollback.map_err(|error| error.leaving("This run has changed nothing."))?;
    let request = prepare(
        &rollback.restorer().connection,
        options,
        Some(rollback.voter_names()),
    )
    .await?;
    let successor = rollback
        .run(request, &mut fleet, &mut JobLog::new())
        .await?;
    say(&format!(
        "The cluster is rolled back. Its ID is now {successor}."
    ))
}

/// Does all that comes before the first change, and returns the request to make. A rollback has
/// voters to fence.
async fn prepare(
    agent: &Connection,
    options: &Options,
    to_fence: Option<String>,
) -> Result<RecoverRequest, CliError> {
    let mut request = RecoverRequest {
        source: options.from.clone().map(Source::Url),
        skip_hash_check: options.skip_hash_check,
        force: options.force,
        replace_running: options.replace_running,
        ..RecoverRequest::default()
    };
    let to_upload = options.file_to_upload(agent).await?;
    let mut to_check = None;
    if let Some(file) = &to_upload {
        let snapshot = file.read().await?;
        request.source = Some(Source::Uploaded(Vec::new()));
        request.size = snapshot.size;
        to_check = Some((file, snapshot));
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
    if let Some((file, snapshot)) = to_check {
        let ending = check(snapshot, options)
            .await
            .map_err(|cause| file.blame(cause))?;
        request.source = Some(Source::Uploaded(ending));
    }

    preview(agent, verdict, options).await?;
    if let Some(voters) = to_fence {
        say(&format!(
            "First etcd stops on {voters}, so the cluster is down until the snapshot is restored."
        ))?;
    }
    if !options.yes && !is_confirmed().map_err(CliError::Prompt)? {
        return Err(CliError::NotConfirmed);
    }

    if let Some(file) = &to_upload {
        upload(agent, file).await?;
    }
    Ok(request)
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
    let status = agent.status(StatusRequest::default()).await?.status;
    show(render::holdings(&status).trim_start())?;

    say(&verdict?.message)?;
    for line in consequences(&status.name, options) {
        say(&line)?;
    }
    Ok(())
}

async fn upload(agent: &Connection, file: &BackupFile) -> Result<(), CliError> {
    // A read error just ends the upload. The node then finds that the file's last bytes are not
    // those that were announced.
    let messages = metered("uploading", file.read().await?)
        .take_while(|piece| ready(piece.is_ok()))
        .filter_map(|piece| ready(piece.ok()))
        .map(|bytes| Data {
            bytes: bytes.into(),
        });
    Ok(agent.upload_snapshot(messages).await?)
}

fn consequences(node: &str, options: &Options) -> [String; 4] {
    let former_members = if options.replace_running {
        "Every member sets its data aside, and the others then join."
    } else {
        "Former members set their data aside and join. Make sure that those which do not answer are really down."
    };
    let (source, loss) = match options.from.as_deref() {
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
former_members.to_owned(),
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
