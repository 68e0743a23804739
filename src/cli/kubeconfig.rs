//! `quorumd kubeconfig`: fetches an administrator's credentials for Kubernetes.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use flate2::read::GzDecoder;

use super::{
    error::CliError,
    output::{say, show},
};
use crate::{config::MAX_BYTES, disk, fleet::Connection, text::printable};

#[derive(clap::Args)]
pub struct Options {
    /// Where to save it, or - for standard output
    #[arg(default_value = "kubeconfig")]
    file: PathBuf,
    /// Overwrite an existing file, with all its contexts
    #[arg(long)]
    force: bool,
}

pub async fn run(agent: &Connection, options: &Options) -> Result<(), CliError> {
    let text = unpack(&agent.kubeconfig().await?).map_err(CliError::UnpackKubeconfig)?;
    let path = &options.file;
    if path == Path::new("-") {
        let lines = text.lines().map(|line| printable(line) + "\n");
        return show(&String::from_iter(lines));
    }
    if let Ok(existing) = path.symlink_metadata() {
        if !existing.is_file() {
            return Err(CliError::NotAPlainFile(path.clone()));
        }
        if !options.force {
            return Err(CliError::KubeconfigExists(path.clone()));
        }
    }
    disk::replace_durably(path, text.as_bytes())?;
    say(&format!("wrote {}", path.display()))
}

fn unpack(archive: &[u8]) -> io::Result<String> {
    let mut archive = tar::Archive::new(GzDecoder::new(archive).take(MAX_BYTES as u64));
    let file = archive
        .entries()?
        .next()
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    io::read_to_string(file?)
}
