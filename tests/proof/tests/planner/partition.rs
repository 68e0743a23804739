//! Nothing but a request from an empty node, or a kernel argument, destroys a state partition.

use proof::{
    model::{Ballot, NodeId, Role},
    plan::partition::{Action, Content, action, may_ask},
    scene::Scene,
};

#[test]
fn only_a_node_that_holds_nothing_and_has_promised_nothing_asks_for_encryption() {
    let fresh = |promised| Role::Fresh {
        promised,
        attempt: None,
    };
    assert!(may_ask(&fresh(Ballot::default()), false));
    assert!(!may_ask(&fresh(Ballot::default()), true));

    let promise = Ballot {
        round: 1,
        proposer: NodeId(7),
    };
    let member = Scene::voter().host().stored.role.clone();
    let cluster = member.cluster();
    for role in [
        fresh(promise),
        member,
        Role::Outsider { cluster },
        Role::Retired { cluster },
    ] {
        assert!(!may_ask(&role, false), "{role:?}");
    }
}

#[test]
fn a_partition_is_given_up_only_if_it_is_unfinished_or_is_named_to_be_erased() {
    let contents = [Content::Plain, Content::Encrypted, Content::Unfinished];
    assert_eq!(
        contents.map(|content| action(content, false, false)),
        [Action::UseAsItIs, Action::Unlock, Action::StartOver]
    );
    assert_eq!(
        contents.map(|content| action(content, false, true)),
        [Action::UseAsItIs, Action::StartOver, Action::StartOver]
    );
}
