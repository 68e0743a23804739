//! A name with several addresses is one candidate, as far as it proves to be one node's.

use proof::{
    model::*,
    world::{Host, World, rebuff, refusal},
};

use proof::scene::{Scene, assert_says};

const SILENT: &str = "10.0.0.99";
const SILENT_IPV6: &str = "fd00::99";

/// Fresh nodes at 10.0.0.1 to 10.0.0.3, the first of which is under test, and one listing with an
/// address at which nothing listens.
fn beside(silent: &'static str, listings: &'static [&[&str]]) -> Scene {
    let new_host = |number: u8| Host::new(number, NodeId(number.into()));
    let mut scene = Scene::new(World::new((1..=3).map(new_host).collect()), 0);
    for report in scene.reports.iter_mut().flatten() {
        report.size = Some(3);
    }
    scene.given(move |seen| {
        seen.policy.size = Some(3);
        seen.policy.auto_bootstrap = true;
        seen.peers.push(Peer {
            agent: refusal(seen.now),
            etcd: refusal(seen.now),
            raft: refusal(seen.now),
            ..Peer::unasked(silent.parse().unwrap(), Origin::Listed)
        });
        for addresses in listings {
            seen.discovery.listings.push(Listing {
                addresses: addresses.iter().map(|text| text.parse().unwrap()).collect(),
                has_this_node: addresses.contains(&"10.0.0.1"),
            });
        }
    });
    scene
}

#[track_caller]
fn assert_proposes(mut scene: Scene) {
    scene.run_until(|scene| scene.host().stored.role.charter().is_some());
}

#[track_caller]
fn assert_waits_for(mut scene: Scene, silent: &str) {
    scene.run(10);
    assert!(scene.host().stored.role.charter().is_none());
    assert_says(&scene.blocker().message, silent);
}

/// The second node says that the silent address is its own.
fn claimed(mut scene: Scene) -> Scene {
    scene.report_of(1).listed_at = vec![SILENT.parse().unwrap()];
    scene
}

#[test]
fn a_node_speaks_for_its_address_in_the_other_family() {
    assert_proposes(beside(SILENT_IPV6, &[&["10.0.0.2", SILENT_IPV6]]));
    assert_proposes(beside(SILENT_IPV6, &[&["10.0.0.1", SILENT_IPV6]]));
}

#[test]
fn a_second_address_in_one_family_may_be_another_nodes_until_the_first_claims_it() {
    let name: &[&[&str]] = &[&["10.0.0.2", SILENT]];
    assert_waits_for(beside(SILENT, name), SILENT);
    assert_proposes(claimed(beside(SILENT, name)));
}

#[test]
fn a_shared_name_needs_a_node_for_each_address_of_one_family() {
    let pool: &[&[&str]] = &[&["10.0.0.1", "10.0.0.2", "10.0.0.3", SILENT]];
    assert_waits_for(beside(SILENT, pool), SILENT);

    let pool: &[&[&str]] = &[&["10.0.0.1", "10.0.0.2", "10.0.0.3", SILENT_IPV6]];
    assert_proposes(beside(SILENT_IPV6, pool));
}

#[test]
fn an_address_that_is_also_listed_by_itself_has_to_answer() {
    let scene = beside(SILENT, &[&["10.0.0.2", SILENT], &[SILENT]]);
    assert_waits_for(claimed(scene), SILENT);
}

#[test]
fn nobody_speaks_for_an_address_at_which_something_listens() {
    let mut scene = claimed(beside(SILENT, &[&["10.0.0.2", SILENT]]));
    scene.given(|seen| seen.peers[3].agent = rebuff(seen.now, Cause::UnknownCa));
    assert_waits_for(scene, SILENT);
}
