//! The agent's history, as Talos's services and events.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use prost::Message;

use crate::{
    agent::{Event, EventKind, Handle},
    api::Messages,
    model::{Blocker, Phase},
    rpc::proto::machine::{
        self as pb, EventsRequest, Health, MachineStatusEvent, ServiceStateEvent, Services,
        TaskEvent, Time,
        machine_status_event::{Condition, Stage, Status as Readiness},
        service_state_event::Action,
        services::{Entry, History, Service},
    },
    text::printable,
};

const HISTORY: usize = 32;

fn time(at: SystemTime) -> Option<Time> {
    let since = at.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    Some(Time {
        seconds: since.as_secs() as i64,
        nanos: since.subsec_nanos() as i32,
    })
}

/// talosctl prints this as it is.
fn describe(phase: Phase, blocker: Option<&Blocker>) -> String {
    printable(&blocker.map_or_else(
        || "a healthy voter".to_owned(),
        |it| format!("{phase}, {}: {}. {}", it.code, it.message, it.hint),
    ))
}

pub fn services(handle: &Handle) -> Services {
    let state = |etcd_runs: bool| if etcd_runs { "Running" } else { "Waiting" }.to_owned();
    let entry = |(_, event): (u64, Event)| match event.kind {
        EventKind::State {
            phase,
            blocker,
            etcd_runs,
        } => Some(Entry {
            message: describe(phase, blocker.as_ref()),
            state: state(etcd_runs),
            at: time(event.at),
        }),
        EventKind::Stopping { .. } => None,
    };
    let (mut events, status): (Vec<Entry>, _) = (
        handle
            .events
            .items()
            .into_iter()
            .filter_map(entry)
            .collect(),
        handle.status.borrow(),
    );
    events.drain(..events.len().saturating_sub(HISTORY));
    let (last_message, last_change) = (
        describe(status.phase, status.blocker.as_ref()),
        events.last().and_then(|it| it.at),
    );
    let service = |id: &str, state, events, health| Service {
        id: id.to_owned(),
        state,
        events: Some(History { events }),
        health: Some(health),
    };

    let started = Entry {
        message: format!("quorumd {}", status.version),
        state: state(true),
        at: time(handle.started),
    };
    let agent_health = Health {
        healthy: true,
        last_message: String::new(),
        last_change: started.at,
    };
    let etcd_health = Health {
        healthy: status.blocker.is_none(),
        last_message,
        last_change,
    };
    Services {
        services: vec![
            service("etcd", state(status.etcd_running), events, etcd_health),
            service("quorumd", state(true), vec![started], agent_health),
        ],
    }
}

pub fn follow(handle: &Handle, request: EventsRequest) -> Messages {
    let (past, boot) = (
        handle.events.items(),
        handle
            .started
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs(),
    );
    let id = move |number: u64| format!("{boot:x}-{number:06}");
    let is_recent = |event: &Event| {
        event
            .at
            .elapsed()
            .is_ok_and(|age| age <= Duration::from_secs(request.tail_seconds.max(0) as u64))
    };
    let wanted = match usize::try_from(request.tail_events) {
        _ if !request.tail_id.is_empty() => past
            .iter()
            .filter(|(number, _)| id(*number) > request.tail_id)
            .count(),
        _ if request.tail_seconds > 0 => past.iter().filter(|(_, event)| is_recent(event)).count(),
        count => count.unwrap_or(usize::MAX).min(past.len()),
    };
    let events = handle
        .events
        .after(past.last().map_or(0, |(last, _)| last - wanted as u64));
    let events =
        events.flat_map(move |(number, event)| stream::iter(translate(event.kind, id(number))));
    let events = events.filter(move |it| {
        std::future::ready(request.with_actor_id.is_empty() || it.actor_id == request.with_actor_id)
    });
    // talosctl takes the first message as the sign that it is subscribed.
    stream::iter([pb::Event::default()])
        .chain(events)
        .map(|event| Ok(event.encode_to_vec().into()))
        .boxed()
}

fn translate(kind: EventKind, id: String) -> Vec<pb::Event> {
    let event = |name: &str, value: Vec<u8>, actor_id: &str| pb::Event {
        data: Some(pb::event::Payload {
            type_url: format!("talos/runtime/machine.{name}"),
            value,
        }),
        id: id.clone(),
        actor_id: actor_id.to_owned(),
    };
    match kind {
        // The name of the last task that Talos reports before it goes down, which talosctl waits for.
        EventKind::Stopping { actor } => {
            vec![event(
                "TaskEvent",
                TaskEvent {
                    task: "stopAllServices".to_owned(),
                }
                .encode_to_vec(),
                &actor,
            )]
        }
        EventKind::State {
            phase,
            blocker,
            etcd_runs,
        } => {
            let (message, action) = (
                describe(phase, blocker.as_ref()),
                if etcd_runs {
                    Action::Running
                } else {
                    Action::Waiting
                },
            );
            let health = Some(Health {
                healthy: blocker.is_none(),
                ..Health::default()
            });
            let service = ServiceStateEvent {
                service: "etcd".to_owned(),
                action: action.into(),
                message: message.clone(),
                health,
            };

            let ready = blocker.is_none() || matches!(phase, Phase::Standby | Phase::Retired);
            let unmet_conditions = Vec::from_iter((!ready).then(|| Condition {
                name: "etcd".to_owned(),
                reason: message,
            }));
            let stage = if phase == Phase::Maintenance {
                Stage::Maintenance
            } else {
                Stage::Running
            };
            let machine = MachineStatusEvent {
                stage: stage.into(),
                status: Some(Readiness {
                    ready,
                    unmet_conditions,
                }),
            };
            vec![
                event("ServiceStateEvent", service.encode_to_vec(), ""),
                event("MachineStatusEvent", machine.encode_to_vec(), ""),
            ]
        }
    }
}
