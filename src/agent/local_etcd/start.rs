//! Readies a start of etcd that the planner has asked for.

use std::io;

use super::LocalEtcd;
use crate::{
    agent::{relay::Relay, settings::Settings},
    disk::{self, DiskError, Owner},
    etcd::{Binary, BinaryError, DataDir, FlagError, Invocation, Particulars, SpawnError, Spawned},
    model::{Launch, Moment, NodeId, Stop, Token},
    pki,
    plan::{Route, Start},
};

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

impl LocalEtcd {
    /// Returns the part of the start that touches the disk. Its result goes to
    /// [`LocalEtcd::finish_start`].
    pub async fn ready_start(
        &mut self,
        order: StartOrder<'_>,
        settings: &Settings,
    ) -> Result<impl FnOnce() -> Result<Spawned, SpawnError> + use<>, LaunchError> {
        let launch = order.launch;
        // A permit is good for one attempt.
        self.process.last_stop = None;
        let setups = self.setups().ok_or(BinaryError::Replaced)?;
        let binary = setups.binary_for(&launch.setup)?;
        let trust = self.write_trust(&launch.setup.trust, settings)?;
        let arguments = self.arguments(&order, &binary, trust.file, settings)?;

        self.relay = None;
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
        self.unhashed = launch.setup.binary.is_none().then(|| binary.clone());

        let data_dir = DataDir::new(&self.paths);
        let spawner = self.process.spawner.clone();
        Ok(move || {
            data_dir.prepare(binary.user)?;
            spawner.spawn(&binary, &arguments, particulars, relay_port)
        })
    }

    /// Returns whether etcd runs.
    pub fn finish_start(&mut self, result: Result<Spawned, SpawnError>, now: Moment) -> bool {
        match result {
            Ok(spawned) => self.process.watch(spawned, now),
            Err(SpawnError { error, refused }) => {
                self.process.last_stop = refused.map(|launch| Stop::Exited(*launch));
                self.fail_start(&error.into(), now);
            }
        }
        self.is_running()
    }

    /// It counts as a failed run, so that the planner goes on with other things during the back-off.
    pub fn fail_start(&mut self, error: &LaunchError, now: Moment) {
        self.process
            .back_off(format!("it cannot be started: {error}"), now);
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
}

/// The CAs that one launch trusts.
struct Trust {
    /// Its name in the folder of certificates.
    file: &'static str,
    pem: String,
}
