//! Calls about the machine itself.

use std::{fs, path::Path, sync::Arc, time::Duration};

use tokio::time::sleep;
use tonic::Status;

use crate::{
    agent::{Erase, Power, PowerAction},
    api::{
        messages::{Messages, only},
        method::Call,
        node::Node,
    },
    bundle::ARCHITECTURE,
    model::Operation,
    paths::BOOT_ID,
    random,
    rpc::proto::{
        machine::{
            Data, Empty, ReadRequest, Reboot, RebootResponse, Reset, ResetRequest, ResetResponse,
            Shutdown, ShutdownResponse, Version, VersionResponse, reset_request::Mode, version,
        },
        storage::{Disk, Disks, DisksResponse},
    },
};

/// The newest Talos whose configs are read. talosctl needs semver here, and warns if the version is
/// older than its own.
const TAG: &str = concat!("v1.14.0+quorumd.", env!("CARGO_PKG_VERSION"));
/// talosctl subscribes to events and makes its call in either order, and has to see the last event.
const TIME_TO_SUBSCRIBE: Duration = Duration::from_secs(2);
/// The unit of a disk's size in sysfs, whatever its real sectors are.
const SECTOR: u64 = 512;

pub async fn version(_: Call, _: Empty) -> Result<VersionResponse, Status> {
    let version = Version {
        version: Some(version::Build {
            tag: TAG.to_owned(),
            os: "linux".to_owned(),
            arch: ARCHITECTURE.to_owned(),
        }),
        platform: Some(version::Platform {
            name: "quorumd".to_owned(),
        }),
        features: Some(version::Features { rbac: true }),
    };
    Ok(VersionResponse {
        messages: vec![version],
    })
}

pub async fn disks(_: Call, _: Empty) -> Result<DisksResponse, Status> {
    let block_devices = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    let disks = block_devices
        .map(|entry| entry.path())
        // Loop devices and their like have no hardware behind them.
        .filter(|folder| folder.join("device").exists())
        .map(|folder| describe_disk(&folder))
        .collect();
    Ok(DisksResponse {
        messages: vec![Disks { disks }],
    })
}

fn describe_disk(folder: &Path) -> Disk {
    let attribute = |name: &str| {
        let text = fs::read_to_string(folder.join(name)).unwrap_or_default();
        text.trim().to_owned()
    };
    let sectors: u64 = attribute("size").parse().unwrap_or(0);
    let name = folder.file_name().unwrap_or_default();
    Disk {
        size: sectors.saturating_mul(SECTOR),
        model: attribute("device/model"),
        device_name: format!("/dev/{}", name.display()),
        serial: attribute("serial"),
        wwid: attribute("device/wwid"),
        readonly: attribute("ro") == "1",
    }
}

/// Serves the one file by which `talosctl reboot` tells that the machine has rebooted.
pub async fn read(_: Call, request: ReadRequest) -> Result<Messages<Data>, Status> {
    if request.path != BOOT_ID {
        return Err(Status::permission_denied(format!(
            "quorumd serves no file but {BOOT_ID}"
        )));
    }
    let bytes = fs::read(BOOT_ID)?;
    Ok(only(Data { bytes }))
}

pub async fn reboot(call: Call, _: Empty) -> Result<RebootResponse, Status> {
    call.node.machine.check_owned()?;
    let actor_id = power_down_soon(call.node, Power::Reboot, None);
    Ok(RebootResponse {
        messages: vec![Reboot { actor_id }],
    })
}

pub async fn shut_down(call: Call, _: Empty) -> Result<ShutdownResponse, Status> {
    call.node.machine.check_owned()?;
    let actor_id = power_down_soon(call.node, Power::Off, None);
    Ok(ShutdownResponse {
        messages: vec![Shutdown { actor_id }],
    })
}

pub async fn reset(call: Call, request: ResetRequest) -> Result<ResetResponse, Status> {
    call.node.machine.check_owned()?;
    let erase = what_to_erase(&request)?;
    if request.graceful
        && let Err(refusal) = call.node.operate(Operation::Vacate).await
    {
        let advice = "With --graceful=false it is wiped regardless.";
        let message = format!("{} {advice}", refusal.message());
        return Err(Status::new(refusal.code(), message));
    }

    let power = if request.reboot {
        Power::Reboot
    } else {
        Power::Off
    };
    let actor_id = power_down_soon(call.node, power, Some(erase));
    Ok(ResetResponse {
        messages: vec![Reset { actor_id }],
    })
}

fn what_to_erase(request: &ResetRequest) -> Result<Erase, Status> {
    let names_disks = !request.user_disks.is_empty() || request.mode() == Mode::UserDisks;
    let partitions = request.system_partitions.iter();
    let mut labels: Vec<&str> = partitions.map(|part| part.label.as_str()).collect();
    labels.sort_unstable();

    match labels[..] {
        [] | ["EPHEMERAL", "STATE"] if !names_disks => Ok(Erase::Everything),
        ["EPHEMERAL"] if !names_disks => Ok(Erase::AllButConfig),
        _ => Err(Status::invalid_argument(
            "quorumd can wipe EPHEMERAL, or EPHEMERAL and STATE, and no disk",
        )),
    }
}

/// Returns the ID under which the events come.
fn power_down_soon(node: Arc<Node>, power: Power, erase: Option<Erase>) -> String {
    let actor = random::token();
    let action = PowerAction {
        erase,
        power,
        actor,
    };
    tokio::spawn(async move {
        sleep(TIME_TO_SUBSCRIBE).await;
        node.commands.power_down(action).await;
    });
    actor.to_string()
}
