//! `quorumd recover`: shows what a recovery would do, asks for consent, and then has it done.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use futures_util::{StreamExt, future::ready};

use super::{
    client::Connection,
    error::CliError,
    output::{say, show},
    progress::metered,
    render,
};
use crate::{
    backup::{BackupError, Snapshot, file, verified},
    disk::At,
    etcd::Backend,
    rpc::proto::{
        machine::Data,
        quorumd::{RecoverRequest, StatusRequest, recover_request::Source},
    },
    status::Status,
};

/// The node knows an uploaded file by this many of its last bytes.
const ENDING_LENGTH: usize = 32;

#[derive(clap::Args)]
pub struct Options {
    /// A snapshot: a file here, or an s3:// URL that the node fetches [default: the node's own
    /// data]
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
    let request = RecoverRequest {
        source: checked_source(options).await?,
        skip_hash_check: options.skip_hash_check,
        dry_run: false,
        force: options.force,
    };

    preview(agent, &request, options).await?;
    if !options.yes && !is_confirmed().map_err(CliError::Prompt)? {
        return Err(CliError::NotConfirmed);
    }

    if let Some(path) = options.local_file() {
        upload(agent, path).await?;
    }
    let outcome = agent.recover(request).await?;
    say(&outcome.message)
}

/// What the node is to recover from. `None` is its own data.
async fn checked_source(options: &Options) -> Result<Option<Source>, CliError> {
    let Some(path) = options.local_file() else {
        return Ok(options.from.clone().map(Source::Url));
    };
    match check_file(path, options).await {
        Ok(ending) => Ok(Some(Source::Uploaded(ending))),
        Err(cause) => Err(CliError::CheckSnapshot {
            path: path.to_owned(),
            cause: Box::new(cause),
        }),
    }
}

/// Checks that the file is a snapshot, and returns its last bytes.
async fn check_file(path: &Path, options: &Options) -> Result<Vec<u8>, BackupError> {
    let file = File::open(path).at("open", path)?;
    if Backend::of(&file).is_none() {
        return Err(BackupError::NotADatabase);
    }

    let snapshot = Snapshot::open(path)?;
    let mut ending = vec![0; ENDING_LENGTH];
    let offset = snapshot.size.saturating_sub(ENDING_LENGTH as u64);
    file.read_exact_at(&mut ending, offset).at("read", path)?;

    if !options.skip_hash_check {
        file::drain(verified(metered("checking", snapshot))).await?;
    }
    Ok(ending)
}

/// Has the node make a dry run, and prints what the real one would do.
async fn preview(
    agent: &Connection,
    request: &RecoverRequest,
    options: &Options,
) -> Result<(), CliError> {
    let dry_run = RecoverRequest {
        dry_run: true,
        ..request.clone()
    };
    let verdict = agent.recover(dry_run).await;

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
    let messages = metered("uploading", Snapshot::open(path)?)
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
