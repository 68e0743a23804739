//! Kubernetes's settings in a generated config, and what is wrong with edits of one.

use std::time::SystemTime;

use crate::{
    config::{Blueprint, Config, Problem, generate},
    net::Host,
};

fn generated(peer: &str) -> String {
    let blueprint = Blueprint {
        name: "test",
        peers: &[Host::parse(peer).unwrap()],
        kubernetes: Some("https://api.example.org:6443".to_owned()),
        ..Default::default()
    };
    generate(&blueprint, SystemTime::now())
        .unwrap()
        .machine_config
}

/// A generated config with more lines under `cluster.apiServer`, or with less indentation under
/// `cluster`.
pub fn with(lines: &str) -> Result<Config, Problem> {
    let text = generated("10.0.1.11").replacen("---\n", &format!("{lines}\n---\n"), 1);
    Config::parse(text.as_bytes())
}

#[test]
fn a_generated_config_draws_no_warning_and_its_subnets_suit_the_nodes() {
    for (peer, services) in [
        ("10.0.1.11", "10.96.0.0/12"),
        ("10.100.0.1", "172.29.0.0/16"),
        ("fd77::1", "fd00:10:96::/112"),
    ] {
        let config = Config::parse(generated(peer).as_bytes()).unwrap();
        assert_eq!(config.warnings, []);
        let settings = config.kubernetes.unwrap();
        assert_eq!(settings.network.services, [services.parse().unwrap()]);
        assert!(settings.token.is_some() && settings.policies.encryption.is_some());
    }
}

#[test]
fn a_bad_setting_is_named_with_its_cause() {
    let manifest = |text: &str| format!("  inlineManifests: [{{contents: '{text}'}}]");
    for (lines, cause) in [
        ("    extraArgs: {etcd-servers: a}", "quorumd sets it"),
        ("    extraArgs: {--v: 2}", "without dashes"),
        (
            "  scheduler: {extraArgs: {secure-port: 0}}",
            "has to be a port",
        ),
        ("    env: {A=B: c}", "is not a variable"),
        ("    auditPolicy: [a]", "must be a mapping"),
        (
            "    extraArgs: {authorization-mode: Webhook}\n    authorizationConfig: [{name: a, type: RBAC}]",
            "together with the flag authorization-mode",
        ),
        ("  aescbcEncryptionSecret: c2hvcnQ=", "32 random bytes"),
        (&manifest("{kind: Namespace}"), "needs an apiVersion"),
        (
            "---\n{kind: KubeNetworkConfig, podSubnets: [10.244.0.0/25]}",
            "between a /8 and a /24",
        ),
        (
            "---\n{kind: KubeEtcdEncryptionConfig, config: {resources: [{providers: [{secretbox: {}, identity: {}}]}]}}",
            "must have one provider",
        ),
        (&manifest("a text"), "not a Kubernetes object"),
        (&manifest("{a: ["), "not valid YAML"),
    ] {
        let problem = with(lines).unwrap_err();
        assert!(
            problem.cause.contains(cause) && problem.line.is_some(),
            "{problem}"
        );
    }
}

#[test]
fn a_secret_that_is_missing_is_named_and_one_that_is_wrong_is_not_shown() {
    let text = generated("10.0.1.11");
    for key in ["aggregatorCA", "serviceAccount", "controlPlane"] {
        let without = text.replace(&format!("  {key}:"), "  other:");
        let problem = Config::parse(without.as_bytes()).unwrap_err();
        assert!(
            problem.key.contains(key) && problem.cause.contains("Kubernetes needs it"),
            "{problem}"
        );
    }

    let (_, rest) = text.split_once("token: ").unwrap();
    let secret = &rest[7..23];
    let problem = Config::parse(text.replace(secret, &secret[1..]).as_bytes()).unwrap_err();
    assert!(problem.key == "cluster.token" && !problem.cause.contains(&secret[1..]));
    assert!(
        !Config::parse(text.as_bytes())
            .unwrap()
            .redacted
            .contains(secret)
    );
}

#[test]
fn manifests_that_expand_past_the_limit_are_refused() {
    let levels = (1..5).map(|level| {
        format!(
            "k{level}: &k{level} [{}]",
            format!("*k{}, ", level - 1).repeat(12)
        )
    });
    let body = Vec::from_iter(levels).join(", ");
    let object = format!(
        "{{apiVersion: v1, kind: A, metadata: {{name: a}}, k0: &k0 {}, {body}}}",
        "x".repeat(100)
    );
    let items = format!("{{contents: '{object}'}}, ").repeat(1000);
    let problem = with(&format!("  inlineManifests: [{items}]")).unwrap_err();
    assert!(problem.cause.contains("at most 16 MiB"), "{problem}");
}
