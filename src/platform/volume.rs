//! Files on a labelled volume. systemd mounts it, so that the agent needs no right to.

use std::path::{Path, PathBuf};

use crate::{config, disk::optional, host, paths::Paths};

/// The content of each file that is there, or `None` if no volume has one of the labels.
pub async fn read<const N: usize>(
    paths: &Paths,
    labels: &[&str],
    files: [&str; N],
) -> Result<Option<[Option<Vec<u8>>; N]>, String> {
    let find = || {
        labels
            .iter()
            .map(|label| paths.labels().join(label))
            .find(|path| path.symlink_metadata().is_ok())
    };
    if find().is_none() {
        host::settle_devices().await?;
    }
    let Some(device) = find() else {
        return Ok(None);
    };
    if device.is_dir() {
        return read_files(&device, files).map(Some);
    }
    let folder: PathBuf = paths.run().join("volume");
    let unmount =
        async || host::run("systemd-mount", &["--umount".as_ref(), folder.as_os_str()]).await;
    // An agent that died may have left it mounted.
    unmount().await.ok();
    let arguments = [
        "--collect",
        "--fsck=no",
        "--automount=no",
        "--options=ro,nodev,noexec,nosuid",
    ]
    .map(AsRef::as_ref);
    host::run(
        "systemd-mount",
        &[&arguments[..], &[device.as_os_str(), folder.as_os_str()]].concat(),
    )
    .await?;
    let contents = read_files(&folder, files);
    unmount().await.ok();
    contents.map(Some)
}

fn read_files<const N: usize>(
    folder: &Path,
    files: [&str; N],
) -> Result<[Option<Vec<u8>>; N], String> {
    let mut contents = [const { None }; N];
    for (content, file) in contents.iter_mut().zip(files) {
        *content = read_optional(&folder.join(file))
            .map_err(|cause| format!("{file} on the volume {cause}"))?;
    }
    Ok(contents)
}

/// `None` only if there is certainly no such file.
pub fn read_optional(path: &Path) -> Result<Option<Vec<u8>>, String> {
    let is_absent = matches!(optional(path.symlink_metadata()), Ok(None));
    (!is_absent)
        .then(|| config::read_bytes(path).map_err(|problem| problem.to_string()))
        .transpose()
}
