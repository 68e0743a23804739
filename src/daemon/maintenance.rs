//! A node that has no config. It asks its platform for one. If that certainly has none, and the node has nothing to lose,
//! it takes one from anyone.

use std::{fs, path::Path, pin::pin, sync::Arc, time::Duration};

use rustls::ServerConfig;
use tokio::sync::mpsc;

use super::StartError;
use crate::{
    agent::{
        ApplyError, ChangeLog, Command, ConfigSource, Handle, NewConfig, PowerAction, Signals,
    },
    config::Config,
    disk::{self, optional},
    etcd::{Binaries, DataDir},
    host::install,
    model::{Blocker, Code, Data, NodeId, Operation, Phase},
    net::HostNames,
    paths::Paths,
    pki,
    plan::Answer,
    platform::Platform,
    status::Status,
};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_secs(1);

pub enum Outcome {
    Configured(Box<Config>),
    Stopped(Option<PowerAction>),
}

pub struct Waiting<'a> {
    pub handle: &'a Handle,
    pub node: NodeId,
    pub source: &'a ConfigSource,
    pub platform: &'a Platform,
    pub etcd: &'a Path,
    /// The config is wanted for its disk, and is then handed on.
    pub installs: bool,
}

/// What the node shows meanwhile.
#[derive(Default)]
struct MaintenanceState {
    change_log: ChangeLog,
    /// Made once, so that the fingerprint on the console stays true.
    open: Option<(Arc<ServerConfig>, String)>,
}

/// Takes the platform's word on the host, and keeps it for the next boot.
pub async fn refresh_facts(handle: &Handle, platform: &Platform) -> Result<(), String> {
    if let Some(facts) = platform
        .facts()
        .await?
        .filter(|facts| *facts != *handle.facts.borrow())
    {
        if let Err(error) = facts.save(&handle.paths) {
            tracing::warn!(
                cause = error.to_string(),
                "the platform's facts are not saved"
            );
        }
        handle.facts.send_replace(facts);
    }
    Ok(())
}

/// For a node that already has its config, and so waits for nothing.
pub async fn refresh_facts_later(handle: Arc<Handle>, platform: Arc<Platform>) {
    while let Err(cause) = refresh_facts(&handle, &platform).await {
        handle.note_problem(
            "platform",
            Some(format!(
                "the platform cannot be asked, so its last answers stand: {cause}"
            )),
        );
        tokio::time::sleep(LONGEST_PAUSE).await;
    }
    handle.note_problem("platform", None);
}

impl Waiting<'_> {
    pub async fn for_config(
        &self,
        commands: &mut mpsc::Receiver<Command>,
        signals: &mut Signals,
    ) -> Result<Outcome, StartError> {
        let (mut state, mut pause) = (MaintenanceState::default(), FIRST_PAUSE);
        let mut asking = pin!(self.ask(Duration::ZERO, true));
        let config = loop {
            let command = tokio::select! {
                () = signals.stop.wait() => return Ok(Outcome::Stopped(None)),
                Some(command) = commands.recv() => command,
                found = &mut asking => {
                    // Another program may put one in place.
                    if let Some(config) = self.source.load()? {
                        break config;
                    }
                    if self.installs && install::has_state_partition() {
                        return Ok(Outcome::Stopped(None));
                    }
                    let trouble = match found {
                        Ok(Some((config, text))) => match self.accept(&config, &text).await {
                            Ok(()) => break config,
                            Err(error) => Some(Blocker::new(Code::Disk, error.to_string(), "Correct the config or the disk. It is tried again shortly.")),
                        },
                        Ok(None) => None,
                        Err(cause) => Some(Blocker::new(Code::ConfigSource, cause, "Mend the source, or the config there. It is tried again shortly.")),
                    };
                    asking.set(if trouble.is_some() { self.ask(pause, true) } else { self.ask(POLL, !self.platform.is_cloud()) });
                    pause = (pause * 2).min(LONGEST_PAUSE);
                    self.show(&mut state, trouble)?;
                    continue;
                }
            };
            // A data volume may be mounted late.
            if self.handle.in_maintenance() {
                self.show(&mut state, None)?;
            }
            match command {
                Command::Operation(Operation::Vacate, reply) => {
                    drop(reply.send(Answer::Done("this node has no member".to_owned())))
                }
                Command::Operation(_, reply) | Command::Recover { reply, .. } => {
                    drop(reply.send(Answer::Refused("this node has no config".to_owned())))
                }
                Command::End(ending) => return Ok(Outcome::Stopped(Some(ending))),
                Command::Apply(new, reply) => {
                    let result = self.apply(&new).await;
                    let is_taken = result.is_ok() && !new.is_dry_run;
                    reply.send(result.map(str::to_owned)).ok();
                    if is_taken {
                        break new.config;
                    }
                }
            }
        };
        self.handle.server_tls.send_replace(None);
        self.handle
            .status
            .send_replace(Arc::new(Status::starting(self.node)));
        Ok(Outcome::Configured(Box::new(config)))
    }

    async fn ask(
        &self,
        after: Duration,
        is_worth_asking: bool,
    ) -> Result<Option<(Config, Vec<u8>)>, String> {
        tokio::time::sleep(after).await;
        if !is_worth_asking {
            return Ok(None);
        }
        let unread = |cause| format!("the config cannot be fetched: {cause}");
        refresh_facts(self.handle, self.platform)
            .await
            .map_err(unread)?;
        let Some(text) = self.platform.config().await.map_err(unread)? else {
            return Ok(None);
        };
        // A volume may have appeared just after it was asked for its facts.
        refresh_facts(self.handle, self.platform)
            .await
            .map_err(unread)?;
        let config = Config::parse(&text)
            .map_err(|problem| format!("the platform's config is not valid: {problem}"))?;
        Ok(Some((config, text)))
    }

    async fn apply(&self, new: &NewConfig) -> Result<&'static str, ApplyError> {
        if new.is_insecure && !self.handle.in_maintenance() {
            return Err(ApplyError::Closed);
        }
        let mut binaries = Binaries::new(self.etcd.to_owned(), &self.handle.paths);
        binaries.look_at_installed().await;
        if let Some(refusal) = binaries.refusal_of(&new.config.extra_args).await {
            return Err(ApplyError::Flags(refusal));
        }
        if !new.is_dry_run {
            return self
                .accept(&new.config, &new.text)
                .await
                .map(|()| "Applied without a reboot: maintenance mode has ended.");
        }
        self.installs
            .then(|| install::check(&new.config.install))
            .transpose()
            .map_err(ApplyError::Install)?;
        Ok("Dry run: the config is valid, and nothing was changed.")
    }

    async fn accept(&self, config: &Config, text: &[u8]) -> Result<(), ApplyError> {
        let handed = self.handle.paths.handed_config();
        if !self.installs {
            self.source.store(text)?;
            fs::remove_file(handed).ok();
            return Ok(());
        }
        install::format(&install::check(&config.install).map_err(ApplyError::Install)?)
            .await
            .map_err(ApplyError::Install)?;
        Ok(disk::replace(&handed, text, 0o600, Default::default())?)
    }

    fn show(
        &self,
        state: &mut MaintenanceState,
        trouble: Option<Blocker>,
    ) -> Result<(), StartError> {
        let closed = || {
            let message = "this node has no config, and it holds etcd data, so it does not take one from just anyone";
            Blocker::new(
                Code::NoConfig,
                message,
                "Give it one through its platform or --config, or in /var/lib/quorumd/config.yaml.",
            )
        };
        let (phase, blocker, tls) = match trouble
            .or_else(|| has_anything_to_lose(&self.handle.paths).then(closed))
        {
            Some(blocker) => (Phase::Waiting, blocker, None),
            None => {
                let (tls, fingerprint) = match &state.open {
                    Some(open) => open.clone(),
                    None => state.open.insert(pki::open_server()?).clone(),
                };
                if state.change_log.is_news(&fingerprint) {
                    tracing::info!(
                        fingerprint,
                        "in maintenance mode: anyone who reaches port 50000 may configure this node"
                    );
                }
                let hint = format!(
                    "talosctl apply-config --insecure --nodes ADDRESS --file FILE --cert-fingerprint '{fingerprint}'"
                );
                (
                    Phase::Maintenance,
                    Blocker::new(Code::NoConfig, "this node waits for a config", hint),
                    Some(tls),
                )
            }
        };
        let name =
            HostNames::of_this_host(self.handle.facts.borrow().hostname.as_deref(), self.node)
                .short;
        let status = Status {
            name,
            warnings: self.handle.problems.borrow().values().cloned().collect(),
            ..Status::bare(phase, self.node, blocker)
        };
        state.change_log.follow(&status, self.handle);
        self.handle.status.send_replace(Arc::new(status));
        self.handle.server_tls.send_replace(tls);
        Ok(())
    }
}

/// Whatever cannot be inspected may be something.
fn has_anything_to_lose(paths: &Paths) -> bool {
    let is_empty = |folder| {
        optional(fs::read_dir(folder))
            .is_ok_and(|it| it.is_none_or(|mut entries| entries.next().is_none()))
    };
    let folders = [
        paths.set_aside(),
        paths.set_aside_in_data(),
        paths.snapshots(),
        paths.staging(),
    ];
    DataDir::new(paths).inspect() != Data::Empty || !folders.into_iter().all(is_empty)
}
