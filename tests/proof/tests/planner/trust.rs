//! Trust goes back only to a bundle that covers every voter's issuer and holds no dropped CA.

use proof::{model::*, setups};

use proof::scene::{FOLLOWER, Scene};

const OLD: Token = Token(0xa);
const NEW: Token = Token(0xb);

fn with_change(kept: &[Token], config: &[Token]) -> Scene {
    let mut scene = Scene::running(Setup {
        trust: kept.to_vec(),
        ..setups::first()
    });
    scene.host().wanted.trust = config.to_vec();
    scene
}

fn issue_from(scene: &mut Scene, host: usize, ca: Token) {
    scene.report_of(host).trust.as_mut().unwrap().etcd_issuer = Some(ca);
}

fn trust_after_power_cut(mut scene: Scene) -> Vec<Token> {
    scene.cut_power();
    scene.run(1);
    scene.running_setup().trust
}

#[test]
fn a_start_with_no_turn_has_the_kept_trust() {
    assert_eq!(
        trust_after_power_cut(with_change(&[OLD], &[OLD, NEW])),
        [OLD]
    );
}

#[test]
fn trust_does_not_go_back_to_a_ca_that_the_config_has_dropped() {
    assert_eq!(
        trust_after_power_cut(with_change(&[NEW, OLD], &[NEW])),
        [NEW]
    );
}

#[test]
fn trust_does_not_go_back_to_a_bundle_that_lacks_a_voters_issuer() {
    assert_eq!(
        trust_after_power_cut(with_change(&[OLD], &[NEW, OLD])),
        [NEW, OLD]
    );

    let mut scene = with_change(&[OLD], &[OLD, NEW]);
    issue_from(&mut scene, FOLLOWER, NEW);
    assert_eq!(trust_after_power_cut(scene), [OLD, NEW]);
}

#[test]
fn no_restart_drops_a_ca_that_signs_a_voters_certificates() {
    let mut scene = with_change(&[NEW, OLD], &[NEW]);
    issue_from(&mut scene, FOLLOWER, OLD);
    scene.assert_held_back("which signs a voter's certificates");

    issue_from(&mut scene, FOLLOWER, NEW);
    scene.assert_rolls_out();
}

#[test]
fn a_renewed_ca_covers_the_voters_that_still_have_the_old_certificate() {
    let mut scene = with_change(&[OLD], &[NEW]);
    scene.given(|seen| seen.local.cas.signers = Signers([(NEW, OLD)].into()));
    scene.run_until_on_trial();
    assert_eq!(scene.running_setup().trust, [NEW]);
}

#[test]
fn trust_does_not_go_back_to_before_a_renewal() {
    for config in [[OLD, NEW], [NEW, OLD]] {
        let mut scene = with_change(&[OLD], &config);
        scene.given(|seen| seen.local.cas.signers = Signers([(NEW, OLD)].into()));
        assert_eq!(trust_after_power_cut(scene), config);
    }
}
