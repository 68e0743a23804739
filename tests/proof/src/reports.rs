//! The fuzzer's entry for peers' reports. Whatever can be read as a report goes on to the planner,
//! since that is where its numbers are added up and its lists are searched.

use crate::{
    model::{NodeId, Operation, Recovery, Report},
    scene::{FOLLOWER, LEADER, Scene},
    world::{Host, World},
};

fn scenes() -> [Scene; 4] {
    let mut survivor = Scene::voter();
    survivor.world.hosts[LEADER].lose_power();
    survivor.world.hosts[FOLLOWER].lose_power();
    survivor.ask(Operation::Recover(Recovery::default()));

    let hosts = (1..=3).map(|number| Host::new(number, NodeId(number.into())));
    let mut founder = Scene::new(World::new(hosts.collect()), 1);
    founder.given(|seen| (seen.policy.size, seen.policy.auto_bootstrap) = (Some(3), true));
    [Scene::voter(), Scene::joiner(), survivor, founder]
}

/// Panics if the planner does, with this as the report of one other node or of both.
pub fn plan_with(input: &[u8]) {
    let Ok(report) = serde_json::from_slice::<Report>(input) else {
        return;
    };
    let json = serde_json::to_vec(&report).unwrap();
    assert_eq!(serde_json::from_slice::<Report>(&json).unwrap(), report);

    for mut scene in scenes() {
        for host in [LEADER, FOLLOWER] {
            scene.reports[host] = Some(report.clone());
            for _ in 0..3 {
                scene.follow_own_state();
            }
            scene.warnings();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_kept_case_passes_and_the_seeds_are_reports() {
        let cases = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/cases")).unwrap();
        let cases = Vec::from_iter(cases.map(|case| fs::read(case.unwrap().path()).unwrap()));
        cases.iter().for_each(|case| plan_with(case));

        let is_report = |case: &&Vec<u8>| serde_json::from_slice::<Report>(case).is_ok();
        assert!(cases.iter().filter(is_report).count() >= 3);
    }
}
