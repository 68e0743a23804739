//! One program's process: starts it so that it outlives the agent, watches it, and stops it.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    process::Child,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    binaries::{Binary, BinaryError},
    client::Health,
    folder::{Folder, FolderError},
    last_words::last_words,
    recipe::Recipe,
    situation::Situation,
};
use crate::{
    backoff::Backoff,
    disk::{self, At, DiskError, Owner},
    model::{
        ExtraArgs, Moment, WallTime,
        kubernetes::{Exit, Launch, Process, Program},
    },
    paths::Paths,
    process::{Log, Pidfd, adopt, boot_id, detach, watch_or_kill},
    status::ProgramStatus,
    text::shortened,
};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// A run this long ends the back-off.
const LONG_RUN: Duration = Duration::from_secs(60);
/// How long a program gets to end by itself. It holds no data of its own.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Binary(#[from] BinaryError),
    #[error(transparent)]
    Folder(#[from] FolderError),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// Written before the program starts, for the agent that adopts it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot: String,
    launch: Launch,
    log_offset: u64,
}

struct Running {
    record: Record,
    pidfd: Pidfd,
    /// `None` for an adopted process, which its new parent reaps.
    child: Option<Child>,
    since: Moment,
    health: Health,
    heard: Moment,
    /// Set once it has been asked to stop.
    kill_at: Option<Moment>,
    /// `None` until the binary has been asked.
    version: Option<String>,
}

pub struct Supervisor {
    pub program: Program,
    pub folder: Folder,
    record_path: PathBuf,
    log: Log,
    audit_log: PathBuf,
    running: Option<Running>,
    exit: Option<Exit>,
    backoff: Backoff,
    retry_at: Moment,
    failures: u64,
    changed_at: SystemTime,
}

impl Supervisor {
    /// Adopts the process that an earlier agent left running, if there is one.
    pub fn new(program: Program, paths: &Paths) -> Supervisor {
        let folder = Folder::new(program, paths);
        let mut supervisor = Supervisor {
            program,
            record_path: folder.path.with_extension("json"),
            folder,
            log: Log(paths.kubernetes_log(program)),
            audit_log: paths.audit_log(),
            running: None,
            exit: None,
            backoff: BACKOFF,
            retry_at: Moment::default(),
            failures: 0,
            changed_at: SystemTime::now(),
        };
        if let Ok(json) = fs::read(&supervisor.record_path)
            && let Ok(record) = serde_json::from_slice::<Record>(&json)
            && let Some(pidfd) = adopt(&supervisor.stat_path(), &record.boot)
        {
            tracing::info!(%program, pid = pidfd.pid.as_raw_pid(), "adopted");
            supervisor.watch(record, pidfd, None, Moment::default());
        }
        supervisor
    }

    fn stat_path(&self) -> PathBuf {
        self.record_path.with_extension("stat")
    }

    fn watch(&mut self, record: Record, pidfd: Pidfd, child: Option<Child>, now: Moment) {
        self.exit = None;
        self.changed_at = SystemTime::now();
        self.running = Some(Running {
            record,
            pidfd,
            child,
            since: now,
            health: Health::Silent("it has yet to be asked".to_owned()),
            heard: now,
            kill_at: None,
            version: None,
        });
    }

    pub fn launch(&self) -> Option<Launch> {
        Some(self.running.as_ref()?.record.launch)
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.process(), Process::Running { problem: None, .. })
    }

    pub fn process(&self) -> Process {
        let Some(running) = &self.running else {
            return Process::Stopped {
                retry_at: self.retry_at,
                exit: self.exit.clone(),
            };
        };
        if running.kill_at.is_some() {
            return Process::Stopping;
        }
        Process::Running {
            launch: running.record.launch,
            problem: match &running.health {
                Health::Ready => None,
                Health::Unready(problem) | Health::Silent(problem) => Some(problem.clone()),
            },
            heard: running.heard,
        }
    }

    pub fn status(&self) -> ProgramStatus {
        let since_1970 = self.changed_at.duration_since(SystemTime::UNIX_EPOCH);
        let version = self
            .running
            .as_ref()
            .and_then(|running| running.version.clone());
        ProgramStatus {
            name: self.program.to_string(),
            version: version.filter(|version| !version.is_empty()),
            running: self.running.is_some(),
            ready: self.is_ready(),
            problem: match self.process() {
                Process::Running { problem, .. } => problem,
                Process::Stopped { exit, .. } => exit.map(|exit| exit.reason),
                Process::Stopping => None,
            },
            failures: self.failures,
            changed_at: WallTime(since_1970.unwrap_or_default().as_secs()),
        }
    }

    pub fn start(
        &mut self,
        launch: Launch,
        binary: &Binary,
        recipe: &Recipe,
        situation: &Arc<Situation>,
        now: Moment,
    ) -> Result<(), StartError> {
        // An earlier recipe may have left a key there.
        self.folder.remove()?;
        self.folder.fill(launch.part.recipe, recipe, situation)?;
        let mut flags = situation.local_flags(self.program);
        if self.program == Program::ApiServer {
            let path = self.prepare_audit_log()?;
            flags.insert("audit-log-path".to_owned(), vec![path]);
        }
        flags.extend(recipe.flags.clone());

        let log = self.log.open()?;
        let record = Record {
            boot: boot_id(),
            launch,
            log_offset: self.log.size(),
        };
        let stat = File::create(self.stat_path()).at("create", &self.stat_path())?;
        let json = serde_json::to_vec(&record).map_err(io::Error::from);
        let json = json.at("write", &self.record_path)?;
        disk::replace(&self.record_path, &json, 0o600, Owner::default())?;

        let mut command = binary.command(self.folder.user).at("run", &binary.path)?;
        let stdout = log.try_clone().at("open", &self.log.0)?;
        command.args(arguments(&flags)).envs(&recipe.env);
        command
            .current_dir(&self.folder.path)
            .stdout(stdout)
            .stderr(log);
        detach(&mut command, stat);
        let mut child = command.spawn().at("run", &binary.path)?;
        let pidfd = watch_or_kill(&mut child).at("watch", &binary.path)?;

        // Short of memory, the kernel has to take this program before etcd. Outside the agent's
        // unit there is nothing to undo, and this may fail.
        fs::write(format!("/proc/{}/oom_score_adj", child.id()), "0").ok();
        tracing::info!(program = %self.program, pid = child.id(), "started");
        self.watch(record, pidfd, Some(child), now);
        Ok(())
    }

    fn prepare_audit_log(&self) -> Result<String, DiskError> {
        let folder = self.audit_log.with_file_name("");
        disk::make_passing_dir(&folder, 0o700)?;
        if let Some(user) = self.folder.user {
            disk::give_tree(&folder, user)?;
        }
        Ok(self.audit_log.display().to_string())
    }

    /// Counts a failed run, and puts off the next start.
    pub fn fail(&mut self, exit: Exit, now: Moment) {
        tracing::warn!(program = %self.program, reason = exit.reason, "it stopped");
        if now.since(exit.started) >= LONG_RUN {
            self.backoff.reset();
        }
        self.retry_at = now + self.backoff.next_pause();
        self.failures += 1;
        self.changed_at = SystemTime::now();
        self.exit = Some(exit);
    }

    pub fn ask_to_stop(&mut self, now: Moment) {
        if let Some(running) = &mut self.running {
            tracing::info!(program = %self.program, "stopping");
            running.pidfd.signal(Signal::TERM);
            running.kill_at = Some(now + GRACE);
        }
    }

    /// For the agent's own end.
    pub async fn stop(&mut self, now: Moment) {
        self.ask_to_stop(now);
        if let Some(running) = &self.running
            && timeout(GRACE, running.pidfd.ended()).await.is_err()
        {
            running.pidfd.signal(Signal::KILL);
            running.pidfd.ended().await;
        }
        self.reap(None, now);
    }

    /// Returns when the process has ended, and never while none runs.
    pub async fn ended(&self) {
        match &self.running {
            Some(running) => running.pidfd.ended().await,
            None => std::future::pending().await,
        }
    }

    /// Notices that the process has ended. `recipe` is the one that it runs on.
    pub fn reap(&mut self, recipe: Option<&Recipe>, now: Moment) {
        let Some(ended) = self.running.take_if(|running| running.pidfd.has_ended()) else {
            if let Some(running) = &self.running
                && running.kill_at.is_some_and(|at| at <= now)
            {
                running.pidfd.signal(Signal::KILL);
            }
            return;
        };
        let status = ended.child.and_then(|mut child| child.wait().ok());
        if ended.kill_at.is_some() {
            self.changed_at = SystemTime::now();
            self.backoff.reset();
            return;
        }

        // What a killed program happened to write last is no reason.
        let was_killed = status.is_some_and(|status| status.code().is_none());
        let log = self.log.after(ended.record.log_offset).unwrap_or_default();
        let words = if was_killed {
            None
        } else {
            last_words(&log, recipe)
        };
        let reason = words.or(status.map(|status| status.to_string()));
        let exit = Exit {
            part: ended.record.launch.part,
            started: ended.since,
            reason: reason.unwrap_or_else(|| "it gave no reason".to_owned()),
        };
        self.fail(exit, now);
    }

    /// Asks whether the program is ready, and keeps its log short.
    pub async fn probe(&mut self, now: Moment) {
        let (Some(running), Some(client)) = (&mut self.running, self.folder.client()) else {
            return;
        };
        if running.kill_at.is_some() {
            return;
        }
        if self.log.rotate() {
            running.record.log_offset = 0;
        }
        let health = client.health(self.program).await;
        if !matches!(health, Health::Silent(_)) {
            running.heard = now;
        }
        if (health == Health::Ready) != (running.health == Health::Ready) {
            tracing::info!(program = %self.program, is_ready = health == Health::Ready, "changed");
            self.changed_at = SystemTime::now();
        }
        running.health = health;
    }

    pub fn needs_version(&self) -> bool {
        let is_unasked = |running: &Running| running.version.is_none();
        self.is_ready() && self.running.as_ref().is_some_and(is_unasked)
    }

    /// A binary that gives no version is not asked again.
    pub async fn learn_version(&mut self, binary: Option<&Binary>) {
        let mut version = String::new();
        if let Some(binary) = binary
            && let Ok(output) = binary.ask_version(self.folder.user, &[]).await
            && let Some(text) = String::from_utf8_lossy(&output.stdout)
                .trim()
                .strip_prefix("Kubernetes v")
        {
            version = shortened(text, 64);
        }
        if let Some(running) = &mut self.running {
            running.version = Some(version);
        }
    }
}

pub fn arguments(flags: &ExtraArgs) -> Vec<String> {
    let mut arguments = Vec::new();
    for (flag, values) in flags {
        arguments.extend(values.iter().map(|value| format!("--{flag}={value}")));
    }
    arguments
}
