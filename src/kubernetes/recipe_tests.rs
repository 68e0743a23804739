//! What becomes of a config's flags, and which files each program gets.

use super::{encryption::encryption_keys, recipe::Recipe};
use crate::{
    config::kubernetes::{is_managed, tests::with},
    model::{
        kubernetes::Program::{self, ApiServer, ControllerManager, Scheduler},
        listed,
    },
};

fn recipe(lines: &str, program: Program) -> Recipe {
    Recipe::new(&with(lines).unwrap().kubernetes.unwrap(), program).unwrap()
}

#[test]
fn a_flag_replaces_ours_unless_it_is_a_list_that_is_merged() {
    let lines = "    extraArgs: {profiling: true, enable-admission-plugins: AlwaysPullImages, \
                                 authorization-mode: 'RBAC,Webhook'}\n  \
                 controllerManager: {extraArgs: {controllers: '-tokencleaner,bootstrapsigner'}}";
    for (program, flag, value) in [
        (ApiServer, "profiling", "true"),
        (
            ApiServer,
            "enable-admission-plugins",
            "NodeRestriction,AlwaysPullImages",
        ),
        (ApiServer, "authorization-mode", "Node,RBAC,Webhook"),
        (
            ControllerManager,
            "controllers",
            "*,-tokencleaner,bootstrapsigner",
        ),
    ] {
        assert_eq!(recipe(lines, program).flags[flag], [value]);
    }
}

#[test]
fn the_other_programs_follow_the_api_server_to_its_address_and_port() {
    let lines = "    extraArgs: {bind-address: 'fd77::1', secure-port: 7443}";
    assert!(recipe(lines, Scheduler).files["kubeconfig"].contains("https://[fd77::1]:7443"));
}

#[test]
fn no_config_can_point_a_flag_away_from_a_key_or_a_certificate() {
    for program in Program::ALL {
        for (flag, values) in recipe("", program).flags {
            let is_credential = [".key", ".crt", ".pub", "kubeconfig"]
                .iter()
                .any(|end| values[0].ends_with(end));
            assert!(!is_credential || is_managed(&flag), "{flag}");
        }
    }
}

#[test]
fn only_the_controller_manager_gets_the_ca_key_as_a_file() {
    for program in Program::ALL {
        let recipe = recipe("", program);
        let has_it = recipe.files.values().any(|file| *file == recipe.ca.key);
        assert_eq!(has_it, program == ControllerManager);
    }
}

#[test]
fn an_api_server_reads_what_another_writes_only_with_that_key_or_with_identity() {
    let keys = |providers: &str| {
        let providers = providers
            .replace('A', "{secretbox: {keys: [{name: a, secret: one}]}}")
            .replace('B', "{secretbox: {keys: [{name: a, secret: two}]}}")
            .replace('I', "{identity: {}}");
        let resources = format!("[{{resources: [secrets], providers: [{providers}]}}]");
        let document =
            format!("---\n{{kind: KubeEtcdEncryptionConfig, config: {{resources: {resources}}}}}");
        encryption_keys(&with(&document).unwrap().kubernetes.unwrap())
    };
    for (reader, writer, can_read) in [
        ("A", "A, B", true),
        ("A", "B, A", false),
        ("I, B", "B", true),
        ("A", "I, A", false),
        ("A, I", "I, A", true),
    ] {
        assert_eq!(
            keys(reader).can_read(&keys(writer)),
            can_read,
            "{reader} and {writer}"
        );
    }
}

#[test]
fn a_recipe_knows_the_hosts_that_its_certificate_needs() {
    let lines = "    extraArgs: {service-cluster-ip-range: '10.7.0.0/24,fd07::/112'}";
    let hosts = recipe(lines, ApiServer).hosts();
    assert_eq!(listed(hosts), "10.7.0.1, fd07::1, api.example.org");
}
