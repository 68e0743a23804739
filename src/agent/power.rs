//! Reboot, shutdown and reset, for an agent that owns its machine.

use std::{fs, io, process::Command};

use super::store::Store;
use crate::{
    disk::{self, At, DiskError, optional},
    etcd::DataDir,
    model::{Data, Discard, Role, Stored, Token},
    paths::Paths,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PowerAction {
    pub erase: Option<Erase>,
    pub power: Power,
    /// Names the call that asked for it.
    pub actor: Token,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Erase {
    AllButConfig,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Reboot,
    Off,
}

pub type PowerSwitch = fn(Power) -> io::Result<()>;

pub fn ask_systemd(power: Power) -> io::Result<()> {
    let status = Command::new("systemctl")
        .args([
            "--no-block",
            if power == Power::Reboot {
                "reboot"
            } else {
                "poweroff"
            },
        ])
        .status()?;
    if status.success() {
        Ok(())
    } else {
        Err(io::Error::other(format!("systemctl: {status}")))
    }
}

/// For a node whose etcd has stopped. It retires first, so a power cut halfway leaves a node that stays out, and that
/// never starts etcd on what is left. Its state goes last.
pub fn erase(paths: &Paths, store: &mut Store, erase: Erase) -> Result<(), DiskError> {
    let retired = store.stored().with_role(Role::Retired {
        cluster: store.stored().role.cluster(),
    });
    let marked = store.save(Stored {
        discard: Some(Discard::Left),
        ..retired
    });
    // A full disk is a reason to reset, so it cannot be one not to.
    marked.or_else(|error| {
        if error.cause.kind() == io::ErrorKind::StorageFull {
            Ok(())
        } else {
            Err(error)
        }
    })?;

    let data_dir = DataDir::new(paths);
    if data_dir.inspect() != Data::Empty {
        data_dir.discard(Discard::Left)?;
    }
    data_dir.drop_staged()?;
    let upload = paths.upload().with_file_name("");
    for folder in [
        paths.set_aside(),
        paths.set_aside_in_data(),
        paths.snapshots(),
        paths.binaries(),
        upload,
    ] {
        disk::remove_tree(&folder)?;
    }
    if erase == Erase::Everything {
        disk::remove_tree(&paths.displaced_configs())?;
    }
    for file in (erase == Erase::Everything)
        .then(|| [paths.stored_config(), paths.platform_facts()])
        .into_iter()
        .flatten()
        .chain([paths.state_file()])
    {
        optional(fs::remove_file(&file)).at("delete", &file)?;
        disk::sync_parent(&file)?;
    }
    Ok(())
}
