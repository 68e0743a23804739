//! `quorumd recover`.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use futures_util::{StreamExt, TryStreamExt, future::ready};

use super::{Failed, client::Connection, progress::metered, render, say};
use crate::{
    backup::{BackupError, Snapshot, file, verified},
    disk::At,
    etcd::Backend,
    rpc::proto::{
        machine::{Data, ETCD_RECOVER, Replies},
        quorumd::{
            Outcome, RECOVER, RecoverRequest, STATUS, StatusReply, StatusRequest,
            recover_request::Source,
        },
    },
    status::Status,
};

#[derive(clap::Args)]
pub struct Options {
    /// A snapshot: a file here, or an s3:// URL that the node fetches [default: the node's own data]
    #[arg(long, value_name = "FILE|URL")]
    from: Option<String>,
    /// Accept a snapshot without checking its hash, such as a copy of etcd's member/snap/db
    #[arg(long, requires = "from")]
    skip_hash_check: bool,
    /// Go past nodes that listen and cannot say whether a quorum answers. A quorum that does answer still refuses
    #[arg(long)]
    force: bool,
    /// Go ahead without asking
    #[arg(long)]
    yes: bool,
}

pub async fn run(
    agent: &Connection,
    Options {
        from,
        skip_hash_check,
        force,
        yes,
    }: Options,
) -> Result<(), Failed> {
    let path = from
        .as_deref()
        .filter(|from| !from.starts_with("s3://"))
        .map(Path::new);
    let source = match path {
        Some(path) => Some(Source::Uploaded(
            check(path, skip_hash_check)
                .await
                .map_err(|it| format!("{}: {it}", path.display()))?,
        )),
        None => from.clone().map(Source::Url),
    };
    let request = RecoverRequest {
        source,
        skip_hash_check,
        dry_run: true,
        force,
    };

    let verdict = agent.call::<_, Outcome>(RECOVER, request.clone()).await;
    let StatusReply { json } = agent.call(STATUS, StatusRequest::default()).await?;
    let status: Status = serde_json::from_str(&json)?;
    io::stdout().write_all(render::holdings(&status).trim_start().as_bytes())?;
    say(&verdict?.message)?;
    plan(&status.name, from.as_deref())
        .iter()
        .try_for_each(|line| say(line))?;
    if !yes && !is_confirmed()? {
        return Err("nothing was changed; --yes goes ahead".into());
    }

    if let Some(path) = path {
        // If the file cannot be read to its end, the node finds that it is not the one that was announced.
        let pieces =
            metered("uploading", Snapshot::open(path)?).take_while(|piece| ready(piece.is_ok()));
        let messages = pieces.filter_map(|piece| {
            ready(piece.ok().map(|bytes| Data {
                bytes: bytes.into(),
            }))
        });
        agent
            .exchange::<Replies>(ETCD_RECOVER, messages)
            .await?
            .try_next()
            .await
            .map_err(BackupError::from)?;
    }
    let Outcome { message } = agent
        .call(
            RECOVER,
            RecoverRequest {
                dry_run: false,
                ..request
            },
        )
        .await?;
    Ok(say(&message)?)
}

/// Returns the file's last bytes, by which the node knows it.
async fn check(path: &Path, skips_hash: bool) -> Result<Vec<u8>, BackupError> {
    let (file, mut ending) = (File::open(path).at("open", path)?, vec![0; 32]);
    Backend::of(&file).ok_or(BackupError::NotADatabase)?;
    let snapshot = Snapshot::open(path)?;
    file.read_exact_at(&mut ending, snapshot.size.saturating_sub(32))
        .at("read", path)?;
    if !skips_hash {
        file::drain(verified(metered("checking", snapshot))).await?;
    }
    Ok(ending)
}

fn plan(node: &str, from: Option<&str>) -> [String; 4] {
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
    Ok(io::stdin()
        .lines()
        .next()
        .transpose()?
        .is_some_and(|line| line.trim() == "yes"))
}
