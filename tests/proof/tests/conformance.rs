//! The same membership script against the model of etcd and against real etcd.

use std::time::Duration;

use lab::{Bare, Checked, Node, eventually, within};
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
    /// Moves it to another spelling of that host's URL.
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
            .any(|it| error.contains(it))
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
    result.map_or_else(
        |error| {
            if error == CallError::Unhealthy {
                Outcome::Unhealthy
            } else {
                Outcome::Refused
            }
        },
        |()| Outcome::Done,
    )
}

#[test]
fn the_model_of_etcd_answers_as_etcd_does() {
    lab::test("", |lab| {
        let mut nodes = lab.nodes([1, 2, 3, 4, 5, 6]);
        Bare::cluster(&mut nodes[..3]);
        let (etcd, urls) = (
            nodes[0].etcd.clone(),
            nodes.each_ref().map(|node| Url(node.url(2380))),
        );
        let mut model = Cluster::new(ClusterId(1), urls[..3].iter().map(|url| vec![url.clone()]));
        // Each host's member ID, in etcd and in the model.
        let mut ids: Vec<(u64, MemberId)> = nodes[..3]
            .iter()
            .map(Node::member_id)
            .zip((1..).map(MemberId))
            .collect();
        ids.iter().for_each(|(_, member)| model.publish(*member));
        ids.resize(6, (1, MemberId(0)));

        for line in SCRIPT {
            let running: Vec<MemberId> = (0..6)
                .filter(|it| nodes[*it].etcd_pid().is_some())
                .map(|it| ids[it].1)
                .collect();
            let runs = |member| running.contains(&member);
            let beliefs = Beliefs {
                is_connected: &runs,
                is_caught_up: &runs,
            };
            let mut change =
                |method: &str, (id, _): (u64, MemberId), urls: Vec<String>, change: Change| {
                    let request = json!({"ID": id.to_string(), "peerURLs": urls});
                    (
                        real(|| {
                            etcd.call(&format!("cluster/member/{method}"), request.clone())
                                .map(drop)
                        }),
                        modelled(model.change(&change, &beliefs)),
                    )
                };
            let (in_etcd, in_model) = match line {
                Promote(host) => change(
                    "promote",
                    ids[host],
                    vec![],
                    Change::Promote {
                        member: ids[host].1,
                    },
                ),
                Remove(host) => change(
                    "remove",
                    ids[host],
                    vec![],
                    Change::Leave {
                        member: ids[host].1,
                    },
                ),
                MoveTo(host, to) | MoveToPlaceholder(host, to) => {
                    let url = if matches!(line, MoveTo(..)) {
                        urls[to].clone()
                    } else {
                        urls[to].placeholder()
                    };
                    change(
                        "update",
                        ids[host],
                        vec![url.0.clone()],
                        Change::Move {
                            member: ids[host].1,
                            urls: vec![url],
                        },
                    )
                }
                Add(host) => {
                    let in_etcd =
                        real(|| etcd.add_learner(&urls[host].0).map(|id| ids[host].0 = id));
                    (
                        in_etcd,
                        modelled(
                            model
                                .add_learner(&urls[host..=host], &beliefs)
                                .map(|id| ids[host].1 = id),
                        ),
                    )
                }
                Start(host) => {
                    Bare {
                        state: "existing",
                        ..Bare::founding(nodes[..3].iter().chain([&nodes[host]]))
                    }
                    .start(&mut nodes[host]);
                    nodes[host].member_id();
                    model.publish(ids[host].1);
                    continue;
                }
                Kill(host) => {
                    nodes[host].power_cut();
                    // The model's beliefs are what etcd believes once it has noticed.
                    eventually("etcd notices", || {
                        lab::ensure(
                            nodes[0].log().contains("became inactive")
                                && etcd.put("probe", "").is_ok(),
                            (),
                        )
                    });
                    continue;
                }
            };
            assert_eq!(in_etcd, in_model, "{line:?}");
            let mut listed: Vec<_> = eventually("a list", || etcd.members())
                .into_iter()
                .map(|it| (it.peer_urls[0].clone(), it.is_learner))
                .collect();
            let mut expected: Vec<_> = model
                .roster
                .members
                .iter()
                .map(|it| (it.peer_urls[0].0.clone(), it.learner))
                .collect();
            listed.sort();
            expected.sort();
            assert_eq!(listed, expected, "{line:?}");
        }
    });
}
