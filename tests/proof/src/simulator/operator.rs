//! People who change things, well and badly.

mod tidying;

use fastrand::Rng;

use super::{Agent, Event, Simulation, verdict::LONG_ENOUGH};
use crate::{
    model::*,
    plan::Review,
    setups::{self, Nature},
    world::{Broken, Flaw, Host},
};

const OLD_CA: Token = Token(0xa);
const NEW_CA: Token = Token(0xb);
/// The steps of a CA's replacement. Each list has the issuing one first.
const CA_STEPS: [&[Token]; 4] = [&[OLD_CA], &[OLD_CA, NEW_CA], &[NEW_CA, OLD_CA], &[NEW_CA]];

const FULL_DATABASE: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Deed {
    GoodFlag,
    Install(Nature),
    AskAgain,
    NextCaStep,
    AnyCaStep,
    ToggleAuthentication,
    ForceRecovery,
    FillDatabase,
    RaiseQuota,
    AbandonUnknownTurn,
    Defragment,
    Reboot,
    Vacate,
    Terminate,
    Pause,
    Resume,
    Rejoin,
    RollBack,
    Upgrade(Option<Flaw>),
}

/// Each schedule draws on a few themes, so that their deeds meet each other often.
const THEMES: [&[Deed]; 8] = {
    use {Deed::*, Nature::*};
    [
        &[GoodFlag, GoodFlag, Install(Sound)],
        &[
            Install(UnknownFlag),
            Install(FatalValue),
            Install(RefusesWrites),
            Install(Hangs),
            Install(DiesAtOnce),
            Install(DiesLate),
            AskAgain,
        ],
        &[NextCaStep, NextCaStep, NextCaStep, AnyCaStep],
        &[
            ToggleAuthentication,
            ToggleAuthentication,
            GoodFlag,
            ForceRecovery,
        ],
        &[FillDatabase, RaiseQuota],
        &[AbandonUnknownTurn, Defragment, Reboot, Vacate, Terminate],
        &[Pause, Pause, Pause, Resume, Rejoin],
        &[RollBack, RollBack, Resume],
    ]
};

/// One schedule in eight has these besides its themes.
const UPGRADES: [Deed; 6] = [
    Deed::Upgrade(None),
    Deed::Upgrade(None),
    Deed::Upgrade(Some(Flaw::DoesNotBoot)),
    Deed::Upgrade(Some(Flaw::EtcdHangs)),
    Deed::Upgrade(Some(Flaw::EtcdDies)),
    Deed::Upgrade(Some(Flaw::KubernetesDies)),
];

#[derive(Debug, Default)]
pub(super) struct Operator {
    deeds: Vec<Deed>,
    /// Bit `n` is set if the agent of host `n` talks like a released one.
    released: u8,
    /// Tells each new setup from the earlier ones.
    serial: u64,
    /// The step of the CA's replacement that every node begins on.
    first_ca_step: usize,
    /// The step that every node is to end on, once the operator has chosen it.
    last_ca_step: Option<usize>,
    pub is_terminating: [bool; 8],
    /// A machine whose agent has said that it may be reset, or taken away.
    to_replace: Option<usize>,
}

/// A config with other CAs, which waits for the planner's review.
pub(super) struct Offer {
    step: usize,
    received: Moment,
    /// A SIGHUP asks until the config is accepted, and `apply-config` only once.
    keeps_asking: bool,
}

impl Operator {
    /// About one schedule in three has machine faults alone.
    pub fn new(random: &mut Rng) -> Operator {
        let themes = random.choice([0, 0, 1, 2, 3]).unwrap();
        let mut deeds = Vec::new();
        for _ in 0..themes {
            // The theme of bad setups is the likeliest, since trials exist to catch them.
            let theme = random.choice([0, 1, 1, 1, 2, 3, 4, 5, 6, 7]).unwrap();
            deeds.extend(THEMES[theme]);
        }
        if random.get_seed().is_multiple_of(8) {
            deeds.extend(UPGRADES);
        }
        let released = if random.u8(..6) == 0 {
            random.u8(..)
        } else {
            0
        };
        Operator {
            deeds,
            released,
            first_ca_step: random.usize(..3),
            ..Operator::default()
        }
    }

    pub fn is_idle(&self) -> bool {
        self.deeds.is_empty()
    }

    pub fn first_setup(&self) -> Setup {
        let trust = if self.replaces_ca() {
            CA_STEPS[self.first_ca_step].to_vec()
        } else {
            Vec::new()
        };
        Setup {
            trust,
            ..setups::first()
        }
    }

    fn replaces_ca(&self) -> bool {
        self.deeds.contains(&Deed::NextCaStep)
    }

    pub fn is_released(&self, host: usize) -> bool {
        self.released & 1 << host != 0
    }

    /// A released agent neither sends the newer fields nor reads them. Only that is modelled:
    /// behind the wire it is today's planner, with trials of its own, where a real one would
    /// restart on any config and never go back.
    pub fn on_the_wire(&self, report: Report, sender: usize, receiver: usize) -> Report {
        if !self.is_released(sender) && !self.is_released(receiver) {
            return report;
        }
        Report {
            version: None,
            config: None,
            trust: None,
            rebuff: None,
            trial: None,
            only_holds: false,
            marks: Marks::default(),
            held_back: None,
            holds_key: false,
            paused: false,
            revision_ceiling: None,
            keeps_v2_entries: false,
            advances: None,
            leaving: false,
            heeds_pauses: false,
            relayed_to: Vec::new(),
            cluster_names: Vec::new(),
            ..report
        }
    }
}

fn ca_step(host: &Host) -> usize {
    CA_STEPS
        .iter()
        .position(|step| *step == host.wanted.trust)
        .unwrap_or(0)
}

fn is_sound(setup: &Setup) -> bool {
    Nature::of(setup) == Nature::Sound
}

impl Simulation {
    /// The operator does one deed. A deed is no machine's failure, so it excuses no lost quorum.
    pub(super) fn meddle(&mut self) -> Result<(), Broken> {
        let Some(deed) = self.random.choice(&self.operator.deeds).copied() else {
            return Ok(());
        };
        let host = self.random.usize(..self.agents.len());
        // Most changes go to every node, and some to a few.
        let reach = if self.one_in(4) {
            self.random.u8(..)
        } else {
            u8::MAX
        };
        let hosts: Vec<usize> = (0..self.agents.len())
            .filter(|host| reach & 1 << host != 0)
            .collect();
        self.trace(format_args!("{deed:?} {host} ({hosts:?})"));
        self.perform(deed, host, &hosts);
        Ok(())
    }

    /// A request goes to `host`, and a change of config to `hosts`.
    fn perform(&mut self, deed: Deed, host: usize, hosts: &[usize]) {
        match deed {
            Deed::GoodFlag => self.configure(hosts, |setup, serial| {
                setups::with_flag(setup, "snapshot-count", serial)
            }),
            Deed::Install(nature) => {
                self.configure(hosts, |setup, serial| nature.given_to(setup, serial))
            }
            Deed::AskAgain => self.ask_again(host),
            Deed::NextCaStep => {
                let lowest = self.world.hosts.iter().map(ca_step).min().unwrap();
                self.offer_ca_step(hosts, (lowest + 1).min(CA_STEPS.len() - 1));
            }
            Deed::AnyCaStep => {
                let step = self.random.usize(..CA_STEPS.len());
                self.offer_ca_step(hosts, step);
            }
            Deed::ToggleAuthentication => {
                if let Some(id) = self.served_cluster(host) {
                    self.world.cluster_mut(id).denies_agents ^= true;
                }
            }
            Deed::ForceRecovery => self.recover_beside_etcd(host),
            Deed::FillDatabase => self.world.database_bytes = FULL_DATABASE,
            Deed::RaiseQuota => self.raise_quota(hosts),
            Deed::AbandonUnknownTurn => {
                if let Some(id) = self.served_cluster(host) {
                    self.abandon_unknown_turn(id);
                }
            }
            Deed::Defragment => self.ask(host, Operation::Defragment),
            Deed::Reboot => self.ask(host, Operation::Reboot),
            Deed::Upgrade(flaw) => {
                self.operator.serial += 1;
                self.upgrade(hosts, self.operator.serial, flaw);
            }
            Deed::Pause => self.ask_to_pause(host),
            Deed::Resume => self.ask(host, Operation::Resume),
            Deed::Rejoin => {
                for host in hosts {
                    self.ask(*host, Operation::Rejoin);
                }
            }
            Deed::RollBack => self.suspensions.restorer = Some(host),
            Deed::Vacate | Deed::Terminate if !self.may_wipe() || self.world.founded.is_none() => {}
            Deed::Vacate => {
                self.note_departure(host);
                self.ask(host, Operation::Vacate);
            }
            Deed::Terminate => {
                self.note_departure(host);
                self.operator.is_terminating[host] = true;
            }
        }
    }

    /// Asks a node whose etcd runs to recover, with force or without.
    fn recover_beside_etcd(&mut self, host: usize) {
        if self.world.hosts[host].running_as().is_none() {
            return;
        }
        let is_forced = self.random.bool();
        let from_snapshot = self.random.bool();
        let recovery = Recovery {
            from_snapshot,
            is_forced,
            ..Recovery::default()
        };
        self.ask(host, Operation::Recover(recovery));
    }

    /// A machine that is to be taken away counts as a wipe from now on.
    fn note_departure(&mut self, host: usize) {
        self.history.wipes += 1;
        self.history.asked_to_leave[host] = true;
    }

    fn configure(&mut self, hosts: &[usize], change: impl Fn(&Setup, u64) -> Setup) {
        self.operator.serial += 1;
        for host in hosts {
            let wanted = &mut self.world.hosts[*host].wanted;
            *wanted = change(wanted, self.operator.serial);
        }
    }

    fn raise_quota(&mut self, hosts: &[usize]) {
        self.configure(hosts, |setup, _| {
            setups::with_flag(setup, "quota-backend-bytes", 2 * FULL_DATABASE)
        });
    }

    fn ask_again(&mut self, host: usize) {
        if let Some(agent) = &mut self.agents[host] {
            agent.asks_again = true;
        }
    }

    /// An agent of a later release took the turn, and died.
    fn abandon_unknown_turn(&mut self, id: ClusterId) {
        let cluster = self.world.cluster_mut(id);
        if cluster.roster.intent.is_none() && !cluster.roster.no_space {
            cluster.roster.intent = Some(Intent {
                revision: Revision(cluster.next_revision),
                claim: None,
            });
            cluster.next_revision += 1;
            self.events.insert(Event::UnknownTurn);
        }
    }

    fn offer_ca_step(&mut self, hosts: &[usize], step: usize) {
        let keeps_asking = self.random.bool();
        for host in hosts {
            if let Some(agent) = &mut self.agents[*host] {
                agent.offer = Some(Offer {
                    step,
                    received: Moment(self.now - agent.booted),
                    keeps_asking,
                });
            }
        }
    }

    pub(super) fn review_offer(
        &mut self,
        host: usize,
        agent: &mut Agent,
        seen: &Observation,
    ) -> Result<(), Broken> {
        let Some(offer) = &agent.offer else {
            return Ok(());
        };
        let trust = CA_STEPS[offer.step].to_vec();
        let own = &self.world.hosts[host];
        let proposal = Proposal {
            received: offer.received,
            cas: Cas {
                etcd: trust.clone(),
                ..Cas::default()
            },
            is_ca_out_of_date: false,
            flags: own.wanted.flags.clone(),
            identity: own.identity,
            placement: None,
        };
        let review = agent.planner.review(&own.stored, seen, &proposal);
        self.trace(format_args!(
            "  {host} reviews CA step {}: {review:?}",
            offer.step
        ));
        match review {
            Review::Undecided | Review::AfterTrial => return Ok(()),
            Review::Refused(_) => {
                self.events.insert(Event::CaStepRefused);
                if !offer.keeps_asking {
                    agent.offer = None;
                }
                return Ok(());
            }
            Review::Accepted { .. } => agent.offer = None,
        }
        self.adopt_trust(host, trust)
    }

    /// Puts an accepted list of CAs into a host's config, and judges the effect.
    fn adopt_trust(&mut self, host: usize, trust: Vec<Token>) -> Result<(), Broken> {
        let guarded = self.guarded_cluster(host);
        let is_new_issuer = self.world.hosts[host].wanted.trust.first() != trust.first();
        if is_new_issuer && guarded.is_some() {
            self.events.insert(Event::CaIssuerChanged);
        }
        let served = self.world.leaders;
        self.world.hosts[host].wanted.trust = trust;
        self.world.elect()?;
        // A released agent does not say what it trusts, so beside one the order of the steps is the
        // operator's duty.
        let is_checkable =
            self.operator.released == 0 && self.now - self.history.last_failure() > LONG_ENOUGH / 2;
        if is_checkable
            && self.has_long_served(host)
            && guarded.is_some_and(|id| !self.world.has_quorum(id))
        {
            return Err("no agent's own step takes the cluster below quorum: a CA step did");
        }
        if served != self.world.leaders {
            self.history.last_fault = self.now;
        }
        self.note_health();
        Ok(())
    }

    pub(super) fn release(&mut self, host: usize, event: Event) -> Result<(), Broken> {
        if self.has_long_served(host) {
            return Err("no step costs quorum: a machine was let go while its member voted");
        }
        self.events.insert(event);
        self.operator.to_replace = Some(host);
        Ok(())
    }

    pub(super) fn replace_if_released(&mut self, host: usize) -> Result<(), Broken> {
        if self.operator.to_replace.take().is_none() {
            return Ok(());
        }
        self.trace(format_args!("A new machine takes the place of {host}"));
        if self.world.is_voter(host) {
            self.history.last_fault = self.now;
        }
        self.wipe(host);
        self.world.elect()
    }
}
