//! Takes a new config: first the checks that need only this node, then the planner's review.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Agent,
    channels::{ApplyError, ApplyReply, NewConfig},
    offers::{Applied, ReloadError, Reloaded, Tentative},
    settings,
};
use crate::{
    config::{
        Config, SubnetError,
        firewall::{self, ShutOut},
    },
    errand::{self, Errand},
    model::{Moment, Observation, Proposal},
    net::Address,
    plan::{Plan, Review, Uptake},
};

/// Every probe of another agent has ended long before this.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a new config may keep the loop waiting for the disk, or for the etcd binary.
const PATIENCE: Duration = Duration::from_secs(5);

impl Agent {
    /// Reads the config file again, as SIGHUP asks.
    pub(super) async fn reload(&mut self) {
        self.offers.forget_reload();
        match self.load_and_check().await {
            Ok(config) => {
                let received = self.clock.now();
                self.offers.reloaded = Some(Reloaded { config, received });
            }
            Err(error) => self.offers.reload_error = Some(error),
        }
        self.network.reprobe();
    }

    async fn load_and_check(&self) -> Result<Config, ReloadError> {
        let source = self.source.clone();
        let loaded = errand::bounded(PATIENCE, move || source.load()).await;
        let config = loaded
            .ok_or(ReloadError::DiskHangs)??
            .ok_or(ReloadError::Gone)?;
        self.check_subnets(&config)?;
        self.check_firewall(&config, None)?;
        Ok(config)
    }

    pub(super) async fn apply(&mut self, new: NewConfig, reply: ApplyReply) {
        match self.check_applied(&new).await {
            Ok(()) => {
                self.offers.applied = Some(Applied {
                    new,
                    received: self.clock.now(),
                    reply,
                });
            }
            Err(error) => {
                reply.send(Err(error)).ok();
            }
        }
        self.network.reprobe();
    }

    async fn check_applied(&self, new: &NewConfig) -> Result<(), ApplyError> {
        if new.is_insecure {
            return Err(ApplyError::Closed);
        }
        // The earlier config might still overwrite this one.
        if self.offers.late_store.is_some() {
            return Err(ApplyError::DiskHangs);
        }
        self.check_subnets(&new.config)?;
        self.check_firewall(&new.config, new.caller)?;

        let Some(binary) = self.etcd.installed() else {
            return Ok(());
        };
        // A binary that does not answer refuses nothing. It is asked again before any restart.
        let mut question = binary.ask_about(&new.config.extra_args);
        match question.within(PATIENCE).await.flatten() {
            Some(refusal) => Err(ApplyError::Flags { refusal }),
            None => Ok(()),
        }
    }

    /// A member must have an address under the next config too.
    fn check_subnets(&self, next: &Config) -> Result<(), SubnetError> {
        if self.store.stored().role.membership().is_none() {
            return Ok(());
        }
        let mut held = self.network.addresses.borrow().clone();
        if self.machine.manages_network {
            // networkd is about to add these.
            held.extend(next.network.addresses().map(|ip| Address {
                ip,
                link: String::new(),
                flaw: None,
            }));
        }
        self.settings.config.check_subnets(next, &held)
    }

    fn check_firewall(&self, next: &Config, caller: Option<IpAddr>) -> Result<(), ShutOut> {
        let own = self.store.stored().role.membership().map(|own| own.member);
        let members = self
            .outlook
            .members
            .iter()
            .map(|(member, _)| member.clone());
        let fellows = Vec::from_iter(members.filter(|member| Some(member.id) != own));
        let present = &self.settings.config.firewall;
        firewall::check_change(present, &next.firewall, &fellows, caller)
    }

    /// Returns whether the config has changed, which outdates the observation.
    pub(super) async fn review_offers(&mut self, seen: &Observation) -> bool {
        self.review_applied(seen).await
            || self.review_reloaded(seen).await
            || self.end_try(seen.now).await
    }

    /// The earlier config needs no review: a restart would bring it back too.
    async fn end_try(&mut self, now: Moment) -> bool {
        let Some(tentative) = self
            .offers
            .tentative
            .take_if(|tentative| tentative.ends <= now)
        else {
            return false;
        };
        tracing::warn!("the config on trial was not applied again, so the earlier one is back");
        self.take_config(tentative.earlier).await;
        self.offers.asks_again = false;
        self.settings.is_repeat = false;
        true
    }

    /// A try that follows another still goes back to the stored config.
    fn begin_try(&mut self, length: Duration) -> Tentative {
        let earlier = match self.offers.tentative.take() {
            Some(tentative) => tentative.earlier,
            None => self.settings.config.clone(),
        };
        let ends = self.clock.now() + length;
        Tentative { earlier, ends }
    }

    /// Once the node has served on the config in force, that is the one to go back to.
    pub(super) async fn notice_passed_config(&mut self, plan: &Plan) {
        let is_well = plan.blocker.is_none() || plan.report.role.membership().is_none();
        let has_passed =
            is_well && self.uptake() == Uptake::Passed && self.offers.tentative.is_none();
        let text = &self.settings.config.text;
        if !has_passed || self.outputs.passed_config.borrow().as_ref() == Some(text) {
            return;
        }
        if self
            .outputs
            .passed_config
            .send_replace(Some(text.clone()))
            .is_some()
        {
            let source = self.source.clone();
            errand::bounded(PATIENCE, move || source.forget_passed()).await;
        }
    }

    async fn review_applied(&mut self, seen: &Observation) -> bool {
        let Some(applied) = self.offers.applied.take() else {
            return false;
        };
        let answer = match self.review(&applied.new.config, applied.received, seen) {
            Review::Undecided if seen.now.since(applied.received) < REVIEW_TIMEOUT => {
                self.offers.applied = Some(applied);
                return false;
            }
            Review::Undecided => Err(ApplyError::VotersUnheard),
            Review::AfterTrial => Err(ApplyError::ImageOnTrial),
            Review::Refused(reason) => Err(ApplyError::Refused { reason }),
            Review::Accepted { restarts_etcd } => {
                self.store_accepted(&applied.new, restarts_etcd).await
            }
        };

        let is_taken = answer.is_ok() && !applied.new.is_dry_run;
        if is_taken {
            let tentative = applied.new.try_for.map(|length| self.begin_try(length));
            self.take_config(Arc::new(applied.new.config)).await;
            self.offers.tentative = tentative;
        }
        // The operator may have stopped waiting.
        applied.reply.send(answer).ok();
        is_taken
    }

    /// Returns what to tell the operator.
    async fn store_accepted(
        &mut self,
        new: &NewConfig,
        restarts_etcd: bool,
    ) -> Result<String, ApplyError> {
        let effect = if restarts_etcd {
            "etcd restarts when its turn comes and the other voters are healthy"
        } else {
            "etcd needs no restart"
        };
        if new.is_dry_run {
            return Ok(format!(
                "Dry run: the config is valid, and nothing was changed. With it, {effect}."
            ));
        }
        if let Some(length) = new.try_for {
            let length = humantime::format_duration(length);
            return Ok(format!(
                "Applied on trial: {effect}. The earlier config comes back in {length}, \
                 or at a restart, unless you apply one again."
            ));
        }
        let source = self.source.clone();
        let text = new.config.text.clone();
        let passed = self.outputs.passed_config.borrow().clone();
        let mut storing = Errand::start(async move {
            if let Some(passed) = passed.filter(|passed| *passed != text) {
                source.store_passed(&passed)?;
            }
            source.store(text.expose())
        });
        let Some(stored) = storing.within(PATIENCE).await else {
            self.offers.late_store = Some(storing);
            return Err(ApplyError::StoreHangs);
        };
        stored?;
        Ok(format!("Applied without a reboot: {effect}."))
    }

    /// The config in force has to be the one that the next start would read.
    pub(super) async fn finish_late_store(&mut self) {
        if let Some(storing) = &mut self.offers.late_store
            && storing.within(PATIENCE).await.is_some()
        {
            self.offers.late_store = None;
            self.reload().await;
        }
    }

    async fn review_reloaded(&mut self, seen: &Observation) -> bool {
        let Some(reloaded) = self.offers.reloaded.take() else {
            return false;
        };
        match self.review(&reloaded.config, reloaded.received, seen) {
            Review::Accepted { .. } => {
                self.take_config(Arc::new(reloaded.config)).await;
                return true;
            }
            Review::Refused(reason) => {
                self.offers.reload_error = Some(ReloadError::NotYetSafe { reason });
            }
            Review::Undecided | Review::AfterTrial => {}
        }
        self.offers.reloaded = Some(reloaded);
        false
    }

    fn review(&self, config: &Config, received: Moment, seen: &Observation) -> Review {
        let stored = self.store.stored();
        let names = settings::host_names(config, &self.inputs.facts.borrow(), stored.node);
        let listening = match self.etcd.process.launch() {
            Some(launch) => launch.placement.listen.as_slice(),
            None => &[],
        };
        let held = self.network.addresses.borrow();
        let placement = config
            .addresses
            .select(&held, &self.network.advertised, listening);

        let proposal = Proposal {
            received,
            cas: config.cas(),
            is_ca_out_of_date: !config.etcd_ca.is_valid_at(SystemTime::now()),
            flags: config.extra_args.clone(),
            identity: settings::identity(config, &names),
            placement: placement.ok(),
        };
        self.planner.review(stored, seen, &proposal)
    }

    async fn take_config(&mut self, config: Arc<Config>) {
        tracing::info!(hash = %config.hash, "took a new config");
        let mut source = self.source.clone();
        let tidy = move || {
            source.move_displaced_aside();
            source
        };
        if let Some(tidied) = errand::bounded(PATIENCE, tidy).await {
            self.source = tidied;
        }
        self.offers.forget_reload();

        self.offers.tentative = None;
        self.outputs.config.send_replace(Some(config.clone()));
        let node = self.store.stored().node;
        self.settings = self
            .settings
            .followed_by(config, &self.inputs.facts.borrow(), node);
        self.offers.asks_again = self.settings.is_repeat;
        self.network.start_over();
    }
}
