//! Calls about the machine itself.

use std::{fs, sync::Arc, time::Duration};

use tonic::Status;

use crate::{
    agent::{Erase, Handle, Power, PowerAction},
    api::own::{order, owns_machine},
    model::Operation,
    paths::BOOT_ID,
    rpc::proto::{
        machine::{Data, ResetRequest, Text, Version, reset_request::Mode, version},
        storage::{DiskList, disk_list::Disk},
    },
};

/// talosctl subscribes to events and makes its call in either order, and has to see the last event.
const TIME_TO_SUBSCRIBE: Duration = Duration::from_secs(2);

pub fn version() -> Version {
    // The newest Talos whose configs are read. talosctl needs semver here, and warns if it is older than its own.
    let tag = concat!("v1.14.0+quorumd.", env!("CARGO_PKG_VERSION")).to_owned();
    let arch = std::env::consts::ARCH
        .replace("x86_64", "amd64")
        .replace("aarch64", "arm64");
    Version {
        version: Some(version::Build {
            tag,
            os: "linux".to_owned(),
            arch,
        }),
        platform: Some(version::Platform {
            name: "quorumd".to_owned(),
        }),
        features: Some(version::Features { rbac: true }),
    }
}

pub fn disks() -> DiskList {
    let disk = |entry: fs::DirEntry| {
        let read = |name: &str| {
            fs::read_to_string(entry.path().join(name))
                .unwrap_or_default()
                .trim()
                .to_owned()
        };
        Disk {
            size: read("size").parse::<u64>().unwrap_or(0).saturating_mul(512),
            model: read("device/model"),
            device_name: format!("/dev/{}", entry.file_name().display()),
            serial: read("serial"),
            wwid: read("device/wwid"),
            readonly: read("ro") == "1",
        }
    };
    let real = fs::read_dir("/sys/block")
        .into_iter()
        .flatten()
        .flatten()
        .filter(|it| it.path().join("device").exists());
    DiskList {
        disks: real.map(disk).collect(),
    }
}

/// `talosctl reboot` tells by this one file that the machine has rebooted.
pub fn read(path: &str) -> Result<Data, Status> {
    if path != BOOT_ID {
        return Err(Status::permission_denied(format!(
            "quorumd serves no file but {BOOT_ID}"
        )));
    }
    Ok(Data {
        bytes: fs::read(BOOT_ID)?,
    })
}

pub fn power(handle: Arc<Handle>, power: Power) -> Result<Text, Status> {
    owns_machine(&handle)?;
    Ok(end(handle, None, power))
}

pub async fn reset(handle: Arc<Handle>, request: ResetRequest) -> Result<Text, Status> {
    owns_machine(&handle)?;
    let mut labels: Vec<&str> = request
        .system_partitions
        .iter()
        .map(|it| it.label.as_str())
        .collect();
    labels.sort();
    let only_ours = request.user_disks.is_empty() && request.mode != i32::from(Mode::UserDisks);
    let erase = match labels[..] {
        [] | ["EPHEMERAL", "STATE"] if only_ours => Erase::Everything,
        ["EPHEMERAL"] if only_ours => Erase::AllButConfig,
        _ => {
            return Err(Status::invalid_argument(
                "quorumd can wipe EPHEMERAL, or EPHEMERAL and STATE, and no disk",
            ));
        }
    };
    if request.graceful {
        let advise = |it: Status| {
            Status::new(
                it.code(),
                format!(
                    "{} With --graceful=false it is wiped regardless.",
                    it.message()
                ),
            )
        };
        order(&handle, Operation::Vacate).await.map_err(advise)?;
    }
    Ok(end(
        handle,
        Some(erase),
        if request.reboot {
            Power::Reboot
        } else {
            Power::Off
        },
    ))
}

/// Returns the ID under which the events come.
fn end(handle: Arc<Handle>, erase: Option<Erase>, power: Power) -> Text {
    let actor = crate::random::token();
    tokio::spawn(async move {
        tokio::time::sleep(TIME_TO_SUBSCRIBE).await;
        handle
            .end(PowerAction {
                erase,
                power,
                actor,
            })
            .await;
    });
    Text {
        text: actor.to_string(),
    }
}
