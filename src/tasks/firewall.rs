//! Keeps the kernel's firewall in step with the config. The agent only writes a script, and a unit
//! of its own loads that.

use std::{ffi::OsStr, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    agent::channels::Latest,
    config::{Config, firewall::MEMBER_PORTS},
    disk::{self, DiskError, Owner},
    host::{self, HostError, nftables},
    model::{Member, listed},
    net::Firewall,
    status::Status,
    warnings::Warnings,
};

const UNIT: &str = "quorumd-firewall.service";
const RETRY: Duration = Duration::from_secs(5);
/// How long a start waits for the firewall, before it opens its ports anyway.
const PATIENCE: Duration = Duration::from_secs(30);
const LOAD_SUBJECT: &str = "firewall";
const MEMBERS_SUBJECT: &str = "firewall-members";
const NOT_MANAGED: &str =
    "the config's firewall rules are not applied, since the agent was started without --firewall";

#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Systemctl(HostError),
    #[error("{UNIT} is missing or has failed; the journal says why")]
    Unit,
}

pub struct Keeper {
    /// Where the unit reads the script. `None` if this agent leaves the firewall alone.
    path: Option<PathBuf>,
    warnings: Warnings,
    /// The other members, as last known.
    fellows: Vec<Member>,
    /// The script that this agent has had loaded.
    loaded: Option<String>,
    retry_at: Option<Instant>,
}

impl Keeper {
    /// Loads the firewall for the first time, so that this comes before any port is opened.
    pub async fn start(
        path: Option<PathBuf>,
        firewall: &Firewall,
        fellows: Vec<Member>,
        warnings: Warnings,
    ) -> Keeper {
        let mut keeper = Keeper {
            path,
            warnings,
            fellows,
            loaded: None,
            retry_at: Some(Instant::now()),
        };
        timeout(PATIENCE, keeper.apply(firewall)).await.ok();
        keeper
    }

    /// Ends only with the agent. Each new status is also the occasion to try again.
    pub async fn follow(
        mut self,
        mut config: Latest<Config>,
        mut status: watch::Receiver<Arc<Status>>,
    ) {
        loop {
            let is_due = tokio::select! {
                Ok(()) = config.changed() => true,
                Ok(()) = status.changed() => self.notice(&status.borrow()),
                else => return,
            };
            let latest = config.borrow().clone();
            if is_due && let Some(config) = latest {
                self.apply(&config.firewall).await;
            }
        }
    }

    /// Returns whether the firewall has to be looked at again.
    fn notice(&mut self, status: &Status) -> bool {
        let members = status.members.iter().map(|row| &row.member);
        let fellows = members.filter(|member| Some(member.id) != status.member_id);
        // An agent that is starting lists no members yet.
        if !status.members.is_empty() && !fellows.clone().eq(&self.fellows) {
            self.fellows = fellows.cloned().collect();
            return true;
        }
        self.retry_at.is_some_and(|at| at <= Instant::now())
    }

    async fn apply(&mut self, firewall: &Firewall) {
        let Some(path) = self.path.clone() else {
            self.retry_at = None;
            return self
                .warnings
                .set_if(firewall.is_wanted(), LOAD_SUBJECT, NOT_MANAGED);
        };
        let spared = self.members_to_spare(firewall);
        let script = nftables::script(firewall, &spared);
        let has_never_had_one = !firewall.is_wanted() && !path.exists();
        if has_never_had_one || self.loaded.as_ref() == Some(&script) {
            self.retry_at = None;
            return self.warnings.clear(LOAD_SUBJECT);
        }

        // A load that fails, or is given up on, may still have had its effect.
        self.loaded = None;
        match load(path, &script).await {
            Ok(()) => {
                (self.loaded, self.retry_at) = (Some(script), None);
                self.warnings.clear(LOAD_SUBJECT);
            }
            Err(cause) => {
                self.retry_at = Some(Instant::now() + RETRY);
                let warning = format!("the config's firewall is not loaded: {cause}");
                self.warnings.set(LOAD_SUBJECT, warning);
            }
        }
    }

    /// A new config that shuts out a member is refused. One that a node starts on cannot be, and
    /// must not cost the quorum.
    fn members_to_spare(&self, firewall: &Firewall) -> Vec<IpAddr> {
        let is_shut_out =
            |address: &IpAddr| !firewall.closed_to(*address, &MEMBER_PORTS).is_empty();
        let addresses = self.fellows.iter().flat_map(Member::addresses);
        let spared: Vec<IpAddr> = addresses.filter(is_shut_out).collect();
        let warning = format!(
            "the firewall's rules would shut out the members at {}, so those are let in anyway; \
             add them to the rules for TCP {}",
            listed(&spared),
            listed(MEMBER_PORTS)
        );
        self.warnings
            .set_if(!spared.is_empty(), MEMBERS_SUBJECT, &warning);
        spared
    }
}

async fn load(path: PathBuf, script: &str) -> Result<(), LoadError> {
    disk::replace(&path, script.as_bytes(), 0o644, Owner::default())?;
    match host::run("systemctl", &["restart", UNIT].map(OsStr::new)).await {
        Ok(_) => Ok(()),
        Err(HostError::Failed { .. }) => Err(LoadError::Unit),
        Err(error) => Err(LoadError::Systemctl(error)),
    }
}
