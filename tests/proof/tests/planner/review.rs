//! Which configs a node takes. Each step of a CA's replacement is checked against what the voters
//! run.

use proof::{model::*, plan::Review, setups};

use proof::scene::{FOLLOWER, LEADER, Scene, assert_says};

const OLD: Token = Token(0xa);
const NEW: Token = Token(0xb);
const RESTARTS: Review = Review::Accepted {
    restarts_etcd: true,
};

fn trusting(cas: &[Token]) -> Scene {
    Scene::running(Setup {
        trust: cas.to_vec(),
        ..setups::first()
    })
}

fn etcd_cas(cas: &[Token]) -> Cas {
    Cas {
        etcd: cas.to_vec(),
        ..Cas::default()
    }
}

fn trust_of(scene: &mut Scene, host: usize) -> &mut Trust {
    scene.report_of(host).trust.as_mut().unwrap()
}

#[track_caller]
fn assert_refused(review: Review, words: &str) {
    let Review::Refused(why) = review else {
        panic!("{review:?}")
    };
    assert_says(&why, words);
}

#[test]
fn a_config_that_changes_nothing_for_etcd_needs_no_answers_and_no_restart() {
    assert_eq!(
        trusting(&[OLD]).review_at_once(etcd_cas(&[OLD])),
        Review::Accepted {
            restarts_etcd: false
        }
    );
}

#[test]
fn each_step_is_accepted_once_every_voter_runs_the_one_before() {
    let steps: [&[Token]; 4] = [&[OLD], &[OLD, NEW], &[NEW, OLD], &[NEW]];
    for pair in steps.windows(2) {
        assert_eq!(trusting(pair[0]).review(etcd_cas(pair[1])), RESTARTS);
    }
}

#[test]
fn a_step_cannot_be_skipped() {
    assert_refused(
        trusting(&[OLD]).review(etcd_cas(&[NEW])),
        "rotate the CA in steps",
    );
    assert_refused(
        trusting(&[OLD]).review(etcd_cas(&[NEW, OLD])),
        "rotate the CA in steps",
    );
    assert_refused(
        trusting(&[OLD, NEW]).review(etcd_cas(&[NEW])),
        "rotate the CA in steps",
    );
}

#[test]
fn a_renewal_needs_no_steps_unless_it_is_out_of_date() {
    let renewal = Cas {
        signers: Signers([(NEW, OLD)].into()),
        ..etcd_cas(&[NEW])
    };
    let mut scene = trusting(&[OLD]);
    assert_eq!(scene.review_at_once(renewal.clone()), RESTARTS);

    scene.offers_stale_ca = true;
    assert_refused(scene.review(renewal), "has expired or is not valid yet");
}

#[test]
fn a_step_waits_for_reports_from_after_the_config_came() {
    assert_eq!(
        trusting(&[OLD, NEW]).review_at_once(etcd_cas(&[NEW, OLD])),
        Review::Undecided
    );
}

#[test]
fn a_new_issuer_has_to_be_trusted_by_every_running_etcd() {
    let mut scene = trusting(&[OLD, NEW]);
    trust_of(&mut scene, FOLLOWER).running_etcd = vec![OLD];
    assert_refused(
        scene.review(etcd_cas(&[NEW, OLD])),
        "10.0.0.3) does not trust the new CA yet",
    );
}

#[test]
fn a_new_issuer_has_to_be_trusted_by_this_nodes_etcd_too_if_that_runs() {
    let mut scene = trusting(&[OLD, NEW]);
    scene.host().etcd.as_mut().unwrap().setup.trust = vec![OLD];
    assert_refused(
        scene.review(etcd_cas(&[NEW, OLD])),
        "10.0.0.2) does not trust the new CA yet",
    );

    scene.host().lose_power();
    assert_eq!(
        scene.review(etcd_cas(&[NEW, OLD])),
        Review::Accepted {
            restarts_etcd: false
        }
    );
}

#[test]
fn this_nodes_etcd_is_checked_before_its_cluster_has_been_read() {
    let mut scene = trusting(&[OLD, NEW]);
    scene.host().etcd.as_mut().unwrap().setup.trust = vec![OLD];
    // As just after a founding or a recovery.
    scene.host().stored.members.clear();
    scene.given(|seen| seen.peers.iter_mut().for_each(|peer| peer.etcd = None));
    assert_refused(
        scene.review(etcd_cas(&[NEW, OLD])),
        "this member does not trust the new CA yet",
    );
}

#[test]
fn a_ca_is_not_dropped_while_a_voter_issues_from_it() {
    let mut scene = trusting(&[NEW, OLD]);
    trust_of(&mut scene, FOLLOWER).etcd_issuer = Some(OLD);
    assert_refused(
        scene.review(etcd_cas(&[NEW])),
        "still issues from a CA that this config drops",
    );
}

#[test]
fn a_silent_voter_blocks_every_step_but_the_first() {
    let review = |current: &[Token], next: &[Token]| {
        let mut scene = trusting(current);
        scene.reports[FOLLOWER] = None;
        scene.review(etcd_cas(next))
    };
    assert_eq!(review(&[OLD], &[OLD, NEW]), RESTARTS);
    assert_refused(
        review(&[OLD, NEW], &[NEW, OLD]),
        "does not say which CAs it uses",
    );
    assert_refused(
        review(&[NEW, OLD], &[NEW]),
        "does not say which CAs it uses",
    );
}

#[test]
fn a_released_agent_has_to_serve_with_no_restart_pending() {
    let mut scene = trusting(&[OLD, NEW]);
    scene.report_of(FOLLOWER).trust = None;
    assert_eq!(scene.review(etcd_cas(&[NEW, OLD])), RESTARTS);

    scene.report_of(FOLLOWER).restart_pending = true;
    assert_refused(
        scene.review(etcd_cas(&[NEW, OLD])),
        "does not trust the new CA yet",
    );
}

#[test]
fn the_machine_ca_has_the_same_steps_and_restarts_nothing() {
    let mut scene = Scene::voter();
    scene.given(|seen| seen.local.cas.machine = vec![OLD, NEW]);
    trust_of(&mut scene, LEADER).machine = vec![OLD, NEW];
    trust_of(&mut scene, FOLLOWER).machine = vec![OLD];
    let next = Cas {
        machine: vec![NEW, OLD],
        ..Cas::default()
    };
    assert_refused(scene.review(next.clone()), "machine.ca");

    trust_of(&mut scene, FOLLOWER).machine = vec![OLD, NEW];
    assert_eq!(
        scene.review(next),
        Review::Accepted {
            restarts_etcd: false
        }
    );
}

#[test]
fn a_node_with_nothing_to_be_cut_off_from_takes_any_ca() {
    let mut expired = trusting(&[OLD]);
    expired.given(|seen| seen.local.has_ca_expired = true);
    assert_eq!(expired.review(etcd_cas(&[NEW])), RESTARTS);

    let mut cut_off = trusting(&[NEW]);
    cut_off.host().wanted.trust = vec![OLD];
    cut_off.host().etcd.as_mut().unwrap().setup.trust = vec![OLD];
    assert_eq!(cut_off.review(etcd_cas(&[NEW])), RESTARTS);

    let mut joiner = Scene::joiner();
    joiner.host().wanted.trust = vec![OLD];
    assert_eq!(
        joiner.review(etcd_cas(&[NEW])),
        Review::Accepted {
            restarts_etcd: false
        }
    );
}
