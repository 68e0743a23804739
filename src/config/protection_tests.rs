//! The settings that protect data: recipients, the firewall and disk encryption.

use age::{pq, secrecy::ExposeSecret};

use super::tests::{EXAMPLE, edited, parse};

const CLASSIC: &str = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p";

fn error_of(text: &str) -> String {
    parse(text).unwrap_err().to_string()
}

#[test]
fn a_bad_recipient_is_refused_and_an_identity_is_not_quoted() {
    let with = |recipients: &str| {
        let settings = format!("kind: QuorumConfig\nsnapshots: {{recipients: [{recipients}]}}\n");
        edited("kind: QuorumConfig\n", &settings)
    };
    let identity = pq::Identity::generate();
    let (secret, strong) = (identity.to_string(), identity.to_public());
    for good in [CLASSIC, &strong.to_string()] {
        assert_eq!(
            parse(&with(good))
                .unwrap()
                .quorum
                .snapshots
                .recipients
                .len(),
            1
        );
    }
    for (bad, cause) in [
        (secret.expose_secret(), "must stay off the nodes"),
        (&CLASSIC.replace("ql3", "qq3"), "recipients[0]"),
        (&format!("{CLASSIC}, {strong}"), "does not mix"),
        (&[CLASSIC; 65].join(","), "at most 64"),
    ] {
        let message = error_of(&with(bad));
        assert!(
            message.contains(cause) && !message.contains(&bad[20..40]),
            "{message}"
        );
    }
}

#[test]
fn a_bad_firewall_rule_is_refused_and_a_node_that_has_one_gets_no_firewall() {
    let good = "{kind: NetworkRuleConfig, name: api, ingress: [{subnet: 10.0.1.0/24}], \
                portSelector: {protocol: tcp, ports: [2379-2380, 50000]}}";
    let with = |rules: &str| {
        format!("{EXAMPLE}---\n{{kind: NetworkDefaultActionConfig, ingress: block}}\n---\n{rules}")
    };
    assert_eq!(parse(&with(good)).unwrap().warnings, []);
    let narrow = parse(&with(&good.replace("2379-2380", "2379"))).unwrap();
    assert!(narrow.warnings[0].cause.contains("out of TCP 2380"));

    for (bad, cause) in [
        (good.replace("50000", "2380"), "has port 2380 twice"),
        (good.replace("2379-2380", "2380-2379"), "ports[0]"),
        (good.replace("50000", "65536"), "ports[1]"),
        (good.replace("2379-2380, 50000", ""), "ports: is missing"),
        (good.replace("protocol: tcp, ", ""), "protocol: is missing"),
        (good.replace("/24", ""), "/32 for one address"),
        (format!("{good}\n---\n{good}"), "has this name"),
    ] {
        let message = error_of(&with(&bad));
        assert!(message.contains(cause), "{message}");
        let text = super::tests::with_cas(&with(&bad));
        assert!(
            !super::Config::parse_kept(text.as_bytes())
                .unwrap()
                .firewall
                .is_wanted()
        );
    }
}

#[test]
fn encryption_that_cannot_be_followed_is_never_taken_for_none() {
    let legacy = |volumes: &str| {
        edited(
            "machine:\n",
            &format!("machine:\n  systemDiskEncryption: {volumes}\n"),
        )
    };
    let state = |settings: &str| legacy(&format!("{{state: {{{settings}}}}}"));
    let document = "---\n{kind: VolumeConfig, name: STATE, encryption: {keys: [{nodeID: {}}]}}";
    let node_id = state("provider: luks2, keySize: 0, keys: [{slot: 0, nodeID: {}}]");
    let luks = parse(&node_id).unwrap().disk_encryption;
    assert!(luks.clone().unwrap().unwrap().has_node_id_key);
    assert_eq!(
        parse(&format!("{EXAMPLE}{document}"))
            .unwrap()
            .disk_encryption,
        luks
    );

    for (text, cause) in [
        (legacy("{stat: {}}"), "did you mean state?"),
        (node_id + document, "set twice"),
        (state("keys: [{nodeId: {}}]"), "did you mean nodeID?"),
        (state("keys: [{nodeID: }]"), "exactly one of"),
        (
            state("keys: [{static: {passphrase: sesame}}]"),
            "no static keys",
        ),
        (state("cipher: rot13, keys: [{tpm: {}}]"), "aes-xts-plain64"),
        (
            state("keys: [{tpm: {options: {pcrs: [4]}}}]"),
            "outlast an upgrade",
        ),
        (
            state("keys: [{tpm: {checkSecurebootStatusOnEnroll: true}}]"),
            "Secure Boot",
        ),
    ] {
        let config = parse(&text).unwrap();
        assert!(
            config.disk_encryption.unwrap_err().cause.contains(cause),
            "{cause}"
        );
        let warning = config.warnings[0].to_string();
        assert!(
            warning.contains(cause) && !warning.contains("sesame"),
            "{warning}"
        );
    }
}
