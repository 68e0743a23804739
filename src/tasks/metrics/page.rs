//! The metrics that are read off the status at each scrape.

use std::{sync::atomic::AtomicU64, time::SystemTime};

use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::counters::Labels;
use crate::{
    agent::Handle,
    model::{Blocker, Phase},
    status::Status,
};

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0.0, |since| since.as_secs() as f64)
}

pub(super) fn render(handle: &Handle) -> String {
    let (status, config, mut registry) = (
        handle.status.borrow().clone(),
        handle.config.borrow().clone(),
        Registry::with_prefix("quorumd"),
    );
    let mut gauges = |name: &str, help: &str, label: &'static str, values: Vec<(String, f64)>| {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        values
            .into_iter()
            .for_each(|(text, value)| _ = family.get_or_create(&vec![(label, text)]).set(value));
        registry.register(name, help, family);
    };
    let code = |blocker: &Option<Blocker>| {
        Vec::from_iter(blocker.as_ref().map(|it| (it.code.to_string(), 1.0)))
    };

    gauges(
        "build_info",
        "The agent's version",
        "version",
        vec![(status.version.clone(), 1.0)],
    );
    let phases = Phase::ALL.map(|phase| (phase.to_string(), f64::from(phase == status.phase)));
    gauges("phase", "1 for the node's phase", "phase", phases.into());
    gauges(
        "blocker",
        "What the node waits for; absent on a healthy voter",
        "code",
        code(&status.blocker),
    );
    gauges(
        "cluster_blocker",
        "What the cluster as a whole waits for",
        "code",
        code(&status.cluster_blocker),
    );
    let alarms = [Status::NO_SPACE, Status::CORRUPT].map(|name| {
        (
            name.to_owned(),
            f64::from(status.alarms.iter().any(|it| it == name)),
        )
    });
    gauges(
        "etcd_alarm",
        "1 while etcd has raised the alarm",
        "alarm",
        alarms.into(),
    );
    let voters = |healthy| {
        status
            .members
            .iter()
            .filter(|it| !it.member.learner && it.healthy == healthy)
            .count() as f64
    };
    let voters = vec![
        ("serving".to_owned(), voters(true)),
        ("silent".to_owned(), voters(false)),
    ];
    gauges(
        "voters",
        "The voters, as this node sees them",
        "state",
        voters,
    );

    let leaves = handle
        .credentials
        .borrow()
        .as_ref()
        .map(|it| ["server", "peer", "client", "api"].map(|name| (name, it.expires)));
    let cas = config.as_ref().map(|it| {
        [
            ("etcd-ca", it.etcd_ca.not_after),
            ("machine-ca", it.machine_ca.not_after),
        ]
    });
    let ends = leaves
        .into_iter()
        .flatten()
        .chain(cas.into_iter().flatten())
        .map(|(name, end)| (name.to_owned(), seconds(end)));
    gauges(
        "certificate_expiry_timestamp_seconds",
        "When each certificate ends",
        "certificate",
        ends.collect(),
    );

    let every = config
        .and_then(|config| config.quorum.snapshots.every)
        .filter(|_| status.phase == Phase::Voter);
    let stores = || {
        every.iter().flat_map(|every| {
            status
                .snapshots
                .iter()
                .map(move |(store, it)| (store.to_string(), it, every))
        })
    };
    let age = |taken: u64| (seconds(SystemTime::now()) - taken as f64).max(0.0);
    let ages = stores().map(|(store, it, _)| (store, it.taken_at.map_or(f64::INFINITY, age)));
    gauges(
        "snapshot_age_seconds",
        "The age of the last verified snapshot; infinite if there is none",
        "store",
        ages.collect(),
    );
    let intervals = stores().map(|(store, _, every)| (store, every.as_secs_f64()));
    gauges(
        "snapshot_interval_seconds",
        "How often a snapshot is due",
        "store",
        intervals.collect(),
    );

    handle.counters.register(&mut registry);
    let mut page = String::new();
    // Writing to a string cannot fail.
    encode(&mut page, &registry).ok();
    page
}
