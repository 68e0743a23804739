//! The agent's history, as Talos's services and events.

use std::{
    future::ready,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream};
use prost::Message;
use tonic::Status;

use crate::{
    agent::channels::{Event, EventKind},
    api::{messages::Messages, method::Call, node::Node},
    model::{Blocker, Phase},
    rpc::proto::machine::{
        self as pb, Empty, EventsRequest, MachineStatusEvent, SequenceEvent, ServiceEvent,
        ServiceEvents, ServiceHealth, ServiceInfo, ServiceList, ServiceListResponse,
        ServiceStateEvent, TaskEvent, Time,
        machine_status_event::{Condition, Stage, Status as Readiness},
        sequence_event,
        service_state_event::Action,
    },
    status::ProgramStatus,
    text::printable,
};

/// How many events a service shows.
const HISTORY: usize = 32;
/// The last task that Talos reports before it goes down. talosctl waits for it.
const LAST_TASK: &str = "stopAllServices";

pub async fn services(call: Call, _: Empty) -> Result<ServiceListResponse, Status> {
    let mut services = vec![etcd_service(&call.node)];
    if let Some(kubernetes) = &call.node.view.status().kubernetes {
        services.extend(kubernetes.programs.iter().map(kubernetes_service));
    }
    services.push(agent_service(&call.node));
    Ok(ServiceListResponse {
        messages: vec![ServiceList { services }],
    })
}

fn etcd_service(node: &Node) -> ServiceInfo {
    let mut events = Vec::new();
    for (_, event) in node.view.events.items() {
        if let EventKind::State {
            phase,
            blocker,
            etcd_runs,
            ..
        } = event.kind
        {
            events.push(ServiceEvent {
                message: describe(phase, blocker.as_ref()),
                state: service_state(etcd_runs),
                at: timestamp(event.at),
            });
        }
    }
    events.drain(..events.len().saturating_sub(HISTORY));

    let status = node.view.status();
    let health = ServiceHealth {
        healthy: status.blocker.is_none(),
        last_message: describe(status.phase, status.blocker.as_ref()),
        last_change: events.last().and_then(|event| event.at),
    };
    ServiceInfo {
        id: "etcd".to_owned(),
        state: service_state(status.etcd_running),
        events: Some(ServiceEvents { events }),
        health: Some(health),
    }
}

fn kubernetes_service(program: &ProgramStatus) -> ServiceInfo {
    let latest = ServiceEvent {
        message: printable(&program.account()),
        state: service_state(program.running),
        at: timestamp(SystemTime::UNIX_EPOCH + Duration::from_secs(program.changed_at.0)),
    };
    service_with(&program.name, program.ready, latest)
}

/// A service of which only the latest event is known.
fn service_with(id: &str, healthy: bool, latest: ServiceEvent) -> ServiceInfo {
    let health = ServiceHealth {
        healthy,
        last_message: if healthy {
            String::new()
        } else {
            latest.message.clone()
        },
        last_change: latest.at,
    };
    ServiceInfo {
        id: id.to_owned(),
        state: latest.state.clone(),
        events: Some(ServiceEvents {
            events: vec![latest],
        }),
        health: Some(health),
    }
}

fn agent_service(node: &Node) -> ServiceInfo {
    let start = ServiceEvent {
        message: format!("quorumd {}", node.view.status().version),
        state: service_state(true),
        at: timestamp(node.machine.started),
    };
    service_with("quorumd", true, start)
}

fn service_state(is_running: bool) -> String {
    if is_running { "Running" } else { "Waiting" }.to_owned()
}

fn timestamp(at: SystemTime) -> Option<Time> {
    let since = at.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    Some(Time {
        seconds: since.as_secs() as i64,
        nanos: since.subsec_nanos() as i32,
    })
}

/// talosctl prints this text as it is.
fn describe(phase: Phase, blocker: Option<&Blocker>) -> String {
    let Some(blocker) = blocker else {
        return "a healthy voter".to_owned();
    };
    printable(&format!(
        "{phase}, {}: {}. {}",
        blocker.code, blocker.message, blocker.hint
    ))
}

/// Gives events IDs that sort by time, across restarts of the agent too.
#[derive(Clone, Copy)]
struct EventIds {
    /// When the agent started, in seconds since 1970.
    started: u64,
}

impl EventIds {
    fn new(started: SystemTime) -> EventIds {
        let since = started.duration_since(SystemTime::UNIX_EPOCH);
        EventIds {
            started: since.unwrap_or_default().as_secs(),
        }
    }

    fn of(self, number: u64) -> String {
        format!("{:x}-{number:06}", self.started)
    }
}

pub async fn follow(call: Call, request: EventsRequest) -> Result<Messages<pb::Event>, Status> {
    let history = &call.node.view.events;
    let ids = EventIds::new(call.node.machine.started);
    let past = history.items();
    let newest = past.last().map_or(0, |(number, _)| *number);
    let last_skipped = newest - tail_length(&past, &request, ids) as u64;

    let actor = request.with_actor_id;
    let node = call.node.clone();
    let events = history
        .after(last_skipped)
        .flat_map(move |(number, event)| {
            let is_upgrading = node.talos_upgrade.try_lock().is_err();
            stream::iter(translate(event.kind, &ids.of(number), is_upgrading))
        })
        .filter(move |event| ready(actor.is_empty() || event.actor_id == actor));
    // talosctl takes the first message as the sign that it is subscribed.
    let greeting = stream::iter([pb::Event::default()]);
    Ok(greeting.chain(events).map(Ok).boxed())
}

/// How many of the past events the request asks for.
fn tail_length(past: &[(u64, Event)], request: &EventsRequest, ids: EventIds) -> usize {
    if !request.tail_id.is_empty() {
        let is_later = |number| ids.of(number) > request.tail_id;
        return past.iter().filter(|(number, _)| is_later(*number)).count();
    }
    if request.tail_seconds > 0 {
        let max_age = Duration::from_secs(request.tail_seconds.unsigned_abs().into());
        let is_recent = |event: &Event| event.at.elapsed().is_ok_and(|age| age <= max_age);
        return past.iter().filter(|(_, event)| is_recent(event)).count();
    }
    // A negative count asks for all.
    let count = usize::try_from(request.tail_events).unwrap_or(usize::MAX);
    count.min(past.len())
}

fn translate(kind: EventKind, id: &str, is_upgrading: bool) -> Vec<pb::Event> {
    match kind {
        EventKind::FellBack { account } => {
            let sequence = SequenceEvent {
                sequence: "upgrade".to_owned(),
                error: Some(sequence_event::Error {
                    message: printable(&account),
                }),
            };
            // Once it has lost its connection, talosctl heeds only events that name no actor.
            vec![wrap(id, "SequenceEvent", sequence)]
        }
        EventKind::Stopping { actor } => {
            let task = TaskEvent {
                task: LAST_TASK.to_owned(),
            };
            vec![pb::Event {
                actor_id: actor,
                ..wrap(id, "TaskEvent", task)
            }]
        }
        EventKind::State {
            phase,
            blocker,
            etcd_runs,
            is_image_on_trial,
        } => {
            let service = service_event(phase, blocker.as_ref(), etcd_runs);
            let machine = machine_event(phase, blocker.as_ref(), is_upgrading || is_image_on_trial);
            vec![
                wrap(id, "ServiceStateEvent", service),
                wrap(id, "MachineStatusEvent", machine),
            ]
        }
    }
}

fn wrap(id: &str, type_name: &str, message: impl Message) -> pb::Event {
    pb::Event {
        data: Some(pb::event::Payload {
            type_url: format!("talos/runtime/machine.{type_name}"),
            value: message.encode_to_vec(),
        }),
        id: id.to_owned(),
        actor_id: String::new(),
    }
}

fn service_event(phase: Phase, blocker: Option<&Blocker>, etcd_runs: bool) -> ServiceStateEvent {
    let action = if etcd_runs {
        Action::Running
    } else {
        Action::Waiting
    };
    ServiceStateEvent {
        service: "etcd".to_owned(),
        action: action.into(),
        message: describe(phase, blocker),
        health: Some(ServiceHealth {
            healthy: blocker.is_none(),
            ..Default::default()
        }),
    }
}

fn machine_event(
    phase: Phase,
    blocker: Option<&Blocker>,
    is_upgrading: bool,
) -> MachineStatusEvent {
    let is_at_rest = blocker.is_none() || matches!(phase, Phase::Standby | Phase::Retired);
    let mut unmet_conditions = Vec::new();
    if is_upgrading {
        unmet_conditions.push(Condition {
            name: "upgrade".to_owned(),
            reason: "the new image has yet to pass its trial".to_owned(),
        });
    }
    if !is_at_rest {
        unmet_conditions.push(Condition {
            name: "etcd".to_owned(),
            reason: describe(phase, blocker),
        });
    }
    let stage = match phase {
        Phase::Maintenance => Stage::Maintenance,
        _ => Stage::Running,
    };
    MachineStatusEvent {
        stage: stage.into(),
        status: Some(Readiness {
            ready: unmet_conditions.is_empty(),
            unmet_conditions,
        }),
    }
}
