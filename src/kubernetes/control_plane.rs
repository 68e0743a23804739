//! The loop: refresh, observe, plan, publish, act.

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::{join_all, select_all};
use rustix::process::geteuid;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{
    binaries::Binaries,
    board::BoardLink,
    objects::Keeper,
    situation::{Situation, Summary},
    store::Store,
    supervisor::{StartError, Supervisor},
    wanted::Wanted,
};
use crate::{
    model::{
        Blocker, Code, Moment,
        kubernetes::{Exit, Launch, Observation, Observed, Program},
        listed,
    },
    paths::Paths,
    plan::{
        Uptake,
        kubernetes::{Planner, Standing, Step},
    },
    status::{KubernetesStatus, ProgramStatus},
    warnings::Warnings,
};

const IDLE: Duration = Duration::from_secs(2);
/// While a program starts or stops, or a change is under way.
const BRISK: Duration = Duration::from_millis(500);

/// All that the loop can touch of the agent.
pub struct Links {
    pub paths: Paths,
    /// The folder that has the three programs. `None` for `PATH`.
    pub programs: Option<PathBuf>,
    pub situation: watch::Receiver<Option<Arc<Situation>>>,
    pub summary: watch::Sender<Summary>,
    /// Tells the agent's loop that the summary has changed.
    pub wake: Arc<Notify>,
    pub warnings: Warnings,
}

pub struct ControlPlane {
    links: Links,
    started: Instant,
    /// In the order of [`Program::ALL`].
    supervisors: [Supervisor; 3],
    binaries: Binaries,
    wanted: Wanted,
    planner: Planner,
    board: BoardLink,
    needs_board: bool,
    objects: Keeper,
}

impl ControlPlane {
    pub fn new(links: Links) -> ControlPlane {
        ControlPlane {
            started: Instant::now(),
            supervisors: Program::ALL.map(|program| Supervisor::new(program, &links.paths)),
            binaries: Binaries::new(links.programs.clone(), &links.paths),
            wanted: Wanted::default(),
            planner: Planner::default(),
            board: BoardLink::default(),
            needs_board: false,
            objects: Keeper::default(),
            links,
        }
    }

    /// Runs until `stop` returns, and then stops the programs. Dropping it leaves them running.
    pub async fn run(mut self, stop: impl Future<Output = ()>) {
        tokio::select! {
            () = self.follow() => {}
            () = stop => {}
        }
        let now = self.now();
        join_all(
            self.supervisors
                .iter_mut()
                .map(|supervisor| supervisor.stop(now)),
        )
        .await;
        for supervisor in &mut self.supervisors {
            supervisor.folder.remove().ok();
        }
    }

    fn now(&self) -> Moment {
        Moment(self.started.elapsed())
    }

    async fn follow(&mut self) {
        let mut store = None;
        loop {
            let situation = self.links.situation.borrow_and_update().clone();
            let pause = match situation {
                Some(situation) => self.tick_with_store(&mut store, &situation).await,
                None => Duration::MAX,
            };
            let ends = self
                .supervisors
                .iter()
                .map(|supervisor| Box::pin(supervisor.ended()));
            let is_supervising = store.is_some();
            tokio::select! {
                () = sleep(pause) => {}
                Ok(()) = self.links.situation.changed() => {}
                _ = select_all(ends), if is_supervising => {}
            }
        }
    }

    /// With a state that this release cannot read, the programs are left as they are.
    async fn tick_with_store(
        &mut self,
        store: &mut Option<Store>,
        situation: &Arc<Situation>,
    ) -> Duration {
        let opened = store
            .take()
            .map_or_else(|| Store::open(&self.links.paths), Ok);
        match opened {
            Ok(opened) => self.tick(store.insert(opened), situation).await,
            Err(error) => {
                let hint = "Check the disk, or install the agent that wrote the file.";
                let standing = Standing {
                    trouble: Some(Blocker::new(Code::StateDamaged, error.to_string(), hint)),
                    uptake: Uptake::Passed,
                    ..Standing::default()
                };
                self.publish(situation, standing, Vec::new());
                IDLE
            }
        }
    }

    /// Goes once round the loop. Returns how long the next tick can wait if nothing happens.
    async fn tick(&mut self, store: &mut Store, situation: &Arc<Situation>) -> Duration {
        self.refresh(store, situation).await;
        let seen = self.observe(store, situation).await;
        let plan = self.planner.next(store.stored(), &seen);
        let had_board = std::mem::replace(&mut self.needs_board, plan.needs_board);

        let programs = self.statuses(store);
        self.warn_of_versions(situation, &programs);
        self.publish(situation, plan.standing.clone(), programs);
        match plan.step {
            Some(step) => self.act(step, store, situation).await,
            None if self.needs_board && !had_board => Duration::ZERO,
            None => self.rest(store, situation, &plan.standing).await,
        }
    }

    /// The upkeep that needs no decision.
    async fn refresh(&mut self, store: &mut Store, situation: &Arc<Situation>) {
        let unsaved = store.save().err();
        self.warn("kubernetes-state", unsaved.map(|error| error.to_string()));
        self.wanted.follow(situation.settings());
        let stored = store.stored();
        self.wanted
            .look_at_binaries(&mut self.binaries, &self.supervisors, stored.kept.as_ref())
            .await;
        let setups = stored.kept.iter().chain(&stored.trying);
        let parts = setups.flat_map(|setup| &setup.parts);
        self.binaries.keep_only(
            parts
                .map(|(program, part)| (*program, part.binary))
                .collect(),
        );
        self.binaries.make_copies(false);

        let now = self.now();
        let mut unrenewed = None;
        for supervisor in &mut self.supervisors {
            let id = supervisor.launch().map(|launch| launch.part.recipe);
            let recipe = id.and_then(|id| store.recipe(id));
            if let Some((id, recipe)) = id.zip(recipe)
                && let Err(error) = supervisor.folder.fill(id, recipe, situation)
            {
                unrenewed = Some(format!("the certificates are not renewed: {error}"));
            }
            supervisor.reap(recipe, now);
        }
        self.warn("kubernetes-certificates", unrenewed);
        join_all(
            self.supervisors
                .iter_mut()
                .map(|supervisor| supervisor.probe(now)),
        )
        .await;
    }

    async fn observe(&mut self, store: &Store, situation: &Situation) -> Observation {
        let mut read = None;
        if self.needs_board {
            read = self.board.read(&situation.credentials).await;
        } else {
            self.board.close();
        }

        let kept = store.stored().kept.iter().flat_map(|kept| &kept.parts);
        let lost = kept.filter(|(program, part)| self.binaries.is_lost(**program, part.binary));
        let programs = self.supervisors.iter().map(|supervisor| {
            let observed = Observed {
                process: supervisor.process(),
                surroundings: situation.surroundings(supervisor.program),
            };
            (supervisor.program, observed)
        });
        let last = self.links.summary.borrow().about.clone();
        let is_new_config = last.is_none_or(|last| !Arc::ptr_eq(&last.config, &situation.config));
        let place = &situation.place;
        Observation {
            now: self.now(),
            node: place.node,
            name: place.names.short.clone(),
            soak: situation.config.quorum.rollout.soak,
            is_member: place.cluster.is_some(),
            etcd_serves: place.etcd_serves,
            wanted: self.wanted.setup.clone(),
            refusal: self.wanted.refusal.clone(),
            lost_binaries: lost.map(|(_, part)| part.binary).collect(),
            programs: programs.collect(),
            read,
            asks_again: is_new_config && situation.is_repeat,
        }
    }

    /// Of the programs that run, or are to.
    fn statuses(&self, store: &Store) -> Vec<ProgramStatus> {
        let supervisors = self.supervisors.iter();
        let shown = supervisors.filter(|supervisor| is_in_use(supervisor, store));
        shown.map(Supervisor::status).collect()
    }

    fn publish(
        &self,
        situation: &Arc<Situation>,
        standing: Standing,
        programs: Vec<ProgramStatus>,
    ) {
        let is_shown = situation.settings().is_some() || !programs.is_empty();
        let status = KubernetesStatus {
            blocker: standing.change.clone().or(standing.trouble.clone()),
            programs,
        };
        let summary = Summary {
            about: Some(situation.clone()),
            standing,
            status: is_shown.then_some(status),
        };
        let last = self.links.summary.send_replace(summary.clone());
        if last != summary && (is_shown || last.status.is_some()) {
            self.links.wake.notify_one();
        }
    }

    async fn act(&mut self, step: Step, store: &mut Store, situation: &Arc<Situation>) -> Duration {
        let now = self.now();
        match step {
            Step::Store(stored) => {
                if let Some(mark) = &stored.failed {
                    tracing::warn!(failure = mark.failure, "Kubernetes goes back");
                }
                store.set(*stored, &self.wanted.recipes);
            }
            Step::Stop(program) => self.supervisors[program as usize].ask_to_stop(now),
            Step::Start(program, launch) => {
                if let Err(error) = self.start(program, launch, store, situation) {
                    let exit = Exit {
                        part: launch.part,
                        started: now,
                        reason: error.to_string(),
                    };
                    self.supervisors[program as usize].fail(exit, now);
                }
            }
            Step::Post(board, revision) => {
                if !self.board.post(&board, revision).await {
                    return IDLE;
                }
            }
        }
        Duration::ZERO
    }

    fn start(
        &mut self,
        program: Program,
        launch: Launch,
        store: &Store,
        situation: &Arc<Situation>,
    ) -> Result<(), StartError> {
        let binary = self.binaries.find(program, launch.part.binary)?;
        let recipe = store.recipe(launch.part.recipe);
        let recipe = recipe.expect("the planner starts only what is stored");
        let now = self.now();
        self.supervisors[program as usize].start(launch, &binary, recipe, situation, now)
    }

    /// Does what can wait until the planner has no step.
    async fn rest(
        &mut self,
        store: &Store,
        situation: &Situation,
        standing: &Standing,
    ) -> Duration {
        for supervisor in &mut self.supervisors {
            if !is_in_use(supervisor, store) {
                supervisor.folder.remove().ok();
            }
        }
        self.keep_objects(situation, standing).await;
        if standing.trouble.is_none() {
            self.learn_versions().await;
        }
        let has_served_long = standing.awaited.is_none() && !store.stored().proven.is_empty();
        self.binaries.make_copies(has_served_long);
        let uncopied = self.binaries.copy_error.as_ref();
        let uncopied =
            uncopied.map(|error| format!("there is no way back from the next binary: {error}"));
        self.warn("kubernetes-copies", uncopied);

        let in_use = || {
            self.supervisors
                .iter()
                .filter(|supervisor| is_in_use(supervisor, store))
        };
        if in_use().next().is_none() && situation.settings().is_none() {
            return Duration::MAX;
        }
        let is_changing = |change: &Blocker| matches!(change.code, Code::OnTrial | Code::Changing);
        let is_calm = in_use().all(Supervisor::is_ready)
            && !standing.change.as_ref().is_some_and(is_changing);
        if is_calm { IDLE } else { BRISK }
    }

    /// A config's objects wait until the config has passed, since they do not come back out.
    async fn keep_objects(&mut self, situation: &Situation, standing: &Standing) {
        let api_server = &self.supervisors[Program::ApiServer as usize];
        match (situation.settings(), api_server.folder.client()) {
            (Some(settings), Some(client)) if standing.uptake == Uptake::Passed => {
                if api_server.is_ready() {
                    self.objects
                        .tend(client, settings, situation.place.cluster)
                        .await;
                }
            }
            _ => self.objects.rest(),
        }
        self.warn("kubernetes-objects", self.objects.warning());
    }

    async fn learn_versions(&mut self) {
        for supervisor in &mut self.supervisors {
            if let Some(launch) = supervisor.launch()
                && supervisor.needs_version()
            {
                let binary = self.binaries.find(supervisor.program, launch.part.binary);
                supervisor.learn_version(binary.ok().as_deref()).await;
            }
        }
    }

    fn warn_of_versions(&self, situation: &Situation, programs: &[ProgramStatus]) {
        let mismatch = |status: &ProgramStatus| {
            let settings = situation
                .settings()?
                .programs
                .get(&Program::named(&status.name)?)?;
            let (asked, runs) = (settings.version.as_ref()?, status.version.as_ref()?);
            let is_other = asked.trim_start_matches('v') != runs;
            is_other.then(|| format!("{} is v{runs} and not {asked}", status.name))
        };
        let mismatches = listed(programs.iter().filter_map(mismatch));
        let warning =
            format!("the installed programs run, whatever the config's images: {mismatches}");
        self.warn(
            "kubernetes-versions",
            (!mismatches.is_empty()).then_some(warning),
        );

        let has_no_user = self
            .supervisors
            .iter()
            .any(|supervisor| supervisor.folder.user.is_none());
        let runs_as_root = !programs.is_empty() && has_no_user && geteuid().is_root();
        let warning = "the programs run as root, since their own users are not mapped here, or cannot \
                       enter the folder that --root names";
        self.warn("kubernetes-users", runs_as_root.then(|| warning.to_owned()));
    }

    fn warn(&self, subject: &'static str, warning: Option<String>) {
        match warning {
            Some(warning) => self
                .links
                .warnings
                .set(subject, format!("Kubernetes: {warning}")),
            None => self.links.warnings.clear(subject),
        }
    }
}

fn is_in_use(supervisor: &Supervisor, store: &Store) -> bool {
    let target = store.stored().target();
    supervisor.launch().is_some()
        || target.is_some_and(|setup| setup.parts.contains_key(&supervisor.program))
}
