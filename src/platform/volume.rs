//! Files on a labelled volume. systemd mounts it, so that the agent needs no right to.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use super::{error::PlatformError, file::read_optional};
use crate::{host, paths::Paths};

/// Returns once a volume has one of the labels, or it is certain that none has.
pub async fn await_labels(paths: &Paths, labels: &[&str]) -> Result<(), PlatformError> {
    if find_device(paths, labels).is_none() {
        host::settle_devices().await.map_err(PlatformError::Mount)?;
    }
    Ok(())
}

/// The content of each file that is there, or `None` if no volume has one of the labels.
pub async fn read<const N: usize>(
    paths: &Paths,
    labels: &[&str],
    files: [&str; N],
) -> Result<Option<[Option<Vec<u8>>; N]>, PlatformError> {
    let Some(device) = find_device(paths, labels) else {
        return Ok(None);
    };
    if device.is_dir() {
        return read_files(&device, files).map(Some);
    }

    let folder = paths.run().join("volume");
    // An agent that died may have left the volume mounted.
    try_unmount(&folder).await;
    mount(&device, &folder).await?;
    let contents = read_files(&folder, files);
    try_unmount(&folder).await;
    contents.map(Some)
}

fn find_device(paths: &Paths, labels: &[&str]) -> Option<PathBuf> {
    labels
        .iter()
        .map(|label| paths.labels().join(label))
        .find(|path| path.symlink_metadata().is_ok())
}

async fn mount(device: &Path, folder: &Path) -> Result<(), PlatformError> {
    let arguments = [
        OsStr::new("--collect"),
        OsStr::new("--fsck=no"),
        OsStr::new("--automount=no"),
        OsStr::new("--options=ro,nodev,noexec,nosuid"),
        device.as_os_str(),
        folder.as_os_str(),
    ];
    host::run("systemd-mount", &arguments)
        .await
        .map_err(PlatformError::Mount)?;
    Ok(())
}

async fn try_unmount(folder: &Path) {
    let arguments = [OsStr::new("--umount"), folder.as_os_str()];
    host::run("systemd-mount", &arguments).await.ok();
}

fn read_files<const N: usize>(
    folder: &Path,
    files: [&str; N],
) -> Result<[Option<Vec<u8>>; N], PlatformError> {
    let mut contents = [const { None }; N];
    for (content, file) in contents.iter_mut().zip(files) {
        let unreadable = |source| PlatformError::ReadVolume {
            file: file.to_owned(),
            source,
        };
        *content = read_optional(&folder.join(file)).map_err(unreadable)?;
    }
    Ok(contents)
}
