//! Reboot, shutdown and reset, for an agent that owns its machine.

use std::{fs, io, path::Path, process::Command};

use super::store::{Store, damaged_path};
use crate::{
    disk::{self, At, DiskError, optional},
    etcd::DataDir,
    model::{Data, Discard, Role, Stored, Token},
    paths::Paths,
    volume::Record,
};

/// A reboot or a shutdown that an operator asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PowerAction {
    /// What to erase first, if this is a reset.
    pub erase: Option<Erase>,
    pub power: Power,
    /// Names the call that asked for it.
    pub actor: Token,
}

/// How much a reset erases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Erase {
    /// The configs and the platform's facts stay.
    AllButConfig,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Reboot,
    Off,
    /// Every service starts anew on the running kernel, and `/run` is kept.
    RestartUserspace,
}

/// Reboots the machine, or turns it off.
pub type PowerSwitch = fn(Power) -> io::Result<()>;

/// The [`PowerSwitch`] of a real machine. It returns without waiting for systemd to act.
pub fn ask_systemd(power: Power) -> io::Result<()> {
    let verb = match power {
        Power::Reboot => "reboot",
        Power::Off => "poweroff",
        Power::RestartUserspace => "soft-reboot",
    };
    let status = Command::new("systemctl")
        .args(["--no-block", verb])
        .status()?;
    if !status.success() {
        return Err(io::Error::other(format!("systemctl: {status}")));
    }
    Ok(())
}

/// Resets a node whose etcd has stopped.
///
/// The node retires first, so a power cut halfway leaves a node that stays out, and that never
/// starts etcd on what is left. For the same reason, its state file goes last.
pub fn erase(paths: &Paths, store: &mut Store, erase: Erase) -> Result<(), DiskError> {
    retire(store)?;
    erase_data(paths)?;
    if erase == Erase::Everything {
        disk::remove_tree(&paths.displaced_configs())?;
        remove_durably(&paths.stored_config())?;
        remove_durably(&paths.platform_facts())?;
    }
    remove_durably(&paths.passed_config())?;
    if Record::read(paths).is_some() {
        disk::replace_durably(&paths.reset_mark(), &[])?;
    }
    remove_durably(&damaged_path(&paths.state_file()))?;
    remove_durably(&paths.state_file())
}

fn retire(store: &mut Store) -> Result<(), DiskError> {
    let cluster = store.stored().role.cluster();
    let retired = Stored {
        discard: Some(Discard::Left),
        ..store.stored().with_role(Role::Retired { cluster })
    };
    match store.save(retired) {
        // A full disk is a reason to reset, so it must not stop the reset.
        Err(error) if error.cause.kind() == io::ErrorKind::StorageFull => Ok(()),
        result => result,
    }
}

/// Deletes etcd's data, every copy of it, the kept binaries, and what Kubernetes has left.
fn erase_data(paths: &Paths) -> Result<(), DiskError> {
    let data_dir = DataDir::new(paths);
    if data_dir.inspect() != Data::Empty {
        data_dir.discard(Discard::Left)?;
    }
    data_dir.drop_staged()?;

    let upload_folder = paths.upload().with_file_name("");
    for folder in [
        paths.set_aside(),
        paths.set_aside_in_data(),
        paths.snapshots(),
        paths.binaries(),
        paths.rehearsal(),
        paths.kubernetes_state(),
        paths.audit_log().with_file_name(""),
        upload_folder,
    ] {
        disk::remove_tree(&folder)?;
    }
    Ok(())
}

fn remove_durably(file: &Path) -> Result<(), DiskError> {
    optional(fs::remove_file(file)).at("delete", file)?;
    disk::sync_parent(file)
}
