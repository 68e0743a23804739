//! Starts an etcd that outlives the agent, and finds one that an earlier agent has started.

use std::{
    fs::{self, File},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    process::{Child, Command},
    sync::Arc,
};

use super::{
    binary::Binary,
    record::{Particulars, Record},
};
use crate::{
    disk::{At, DiskError},
    model::{CLIENT_PORT, Launch},
    paths::Paths,
    process::{Log, Pidfd, adopt, boot_id, detach, watch_or_kill},
};

/// The files through which one agent hands its etcd on to the next.
#[derive(Clone)]
pub struct Spawner {
    pub(super) record_path: PathBuf,
    /// Where the child writes its own identity.
    stat_path: PathBuf,
    pub log: Log,
}

pub struct Spawned {
    pub(super) record: Record,
    pub(super) pidfd: Arc<Pidfd>,
    /// `None` for an adopted process, which its new parent reaps.
    pub(super) child: Option<Child>,
}

pub struct SpawnError {
    pub error: DiskError,
    /// The launch, if its binary is what the kernel refused.
    pub refused: Option<Box<Launch>>,
}

impl From<DiskError> for SpawnError {
    fn from(error: DiskError) -> SpawnError {
        SpawnError {
            error,
            refused: None,
        }
    }
}

impl Spawner {
    pub fn new(paths: &Paths) -> Spawner {
        Spawner {
            record_path: paths.run().join("etcd.json"),
            stat_path: paths.run().join("etcd.stat"),
            log: Log(paths.etcd_log()),
        }
    }

    pub(super) fn adopt(&self) -> Option<Spawned> {
        let json = fs::read(&self.record_path).ok()?;
        let record: Record = serde_json::from_slice(&json).ok()?;
        let pidfd = adopt(&self.stat_path, &record.boot)?;

        tracing::info!(pid = pidfd.pid.as_raw_pid(), "adopted the running etcd");
        Some(Spawned {
            record,
            pidfd: Arc::new(pidfd),
            child: None,
        })
    }

    /// It opens the log and runs the binary, so it hangs if their disk does.
    pub fn spawn(
        &self,
        binary: &Binary,
        arguments: &[String],
        particulars: Particulars,
        relay_port: Option<u16>,
    ) -> Result<Spawned, SpawnError> {
        let log = self.log.open()?;
        let stat = File::create(&self.stat_path).at("create", &self.stat_path)?;
        let record = Record {
            boot: boot_id(),
            particulars,
            log_offset: self.log.size(),
            relay_port,
        };
        record.save(&self.record_path)?;

        let launch = &record.particulars.launch;
        let mut command = binary.command().at("run", &binary.path)?;
        let stdout = log.try_clone().at("open", &self.log.0)?;
        command.args(arguments).stdout(stdout).stderr(log);
        if let Some(port) = relay_port {
            use_relay(&mut command, port, &launch.placement.listen);
        }
        detach(&mut command, stat);

        let mut child = command.spawn().at("run", &binary.path).map_err(|error| {
            let refused = is_fault_of_setup(&error.cause).then(|| Box::new(launch.clone()));
            SpawnError { error, refused }
        })?;
        let pidfd = watch_or_kill(&mut child).at("watch", &binary.path)?;
        Ok(Spawned {
            record,
            pidfd: Arc::new(pidfd),
            child: Some(child),
        })
    }
}

/// Sends etcd's peer traffic through the agent's relay.
fn use_relay(command: &mut Command, port: u16, listen: &[IpAddr]) {
    command.env("HTTPS_PROXY", format!("http://127.0.0.1:{port}"));

    // etcd's JSON gateway dials its own client port, and would go through the proxy too.
    let unspecified: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let own_sockets: Vec<String> = listen
        .iter()
        .chain(&unspecified)
        .map(|address| SocketAddr::new(*address, CLIENT_PORT).to_string())
        .collect();
    command.env("NO_PROXY", own_sockets.join(","));
}

/// A binary that the kernel will not run is the setup's fault. A host that is short of memory or of
/// processes is not.
fn is_fault_of_setup(error: &io::Error) -> bool {
    !matches!(
        error.kind(),
        io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock
    )
}
