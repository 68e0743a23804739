//! `quorumd unlock`: makes the state partition ready to be mounted, for as long as that takes.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    time::Duration,
};

use tokio::time::sleep;

use super::{
    device,
    luks::{self, LuksError, MAPPED, Volume},
    record::{Record, Request},
};
use crate::{
    backoff::Backoff,
    disk::{self, At, DiskError},
    host::{self, install::STATE_PARTITION},
    paths::Paths,
    plan::partition::{self, Action, Content},
    platform::Cmdline,
    text::printable,
};

/// A TPM's driver may be loaded late.
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// On the kernel's command line. It names a volume by its UUID, so it erases only once.
const ERASE_KEY: &str = "quorumd.erase";

#[derive(Debug, thiserror::Error)]
enum Trouble {
    #[error(
        "the state partition is locked, and nothing on it has been changed: {cause}. \
         To give up its data, boot with {ERASE_KEY}={uuid}"
    )]
    Locked { uuid: String, cause: LuksError },
    #[error("the state partition is not ready: {0}")]
    Other(#[from] LuksError),
    #[error("the state partition is not ready: {0}")]
    Disk(#[from] DiskError),
}

pub async fn unlock(paths: &Paths) -> Result<(), DiskError> {
    disk::make_dir(&paths.run(), 0o755)?;
    let mut retries = RETRIES;
    let mut last_reason = String::new();
    let record = loop {
        let trouble = match attempt(paths).await {
            Ok(record) => break record,
            Err(trouble) => trouble,
        };
        let reason = printable(&trouble.to_string());
        if reason != last_reason {
            tracing::error!(reason, "quorumd cannot start");
            tell_console(paths, &reason);
            last_reason = reason;
        }
        sleep(retries.next_pause()).await;
    };

    let device = if record.encryption.is_some() {
        MAPPED
    } else {
        STATE_PARTITION
    };
    let link = paths.state_device();
    for outdated in [&link, &paths.partition_request(), &paths.last_failure()] {
        disk::optional(fs::remove_file(outdated)).at("delete", outdated)?;
    }
    symlink(device, &link).at("create", &link)?;
    record.write(paths)
}

async fn attempt(paths: &Paths) -> Result<Record, Trouble> {
    let path = Path::new(STATE_PARTITION);
    let volume = Volume::new(path, paths)?;
    let read_content = || {
        File::open(path)
            .and_then(|file| device::content(&file))
            .at("read", path)
    };
    let mut request = Request::read(paths);
    let mut record = Record::default();
    loop {
        luks::close().await?;
        let content = read_content()?;
        let uuid = match content {
            Content::Encrypted => volume.uuid().await?,
            Content::Plain | Content::Unfinished => String::new(),
        };
        let cmdline = fs::read_to_string(paths.cmdline()).unwrap_or_default();
        let is_condemned = Cmdline::parse(&cmdline).get(&[ERASE_KEY]) == Some(&uuid);

        match (
            partition::action(content, request.is_some(), is_condemned),
            request.take(),
        ) {
            (Action::Encrypt, Some(request)) => {
                tell_console(paths, "the state partition is being encrypted");
                let Err(error) = volume.encrypt(&request).await else {
                    record.encryption = Some(request.luks);
                    return Ok(record);
                };
                if read_content()? == Content::Unfinished {
                    return Err(error.into());
                }
                // The partition is as it was, so the agent can start and say why.
                record.failure = Some((request.luks, error.to_string()));
            }
            (Action::Unlock, _) => {
                let unlocked = volume.unlock().await;
                record.encryption =
                    Some(unlocked.map_err(|cause| Trouble::Locked { uuid, cause })?);
                return Ok(record);
            }
            (Action::StartOver, _) => return start_over(path).await,
            (Action::UseAsItIs | Action::Encrypt, _) => return Ok(record),
        }
    }
}

/// Returns only if it fails.
async fn start_over(partition: &Path) -> Result<Record, Trouble> {
    tracing::warn!("deleting the state partition, and rebooting");
    device::delete(partition).at("delete", partition)?;
    let reboot = host::run("systemctl", &["--no-block".as_ref(), "reboot".as_ref()]).await;
    reboot.map_err(LuksError::from)?;
    std::future::pending().await
}

fn tell_console(paths: &Paths, reason: &str) {
    fs::write(paths.last_failure(), reason).ok();
}
