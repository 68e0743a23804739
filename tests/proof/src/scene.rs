//! One real planner in a made-up cluster, whose other agents do nothing and report what a test
//! tells them to.

use std::time::Duration;

use crate::{
    model::*,
    plan::{Answer, Plan, Planner, Review, Step, Termination},
    setups::Nature,
    world::{BOOT_TIMEOUT, Host, SOAK, UPKEEP, World, answer},
};

/// The hosts of the other voters. The first one leads, and has the lowest node ID.
pub const LEADER: usize = 0;
pub const FOLLOWER: usize = 2;
/// Longer than any wait that ends by itself.
pub const LONG: u64 = 300;

const TICK: Duration = Duration::from_millis(500);
const POLICY: Policy = Policy {
    size: None,
    auto_bootstrap: false,
    replace_after: None,
    has_subnets: true,
    upkeep: UPKEEP,
    soak: SOAK,
    boot_timeout: BOOT_TIMEOUT,
};

type Circumstance = Box<dyn Fn(&mut Observation)>;

pub struct Scene {
    pub world: World,
    /// The host whose agent is under test.
    pub own: usize,
    /// `None` for an agent that does not answer. Whether its etcd serves is filled in.
    pub reports: Vec<Option<Report>>,
    pub steps: Vec<Step>,
    pub answer: Option<Answer>,
    /// The etcd CA of the configs that are reviewed is out of date.
    pub offers_stale_ca: bool,
    planner: Planner,
    now: Moment,
    etcd_since: Moment,
    request: Option<Request>,
    asks_again: bool,
    circumstances: Vec<Circumstance>,
}

impl Scene {
    /// A follower among three healthy voters.
    pub fn voter() -> Scene {
        Scene::new(World::formed(3, 3), 1)
    }

    pub fn leader() -> Scene {
        Scene::new(World::formed(3, 3), LEADER)
    }

    /// An empty node beside three healthy voters.
    pub fn joiner() -> Scene {
        Scene::new(World::formed(4, 3), 3)
    }

    pub fn new(world: World, own: usize) -> Scene {
        let idle_report = |host: &Host| {
            let seen = host.observation(Moment::default(), Moment::default(), POLICY, Vec::new());
            Some(Planner::default().next(&host.stored, &seen).report)
        };
        Scene {
            reports: world.hosts.iter().map(idle_report).collect(),
            world,
            own,
            steps: Vec::new(),
            answer: None,
            offers_stale_ca: false,
            planner: Planner::default(),
            now: Moment::default(),
            etcd_since: Moment::default(),
            request: None,
            asks_again: false,
            circumstances: Vec::new(),
        }
    }

    /// Three voters that have always run on another setup than the first.
    pub fn running(setup: Setup) -> Scene {
        let mut world = World::formed(3, 3);
        for host in &mut world.hosts {
            host.wanted = setup.clone();
            host.stored.rollout.kept = Some(setup.clone());
            host.etcd.as_mut().unwrap().setup = setup.clone();
        }
        Scene::new(world, 1)
    }

    pub fn host(&mut self) -> &mut Host {
        &mut self.world.hosts[self.own]
    }

    pub fn roster(&mut self) -> &mut Roster {
        &mut self.world.clusters[0].roster
    }

    pub fn report_of(&mut self, host: usize) -> &mut Report {
        self.reports[host].as_mut().unwrap()
    }

    /// Changes every observation from now on.
    pub fn given(&mut self, circumstance: impl Fn(&mut Observation) + 'static) {
        self.circumstances.push(Box::new(circumstance));
    }

    /// The same for what each etcd answers.
    pub fn given_views(&mut self, change: impl Fn(&mut EtcdView) + 'static) {
        self.given(move |seen| {
            let probes = seen.peers.iter_mut().filter_map(|peer| peer.etcd.as_mut());
            probes
                .filter_map(|probe| probe.result.as_mut().ok())
                .for_each(&change);
        });
    }

    /// The same for the host that fails to answer on its agent's port, and how.
    pub fn given_agent_failure(&mut self, host: usize, cause: Cause) {
        self.given(move |seen| seen.peers[host].agent = crate::world::rebuff(seen.now, cause));
    }

    pub fn forget_circumstances(&mut self) {
        self.circumstances.clear();
    }

    /// Gives this node a binary or a flag, and returns the setup that it now wants.
    pub fn install(&mut self, nature: Nature) -> Setup {
        let serial = self.steps.len() as u64 + 1;
        self.host().wanted = nature.given_to(&self.host().wanted, serial);
        self.host().wanted.clone()
    }

    pub fn ask(&mut self, operation: Operation) {
        self.now = self.now + TICK;
        self.request = Some(Request {
            operation,
            token: Token(0),
            received: self.now,
        });
        self.answer = None;
    }

    pub fn ask_again(&mut self) {
        self.asks_again = true;
    }

    /// The machine is off, its agent included.
    pub fn switch_off(&mut self, host: usize) {
        self.world.hosts[host].lose_power();
        self.reports[host] = None;
    }

    /// This node's machine loses power, and boots at once.
    pub fn cut_power(&mut self) {
        self.host().lose_power();
        self.planner = Planner::default();
        self.now = Moment::default();
    }

    fn observe(&self) -> Observation {
        let peer = |other: usize| {
            let mut peer = Peer::unasked([127, 0, 0, 1].into(), Origin::Own);
            if other != self.own {
                let is_denied = self
                    .world
                    .clusters
                    .first()
                    .is_some_and(|cluster| cluster.denies_agents);
                let serving = self.world.serves(other) && !is_denied;
                let report = self.reports[other]
                    .clone()
                    .map(|report| Report { serving, ..report });
                peer = Peer::unasked(self.world.hosts[other].address(), Origin::Listed);
                peer.agent = answer(self.now, report);
            }
            self.world.probe_etcd(self.own, other, self.now, &mut peer);
            peer
        };
        let peers = (0..self.world.hosts.len()).map(peer).collect();
        let host = &self.world.hosts[self.own];
        let mut seen = host.observation(self.now, self.etcd_since, POLICY, peers);
        seen.request = self.request;
        seen.asks_again = self.asks_again;
        seen.local.defragmenting = host.is_defragmenting();
        self.circumstances
            .iter()
            .for_each(|circumstance| circumstance(&mut seen));
        seen
    }

    /// What the planner says a moment later. Its step is not carried out.
    pub fn plan(&mut self) -> Plan {
        self.now = self.now + TICK;
        self.world.elect().unwrap();
        let seen = self.observe();
        self.asks_again = false;
        self.planner.next(&self.world.hosts[self.own].stored, &seen)
    }

    /// Plans, and carries out the step if that only changes the node's stored state.
    pub fn follow_own_state(&mut self) {
        if let Some(Step::Store(stored)) = self.plan().step {
            self.host().stored = stored;
        }
    }

    /// Lets the agent work for a number of seconds.
    pub fn run(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.tick();
        }
    }

    #[track_caller]
    pub fn run_until(&mut self, is_reached: impl Fn(&mut Scene) -> bool) {
        for _ in 0..LONG {
            self.tick();
            if is_reached(self) {
                return;
            }
        }
        panic!("it never came to that: {}", self.warnings());
    }

    #[track_caller]
    pub fn run_until_on_trial(&mut self) {
        self.run_until(|scene| scene.host().on_trial().is_some());
    }

    fn tick(&mut self) {
        let plan = self.plan();
        if plan.answer.is_some() {
            (self.answer, self.request) = (plan.answer, None);
        }
        let Some(step) = plan.step else { return };
        match &step {
            Step::Call { via, call } => {
                let result = self
                    .world
                    .call(self.world.callee(self.own, *via), call, false);
                self.planner.record(call, &result, self.now);
            }
            step => self.world.act(self.own, step).unwrap(),
        }
        match step {
            Step::StartEtcd { .. } => self.etcd_since = self.now,
            Step::Defragment(_) => self.request = None,
            _ => {}
        }
        self.steps.push(step);
    }

    pub fn review(&mut self, cas: Cas) -> Review {
        let received = self.now;
        self.plan();
        self.review_since(received, cas)
    }

    /// For a config that came later than every answer so far.
    pub fn review_at_once(&mut self, cas: Cas) -> Review {
        self.plan();
        self.review_since(self.now + TICK, cas)
    }

    fn review_since(&self, received: Moment, cas: Cas) -> Review {
        let host = &self.world.hosts[self.own];
        let flags = host.wanted.flags.clone();
        let proposal = Proposal {
            received,
            cas,
            is_ca_out_of_date: self.offers_stale_ca,
            flags,
            identity: host.identity,
            placement: Some(host.placement()),
        };
        self.planner
            .review(&host.stored, &self.observe(), &proposal)
    }

    pub fn has_taken(&self, is_wanted: impl Fn(&Step) -> bool) -> bool {
        self.steps.iter().any(is_wanted)
    }

    pub fn has_stopped_etcd(&self) -> bool {
        self.has_taken(|step| {
            matches!(
                step,
                Step::StopEtcd | Step::StopVoter(_) | Step::StopForCure(_)
            )
        })
    }

    /// How often etcd was started on a setup.
    pub fn starts_on(&self, setup: &Setup) -> usize {
        self.steps
            .iter()
            .filter(|step| matches!(step, Step::StartEtcd { launch, .. } if launch.setup == *setup))
            .count()
    }

    pub fn running_setup(&mut self) -> Setup {
        self.host().etcd.as_ref().expect("etcd runs").setup.clone()
    }

    pub fn has_kept(&mut self, setup: &Setup) -> bool {
        self.host().stored.rollout.kept.as_ref() == Some(setup)
    }

    pub fn has_marked(&mut self, setup: &Setup) -> bool {
        self.host().stored.rollout.marks.failure_of(setup).is_some()
    }

    pub fn blocker(&mut self) -> Blocker {
        self.plan().blocker.expect("something blocks this node")
    }

    pub fn termination(&self) -> Option<Termination> {
        self.planner
            .outlook(&self.world.hosts[self.own].stored, &self.observe())
            .termination
    }

    pub fn warnings(&self) -> String {
        self.planner
            .outlook(&self.world.hosts[self.own].stored, &self.observe())
            .warnings
            .join("\n")
    }

    /// The reason for which the operator's request was refused.
    pub fn refusal(&self) -> &str {
        match &self.answer {
            Some(Answer::Refused(why)) => why,
            other => panic!("not refused: {other:?}"),
        }
    }

    /// etcd goes on as it is, and status has these words for why.
    #[track_caller]
    pub fn assert_held_back(&mut self, words: &str) {
        self.run(LONG);
        assert!(!self.has_stopped_etcd());
        assert_says(&self.warnings(), words);
    }

    #[track_caller]
    pub fn assert_rolls_out(&mut self) {
        self.run(30);
        let wanted = self.host().wanted.clone();
        assert!(self.has_kept(&wanted), "{}", self.warnings());
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in {text:?}");
}
