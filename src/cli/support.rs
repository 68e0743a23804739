//! `quorumd support`.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use flate2::{Compression, write::GzEncoder};
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};

use super::{Failed, client::Destination, complain, say};
use crate::{
    disk,
    rpc::proto::quorumd::{SUPPORT, SupportFile, SupportRequest},
    support,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_FILES: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// Where to save the archive
    #[arg(default_value = "quorumd-support.tar.gz")]
    file: PathBuf,
    /// Overwrite an existing file
    #[arg(long)]
    force: bool,
}

pub async fn run(
    destinations: &[Destination],
    Options { file: path, force }: &Options,
) -> Result<(), Failed> {
    if path
        .symlink_metadata()
        .is_ok_and(|existing| !force || !existing.is_file())
    {
        return Err(format!("{} exists; --force overwrites a plain file", path.display()).into());
    }
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (destination, files) in destinations
        .iter()
        .zip(join_all(destinations.iter().map(gather)).await)
    {
        for SupportFile { name, content } in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(
                SystemTime::UNIX_EPOCH
                    .elapsed()
                    .map_or(0, |now| now.as_secs()),
            );
            archive.append_data(
                &mut header,
                format!(
                    "quorumd-support/{}/{}",
                    plain(&destination.name()),
                    plain(&name)
                ),
                &content[..],
            )?;
        }
    }
    disk::replace_durably(path, &archive.into_inner()?.finish()?)?;
    Ok(say(&format!(
        "saved {}. It has names and addresses, and no keys, tokens or etcd data.",
        path.display()
    ))?)
}

/// A node that does not answer is part of the report too.
async fn gather(destination: &Destination) -> Vec<SupportFile> {
    let ask = async {
        let files = destination
            .connect()
            .await?
            .exchange(SUPPORT, stream::iter([SupportRequest {}]))
            .await?;
        Ok::<_, Failed>(
            files
                .take(MAX_FILES)
                .try_collect()
                .await
                .map_err(|status| status.message().to_owned())?,
        )
    };
    let error = match tokio::time::timeout(ANSWER_TIMEOUT, ask).await {
        Ok(Ok(files)) => return files,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {ANSWER_TIMEOUT:?}"),
    };
    complain(&format!("warning: {}: {error}", destination.name()));
    let mut files = vec![SupportFile {
        name: "agent.error".to_owned(),
        content: error.into(),
    }];
    if let Destination::Local(paths) = destination {
        files.extend(support::collect(paths, None).await);
    }
    files
}

/// A name from a node cannot leave its folder when the archive is unpacked.
fn plain(name: &str) -> String {
    let keep = |(index, it): (usize, char)| {
        if it.is_ascii_alphanumeric() || (it == '.' && index > 0) {
            it
        } else {
            '-'
        }
    };
    name.chars().take(253).enumerate().map(keep).collect()
}
