//! Which etcd may follow which. These releases cannot all be installed, so their rules are tested
//! only here.

use proof::{
    model::*,
    plan::{Call, Step},
    setups,
};

use proof::scene::{FOLLOWER, LEADER, LONG, Scene, assert_says};

fn etcd(version: &str) -> Setup {
    Setup {
        version: Version::parse(version),
        ..setups::first()
    }
}

fn set_cluster_release(scene: &mut Scene, minor: u32) {
    scene.given_views(move |view| view.cluster_release = Some(Release::v3(minor)));
}

/// A voter of a cluster that runs one version is given another.
fn change(from: &str, to: &str) -> Scene {
    let mut scene = Scene::running(etcd(from));
    set_cluster_release(&mut scene, etcd(from).version.unwrap().release.minor);
    scene.host().wanted = etcd(to);
    scene
}

fn join(cluster_minor: u32, version: &str) -> Scene {
    let mut scene = Scene::joiner();
    set_cluster_release(&mut scene, cluster_minor);
    scene.host().wanted = etcd(version);
    scene
}

fn has_asked_to_join(scene: &mut Scene) -> bool {
    scene.run(10);
    scene.has_taken(|step| {
        matches!(
            step,
            Step::Call {
                call: Call::AddLearner(_),
                ..
            }
        )
    })
}

#[test]
fn a_minor_version_is_neither_skipped_nor_gone_back_to() {
    change("3.5.30", "3.7.1").assert_held_back("would skip a minor version");
    change("3.6.14", "3.5.30").assert_held_back("would be a downgrade");
    change("3.5.30", "3.5.16").assert_rolls_out();
}

#[test]
fn the_step_to_3_6_needs_a_late_patch_of_3_5() {
    change("3.5.25", "3.6.14")
        .assert_held_back("Give every member etcd 3.5.26 or a later 3.5 first");
    change("3.5.26", "3.6.14").assert_rolls_out();
}

#[test]
fn the_step_to_3_6_waits_while_the_database_lists_a_voter_as_a_learner() {
    for learners in [vec![MemberId(3)], vec![MemberId(8), MemberId(9)]] {
        let mut scene = change("3.5.30", "3.6.14");
        scene.given(move |seen| seen.local.contents.learners.clone_from(&learners));
        scene.assert_held_back("lists voters as learners");
    }
    let mut scene = change("3.5.30", "3.6.14");
    scene.given(|seen| seen.local.contents.learners = vec![MemberId(9)]);
    scene.assert_rolls_out();
}

#[test]
fn a_member_on_3_6_takes_another_3_6_while_its_cluster_is_at_3_5() {
    let mut scene = change("3.6.5", "3.6.14");
    set_cluster_release(&mut scene, 5);
    scene.given(|seen| seen.local.contents.learners = vec![MemberId(3)]);
    scene.assert_rolls_out();
}

#[test]
fn a_member_that_reboots_into_3_6_too_early_runs_the_3_5_that_it_kept() {
    let mut scene = change("3.5.16", "3.6.14");
    scene.cut_power();
    scene.run(LONG);
    assert_eq!(scene.running_setup(), etcd("3.5.16"));
    assert_eq!(scene.starts_on(&etcd("3.6.14")), 0);
}

#[test]
fn an_empty_node_joins_3_5_with_3_6() {
    assert!(has_asked_to_join(&mut join(5, "3.6.14")));
}

#[test]
fn the_step_to_3_7_waits_until_no_request_from_3_5_is_replayed() {
    let mut scene = change("3.6.14", "3.7.1");
    scene.given(|seen| seen.local.contents.replays_v2_entries = true);
    scene.assert_held_back("snapshot-count: 1");

    scene.given(|seen| seen.local.contents.replays_v2_entries = false);
    scene.assert_rolls_out();
}

#[test]
fn a_joiner_with_3_7_waits_until_no_member_could_send_it_such_a_request() {
    let mut scene = join(6, "3.7.1");
    scene.report_of(LEADER).keeps_v2_entries = true;
    assert!(!has_asked_to_join(&mut scene));
    assert_says(&scene.blocker().hint, "Join with etcd 3.6");

    scene.report_of(LEADER).keeps_v2_entries = false;
    assert!(has_asked_to_join(&mut scene));
}

#[test]
fn a_downgrade_waits_for_the_storage_to_follow_the_cluster() {
    let mut scene = change("3.6.14", "3.5.30");
    set_cluster_release(&mut scene, 5);
    scene.given_views(|view| view.storage_release = Some(Release::v3(6)));
    scene.assert_held_back("would be a downgrade");

    scene.given_views(|view| view.storage_release = Some(Release::v3(5)));
    scene.assert_rolls_out();
}

/// The agent remembers 3.6, no quorum answers, and only the 3.5 binary is there.
fn reboot_into_3_5(data_minor: u32) -> Scene {
    let mut scene = Scene::running(etcd("3.6.14"));
    scene.host().stored.cluster_release = Some(Release::v3(6));
    scene.host().wanted = etcd("3.5.30");
    scene
        .world
        .hosts
        .iter_mut()
        .for_each(|host| host.lose_power());
    scene.given(move |seen| {
        seen.local.kept_problem = Some("it is gone".to_owned());
        seen.local.contents.release = Some(Release::v3(data_minor));
    });
    scene.run(5);
    scene
}

#[test]
fn the_version_of_the_data_outranks_the_remembered_one() {
    assert_eq!(reboot_into_3_5(5).running_setup(), etcd("3.5.30"));
    assert_eq!(reboot_into_3_5(6).blocker().code, Code::EtcdVersion);
}

#[test]
fn no_node_joins_while_a_downgrade_is_enabled() {
    let mut scene = join(5, "3.5.30");
    scene.given_views(|view| view.is_downgrading = true);
    assert!(!has_asked_to_join(&mut scene));
    assert_eq!(scene.blocker().code, Code::Downgrading);
}

#[test]
fn there_is_no_way_back_once_the_version_of_the_cluster_has_risen() {
    let mut scene = change("3.5.30", "3.6.14");
    scene.run_until_on_trial();
    set_cluster_release(&mut scene, 6);
    scene.run(2);
    assert_says(&scene.warnings(), "there is no way back");

    scene.host().exit();
    scene.run(2);
    assert_eq!(scene.running_setup(), etcd("3.6.14"));
    assert_eq!(scene.starts_on(&etcd("3.5.30")), 0);
}

#[test]
fn the_remembered_version_bars_the_way_back_after_a_power_cut() {
    let mut scene = change("3.5.30", "3.6.14");
    scene.forget_circumstances();
    scene.host().stored.cluster_release = Some(Release::v3(6));
    scene.given(|seen| seen.local.contents.release = Some(Release::v3(5)));
    scene.cut_power();
    scene.run(2);
    assert_eq!(scene.running_setup(), etcd("3.6.14"));
}

#[test]
fn a_recovered_cluster_starts_on_no_newer_etcd_than_the_installed_one() {
    let mut scene = change("3.6.14", "3.5.30");
    scene.switch_off(LEADER);
    scene.switch_off(FOLLOWER);
    let cluster = ClusterId(2);
    let member = MemberId(1);
    scene.given(move |seen| {
        seen.local.staging = Staging::Done {
            cluster,
            member,
            supersedes: vec![ClusterId(1)],
        }
    });
    scene.ask(Operation::Recover(Recovery {
        from_snapshot: true,
        is_dry_run: false,
        is_forced: false,
        replaces_running: false,
    }));
    scene.run_until(|scene| scene.host().stored.role.cluster() == Some(cluster));
    assert_eq!(scene.host().stored.rollout.kept, None);
}
