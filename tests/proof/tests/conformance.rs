//! The same membership script against the model of etcd and against real etcd.

use std::time::Duration;

use lab::{Bare, Checked, Gateway, Node, eventually, within};
use proof::{
    etcd::{Beliefs, Cluster},
    model::{Change, ClusterId, MemberId, Url},
    plan::CallError,
};
use serde_json::json;

/// Hosts are named by their index. Every call goes to host 0.
#[derive(Clone, Copy, Debug)]
enum Line {
    Add(usize),
    Start(usize),
    Kill(usize),
    Promote(usize),
    Remove(usize),
    MoveTo(usize, usize),
    /// Moves the first host's member to another spelling of the second host's URL.
    MoveToPlaceholder(usize, usize),
}
use Line::*;

const SCRIPT: [Line; 23] = [
    Add(1),
    Add(3),
    Add(4),
    Promote(3),
    Promote(1),
    Remove(3),
    Remove(3),
    Add(4),
    Start(4),
    Promote(4),
    Remove(4),
    Kill(2),
    MoveTo(2, 1),
    MoveToPlaceholder(2, 1),
    MoveTo(2, 3),
    Add(5),
    Remove(1),
    Remove(2),
    Promote(2),
    Remove(1),
    Remove(0),
    Add(5),
    Remove(5),
];

#[derive(Debug, PartialEq)]
enum Outcome {
    Done,
    Unhealthy,
    Refused,
}

/// Retries for as long as a refusal may only mean "not yet".
fn real(mut call: impl FnMut() -> Checked) -> Outcome {
    let is_final = |error: &String| {
        ["member not found", "already exist", "too many learner"]
            .iter()
            .any(|words| error.contains(words))
    };
    let result = within(Duration::from_secs(8), || match call() {
        Err(error) if !is_final(&error) => Err(error),
        result => Ok(result),
    });
    match result.flatten() {
        Ok(()) => Outcome::Done,
        Err(error)
            if error.contains("unhealthy cluster") || error.contains("not enough started") =>
        {
            Outcome::Unhealthy
        }
        Err(error) if is_final(&error) || error.contains("can only promote") => Outcome::Refused,
        Err(error) => panic!("{error}"),
    }
}

fn modelled(result: Result<(), CallError>) -> Outcome {
    match result {
        Ok(()) => Outcome::Done,
        Err(CallError::Unhealthy) => Outcome::Unhealthy,
        Err(_) => Outcome::Refused,
    }
}

/// A host's member ID on each side.
#[derive(Clone, Copy)]
struct Ids {
    real: u64,
    model: MemberId,
}

/// A member as a member list shows it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    url: String,
    is_learner: bool,
}

/// Makes a change in real etcd, to the member that has the ID `id` there.
fn real_change(etcd: &Gateway, id: u64, change: &Change) -> Outcome {
    let method = match change {
        Change::Promote { .. } => "promote",
        Change::Leave { .. } => "remove",
        Change::Move { .. } => "update",
        _ => unreachable!("the script never asks to {change}"),
    };
    let urls: Vec<String> = match change {
        Change::Move { urls, .. } => urls.iter().map(|url| url.0.clone()).collect(),
        _ => Vec::new(),
    };
    let path = format!("cluster/member/{method}");
    let request = json!({"ID": id.to_string(), "peerURLs": urls});
    real(|| etcd.call(&path, request.clone()).map(drop))
}

fn real_members(etcd: &Gateway) -> Vec<Entry> {
    let mut entries: Vec<Entry> = eventually("a list", || etcd.members())
        .into_iter()
        .map(|member| Entry {
            url: member.peer_urls[0].clone(),
            is_learner: member.is_learner,
        })
        .collect();
    entries.sort();
    entries
}

fn modelled_members(model: &Cluster) -> Vec<Entry> {
    let mut entries: Vec<Entry> = model
        .roster
        .members
        .iter()
        .map(|member| Entry {
            url: member.peer_urls[0].0.clone(),
            is_learner: member.learner,
        })
        .collect();
    entries.sort();
    entries
}

/// Starts etcd on a host that was added to the three founders, and waits until it answers.
fn start_joiner(nodes: &mut [Node], host: usize) {
    let bare = Bare {
        state: "existing",
        ..Bare::founding(nodes[..3].iter().chain([&nodes[host]]))
    };
    bare.start(&mut nodes[host]);
    nodes[host].member_id();
}

/// Also waits until etcd has noticed, since the model's beliefs are what etcd believes by then.
fn kill(nodes: &mut [Node], host: usize, etcd: &Gateway) {
    nodes[host].power_cut();
    eventually("etcd notices", || {
        let has_noticed = nodes[0].log().contains("became inactive");
        lab::ensure(has_noticed && etcd.put("probe", "").is_ok(), ())
    });
}

#[test]
fn the_model_of_etcd_answers_as_etcd_does() {
    lab::test("", |lab| {
        let mut nodes = lab.nodes([1, 2, 3, 4, 5, 6]);
        Bare::cluster(&mut nodes[..3]);
        let etcd = nodes[0].etcd.clone();
        let urls = nodes.each_ref().map(|node| Url(node.url(2380)));
        let mut model = Cluster::new(ClusterId(1), urls[..3].iter().map(|url| vec![url.clone()]));
        // Until a host is added, it has IDs that no member has.
        let mut ids = [Ids {
            real: 1,
            model: MemberId(0),
        }; 6];
        for (host, node) in nodes[..3].iter().enumerate() {
            ids[host] = Ids {
                real: node.member_id(),
                model: MemberId(host as u64 + 1),
            };
            model.publish(ids[host].model);
        }

        for line in SCRIPT {
            let running: Vec<MemberId> = (0..6_usize)
                .filter(|host| nodes[*host].etcd_pid().is_some())
                .map(|host| ids[host].model)
                .collect();
            let runs = |member: MemberId| running.contains(&member);
            let beliefs = Beliefs {
                is_connected: &runs,
                is_caught_up: &runs,
            };
            let mut compare = |id: u64, change: Change| {
                let in_etcd = real_change(&etcd, id, &change);
                let in_model = modelled(model.change(&change, &beliefs));
                assert_eq!(in_etcd, in_model, "{line:?}");
            };
            match line {
                Promote(host) => {
                    let member = ids[host].model;
                    compare(ids[host].real, Change::Promote { member });
                }
                Remove(host) => {
                    let member = ids[host].model;
                    compare(ids[host].real, Change::Leave { member });
                }
                MoveTo(host, to) => {
                    let member = ids[host].model;
                    let urls = vec![urls[to].clone()];
                    compare(ids[host].real, Change::Move { member, urls });
                }
                MoveToPlaceholder(host, to) => {
                    let member = ids[host].model;
                    let urls = vec![urls[to].placeholder()];
                    compare(ids[host].real, Change::Move { member, urls });
                }
                Add(host) => {
                    let in_etcd = real(|| {
                        etcd.add_learner(&urls[host].0)
                            .map(|id| ids[host].real = id)
                    });
                    let added = model.add_learner(&urls[host..=host], &beliefs);
                    let in_model = modelled(added.map(|id| ids[host].model = id));
                    assert_eq!(in_etcd, in_model, "{line:?}");
                }
                Start(host) => {
                    start_joiner(&mut nodes, host);
                    model.publish(ids[host].model);
                    continue;
                }
                Kill(host) => {
                    kill(&mut nodes, host, &etcd);
                    continue;
                }
            }
            assert_eq!(real_members(&etcd), modelled_members(&model), "{line:?}");
        }
    });
}
