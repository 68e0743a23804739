//! This node's etcd: its binaries, its process, its data and its relay.

mod contents;
mod setups;

use std::{
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use contents::DataReader;
pub use setups::Setups;

use super::{channels::Wake, clock::Clock, relay::Relay, settings::Settings};
use crate::{
    disk::{self, DiskError, Owner},
    etcd::{Binary, BinaryError, DataDir, FlagError, Invocation, Monitor, Particulars, Supervisor},
    model::{Contents, Data, Launch, Moment, NodeId, Release, Report, Stored, Token, Vitals},
    paths::Paths,
    pki,
    plan::{Route, Start},
};

/// etcd takes about a second to close its connections, and up to seven if it is looking for a
/// leader.
pub const VOTER_GRACE: Duration = Duration::from_secs(10);
/// For an etcd that does not serve, and so has no client to finish with.
pub const STALLED_GRACE: Duration = Duration::from_secs(2);
/// In the folder of certificates: the CAs for an etcd that trusts fewer than the config does.
const KEPT_CA_FILE: &str = "ca-kept.crt";

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(transparent)]
    Binary(#[from] BinaryError),
    #[error(transparent)]
    Flags(#[from] FlagError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("the relay has no port: {0}")]
    Relay(io::Error),
}

/// A start of etcd that the planner has asked for.
pub struct StartOrder<'a> {
    pub launch: &'a Launch,
    pub start: &'a Start,
    pub node: NodeId,
    /// Where the relay finds each member, if the launch has one.
    pub routes: &'a [Route],
}

pub struct LocalEtcd {
    pub setups: Setups,
    pub process: Supervisor,
    pub data_dir: DataDir,
    /// What the data directory held when it was last inspected.
    pub data: Data,
    pub vitals: Vitals,
    monitor: Monitor,
    reader: DataReader,
    relay: Option<Relay>,
    paths: Paths,
}

impl LocalEtcd {
    /// Adopts the etcd that an earlier agent left running, if there is one.
    pub fn new(binary: PathBuf, paths: &Paths, wake: Wake) -> LocalEtcd {
        LocalEtcd {
            setups: Setups::new(binary, paths),
            process: Supervisor::new(paths),
            data_dir: DataDir::new(paths),
            data: Data::Empty,
            vitals: Vitals::default(),
            monitor: Monitor::default(),
            reader: DataReader::new(DataDir::new(paths), wake),
            relay: None,
            paths: paths.clone(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.process.launch().is_some()
    }

    pub fn has_member_data(&self) -> bool {
        matches!(self.data, Data::Member { .. })
    }

    pub fn runs_on_expired_ca(&self) -> bool {
        let running = self.process.particulars();
        let ca_expires = running.and_then(|running| running.ca_expires);
        ca_expires.is_some_and(|end| end < SystemTime::now())
    }

    /// The last entry that the log on disk knows to be committed. It is measured only while no
    /// quorum answers.
    pub fn committed(&self) -> Option<u64> {
        self.reader.committed()
    }

    pub fn contents(&self, remembered: Option<Release>) -> Contents {
        self.reader
            .contents(self.setups.installed_release(), remembered)
    }

    /// The part of a refresh that may take a while: hashing binaries and reading the log.
    pub async fn refresh_files(
        &mut self,
        settings: &Settings,
        stored: &Stored,
        has_quorum: bool,
        clock: Clock,
    ) {
        self.setups
            .refresh(&mut self.process, settings, &stored.rollout, clock.now())
            .await;

        // The time that the binaries took must not count as time without a quorum.
        let now = clock.now();
        if has_quorum || !self.has_member_data() {
            self.reader.forget_committed(now);
        }
        self.reader.measure_committed(now).await;
    }

    /// Looks at the data again. `remembered` is the cluster's version, as a quorum last gave it.
    pub fn refresh_data(&mut self, remembered: Option<Release>, is_serving: bool, now: Moment) {
        // A running member's identity cannot change.
        if !self.is_running() || !self.has_member_data() {
            self.data = self.data_dir.inspect();
        }
        self.reader.read_release(self.is_running());
        let watched = if is_serving { None } else { self.process.pid() };
        self.vitals = self.monitor.observe(watched, &self.data_dir, now);

        let may_hold_v2_entries =
            self.has_member_data() && self.reader.release(remembered) == Some(Release::v3(6));
        if may_hold_v2_entries {
            let installed = self.setups.installed_release();
            self.reader.scan_log(&self.data, installed, is_serving, now);
        } else {
            self.reader.forget_scan();
        }
    }

    /// Learns from this node's own report how its etcd is doing.
    pub fn notice(&mut self, own: &Report, now: Moment) {
        if own.serving || (own.etcd_answers && self.process.is_stable(now)) {
            self.process.last_failure = None;
        }
        self.setups.notice(own, now);
    }

    pub async fn start(
        &mut self,
        order: StartOrder<'_>,
        settings: &Settings,
        clock: Clock,
    ) -> Result<(), LaunchError> {
        let launch = order.launch;
        // A permit is good for one attempt.
        self.process.last_stop = None;
        let binary = self.setups.binary_for(&launch.setup).await?;
        let trust = self.write_trust(&launch.setup.trust, settings)?;
        let arguments = self.arguments(&order, &binary, trust.file, settings)?;
        self.data_dir.prepare(binary.user)?;

        if launch.relayed {
            let relay = Relay::open(0, order.routes.to_vec()).await;
            self.relay = Some(relay.map_err(LaunchError::Relay)?);
        }
        let relay_port = self.relay.as_ref().map(|relay| relay.port);
        let particulars = Particulars {
            launch: launch.clone(),
            settings: settings.launch_hash(&binary, &launch.setup.flags, &trust.pem),
            ca_expires: Some(settings.config.etcd_ca.not_after),
        };
        self.process
            .start(&binary, &arguments, particulars, relay_port, clock.now())?;
        Ok(())
    }

    fn arguments(
        &self,
        order: &StartOrder,
        binary: &Binary,
        ca_file: &'static str,
        settings: &Settings,
    ) -> Result<Vec<String>, FlagError> {
        let invocation = Invocation {
            release: binary.version.release,
            node: order.node,
            name: &settings.names.short,
            data: &self.paths.etcd_data(),
            pki: &self.paths.pki(),
            ca_file,
            extra_args: &order.launch.setup.flags,
            placement: &order.launch.placement,
            start: order.start,
        };
        invocation.arguments()
    }

    /// Puts the CAs with these fingerprints where etcd can read them.
    fn write_trust(&self, wanted: &[Token], settings: &Settings) -> Result<Trust, DiskError> {
        let configured = &settings.config.etcd_ca.trusted;
        let mut trusted = Vec::new();
        for fingerprint in wanted {
            let ca = configured
                .iter()
                .find(|ca| pki::fingerprint(ca) == *fingerprint);
            trusted.extend(ca.cloned());
        }

        let pem = pki::to_pem(&trusted);
        if trusted == *configured {
            let file = pki::CA_FILE;
            return Ok(Trust { file, pem });
        }
        let file = KEPT_CA_FILE;
        let path = self.paths.pki().join(file);
        disk::replace(&path, pem.as_bytes(), 0o644, Owner::default())?;
        Ok(Trust { file, pem })
    }

    /// The relay lives exactly as long as the etcd that was told to use it, including one that was
    /// adopted.
    pub async fn tend_relay(&mut self, routes: &[Route]) {
        match (self.process.relay_port(), &self.relay) {
            (None, _) => self.relay = None,
            (Some(_), Some(relay)) => {
                relay.routes.send_replace(routes.to_vec());
            }
            (Some(port), None) => self.relay = Relay::open(port, routes.to_vec()).await.ok(),
        }
    }
}

/// The CAs that one launch trusts.
struct Trust {
    /// Its name in the folder of certificates.
    file: &'static str,
    pem: String,
}
