//! The metrics that are read off the status at each scrape.

use std::{sync::atomic::AtomicU64, time::SystemTime};

use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::Sources;
use crate::{config::Config, counters::Labels, model::Phase, pki::Credentials, status::Status};

pub(super) fn render(sources: &Sources) -> String {
    let status = sources.liveness.as_of_now(&sources.status.borrow());
    let config = sources.config.borrow().clone();
    let credentials = sources.credentials.borrow().clone();

    let mut registry = Registry::with_prefix("quorumd");
    add_node(&mut registry, &status);
    add_cluster(&mut registry, &status);
    add_storage(&mut registry, &status);
    add_certificates(&mut registry, credentials.as_deref(), config.as_deref());
    add_snapshots(&mut registry, &status, config.as_deref());
    add_kubernetes(&mut registry, &status);
    sources.counters.register(&mut registry);

    let mut page = String::new();
    // Writing to a string cannot fail.
    encode(&mut page, &registry).ok();
    page
}

/// One metric, with a value for each value of its one label.
struct Gauges {
    label: &'static str,
    family: Family<Labels, Gauge<f64, AtomicU64>>,
}

impl Gauges {
    fn register(registry: &mut Registry, name: &str, label: &'static str, help: &str) -> Gauges {
        let family = Family::default();
        registry.register(name, help, family.clone());
        Gauges { label, family }
    }

    fn set(&self, label_value: impl ToString, value: f64) {
        let labels = vec![(self.label, label_value.to_string())];
        self.family.get_or_create(&labels).set(value);
    }
}

fn add_node(registry: &mut Registry, status: &Status) {
    let build = Gauges::register(registry, "build_info", "version", "The agent's version");
    build.set(&status.version, 1.0);

    let phases = Gauges::register(registry, "phase", "phase", "1 for the node's phase");
    for phase in Phase::ALL {
        phases.set(phase, f64::from(phase == status.phase));
    }

    let help = "What the node waits for; absent on a healthy voter";
    let blockers = Gauges::register(registry, "blocker", "code", help);
    if let Some(blocker) = &status.blocker {
        blockers.set(blocker.code, 1.0);
    }
}

fn add_cluster(registry: &mut Registry, status: &Status) {
    let help = "What the cluster as a whole waits for";
    let blockers = Gauges::register(registry, "cluster_blocker", "code", help);
    if let Some(blocker) = &status.cluster_blocker {
        blockers.set(blocker.code, 1.0);
    }

    let help = "1 while etcd has raised the alarm";
    let alarms = Gauges::register(registry, "etcd_alarm", "alarm", help);
    for name in [Status::NO_SPACE, Status::CORRUPT] {
        let is_raised = status.alarms.iter().any(|alarm| alarm == name);
        alarms.set(name, f64::from(is_raised));
    }

    let counts = Gauges::register(
        registry,
        "voters",
        "state",
        "The voters, as this node sees them",
    );
    let voters = status.members.iter().filter(|row| !row.member.learner);
    let (serving, silent): (Vec<_>, Vec<_>) = voters.partition(|voter| voter.healthy);
    counts.set("serving", serving.len() as f64);
    counts.set("silent", silent.len() as f64);
}

fn add_storage(registry: &mut Registry, status: &Status) {
    let storage = status.storage;
    for (name, help, bytes) in [
        ("disk_size_bytes", "The size of etcd's disk", storage.disk),
        ("disk_free_bytes", "The room on etcd's disk", storage.free),
        (
            "database_size_bytes",
            "The size of this member's database; 0 while etcd does not answer",
            storage.database,
        ),
        (
            "database_quota_bytes",
            "The size at which etcd stops writes",
            storage.quota,
        ),
    ] {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(bytes as f64);
        registry.register(name, help, gauge);
    }
}

fn add_certificates(
    registry: &mut Registry,
    credentials: Option<&Credentials>,
    config: Option<&Config>,
) {
    let name = "certificate_expiry_timestamp_seconds";
    let ends = Gauges::register(registry, name, "certificate", "When each certificate ends");
    if let Some(credentials) = credentials {
        for leaf in ["server", "peer", "client", "api"] {
            ends.set(leaf, unix_seconds(credentials.expires));
        }
    }
    if let Some(config) = config {
        for (name, ca) in config.authorities() {
            ends.set(format!("{name}-ca"), unix_seconds(ca.not_after));
        }
    }
}

fn add_snapshots(registry: &mut Registry, status: &Status, config: Option<&Config>) {
    let help = "The age of the last verified snapshot; infinite if there is none";
    let ages = Gauges::register(registry, "snapshot_age_seconds", "store", help);
    let help = "How often a snapshot is due";
    let intervals = Gauges::register(registry, "snapshot_interval_seconds", "store", help);

    let Some(every) = config.and_then(|config| config.quorum.snapshots.every) else {
        return;
    };
    if status.phase != Phase::Voter {
        return;
    }
    let now = unix_seconds(SystemTime::now());
    for (store, snapshots) in &status.snapshots {
        let age = match snapshots.taken_at {
            Some(taken) => (now - taken as f64).max(0.0),
            None => f64::INFINITY,
        };
        ages.set(store, age);
        intervals.set(store, every.as_secs_f64());
    }
}

fn add_kubernetes(registry: &mut Registry, status: &Status) {
    let help = "1 while a program of Kubernetes's is ready";
    let ready = Gauges::register(registry, "kubernetes_ready", "program", help);
    let help = "What Kubernetes waits for on this node; absent while all is well";
    let blockers = Gauges::register(registry, "kubernetes_blocker", "code", help);
    let failures = Family::<Labels, Counter>::default();
    let help = "How often a program of Kubernetes's has ended unasked";
    registry.register("kubernetes_failures", help, failures.clone());

    let Some(kubernetes) = &status.kubernetes else {
        return;
    };
    for program in &kubernetes.programs {
        ready.set(&program.name, f64::from(program.ready));
        let labels = vec![("program", program.name.clone())];
        failures.get_or_create(&labels).inc_by(program.failures);
    }
    if let Some(blocker) = &kubernetes.blocker {
        blockers.set(blocker.code, 1.0);
    }
}

fn unix_seconds(time: SystemTime) -> f64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default().as_secs() as f64
}
