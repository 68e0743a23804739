//! CAs that quorumd did not make: chains, long subjects, name constraints and renewals.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use lab::{Ca, Cluster, Gateway, Lab, Node, Pair, ensure, eventually, founding, run, settle, soak};
use rcgen::{CertificateParams, CustomExtension, DnType, GeneralSubtree, KeyPair, NameConstraints};
use rustix::process::Signal;

use crate::in_lab;

fn config_with(lab: &Lab, ca: &Ca, quorum: &str) -> String {
    let text = fs::read_to_string(lab.config(quorum)).unwrap();
    text.replace(&lab.etcd_ca.as_yaml(), &ca.as_yaml())
}

/// Two `OU=`, as a directory's path has. rcgen takes the second for another type.
fn with_repeated_attribute(params: &mut CertificateParams) {
    let name = &mut params.distinguished_name;
    name.push(DnType::OrganizationalUnitName, "Platform");
    name.push(DnType::CustomDnType(vec![2, 5, 4, 11]), "Störage");
}

#[test]
fn an_intermediate_of_any_subject_serves_its_chain_within_its_name_constraints() {
    in_lab(|lab| {
        let key = |algorithm| KeyPair::generate_for(algorithm).unwrap();
        let root = Ca::new("root", &rcgen::PKCS_RSA_SHA256);
        let policy_key = key(&rcgen::PKCS_ECDSA_P384_SHA384);
        let policy = Ca::of_key(&policy_key, "policy", Some(&root), |_| {});
        let issuing_key = key(&rcgen::PKCS_ECDSA_P521_SHA512);
        let issuing = Ca::of_key(&issuing_key, "etcd", Some(&policy), |params| {
            with_repeated_attribute(params);
            params.name_constraints = Some(NameConstraints {
                permitted_subtrees: vec![GeneralSubtree::DnsName("corp.test".to_owned())],
                excluded_subtrees: Vec::new(),
            });
        });
        let root_first = Ca(Pair {
            crt: [&root, &policy, &issuing].map(|ca| &*ca.0.crt).concat(),
            key: issuing.0.key.clone(),
        });

        let mut nodes = lab.nodes([1, 2]);
        let sans = "certificates: {extraSANs: [etcd.corp.test, etcd.other.test]}";
        let text = config_with(lab, &root_first, &(founding(&[1, 2]) + sans));
        let config = lab.file("config.yaml", text);
        for node in &mut nodes {
            // This client knows of the root alone.
            node.etcd = Gateway::new(node.address(), &root);
            node.start(&config);
        }
        settle(&nodes);
        nodes[0].warns("etcd.other.test is left out");

        let issued = lab.dir.join("issued");
        let mut generate = std::process::Command::new(&lab.quorumd);
        generate.args(["gen", "client-cert", "app", "--config"]);
        run(generate.arg(&config).arg("--output").arg(&issued)).succeeds();
        let chain = fs::read_to_string(issued.join("client.crt")).unwrap();
        assert!(chain.ends_with(&(issuing.0.crt + &policy.0.crt)), "{chain}");
    });
}

#[test]
fn an_address_that_the_ca_may_not_issue_for_is_named() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let ca = Ca::with("etcd", &rcgen::PKCS_ECDSA_P256_SHA256, |params| {
            let private = GeneralSubtree::IpAddress("10.0.0.0/8".parse().unwrap());
            params.name_constraints = Some(NameConstraints {
                permitted_subtrees: Vec::new(),
                excluded_subtrees: vec![private],
            });
        });
        node.start(&lab.file("config.yaml", config_with(lab, &ca, &founding(&[1]))));
        node.waits_for("certificates", "forbid this node's address, 10.77.0.1");
    });
}

#[test]
fn a_ca_with_an_optional_limit_on_subjects_serves_as_it_does_under_bare_etcd() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        // rcgen would mark the extension as critical. It permits only subjects below O=Lab.
        let limit = b"\x30\x16\xa0\x14\x30\x12\xa4\x10\x30\x0e\x31\x0c\x30\x0a\x06\x03\x55\x04\x0a\x0c\x03Lab";
        let ca = Ca::with("etcd", &rcgen::PKCS_ECDSA_P256_SHA256, |params| {
            let extension = CustomExtension::from_oid_content(&[2, 5, 29, 30], limit.to_vec());
            params.custom_extensions.push(extension);
        });
        let config = lab.file("config.yaml", config_with(lab, &ca, &founding(&[1, 2])));
        nodes.iter_mut().for_each(|node| node.start(&config));
        nodes[0].cli("status --wait 120s --cluster").succeeds();
    });
}

#[test]
fn a_renewed_ca_is_taken_in_one_step_by_one_node_after_another() {
    in_lab(|lab| {
        let quorum = founding(&[1, 2, 3]) + &soak(1);
        let cluster = Cluster::start(lab.nodes([1, 2, 3]), lab.config(&quorum));
        let ending = |end: SystemTime| {
            Ca::of_key(&lab.etcd_ca.key(), "etcd", None, |params| {
                params.not_after = end.into()
            })
        };
        let year = Duration::from_secs(365 * 24 * 3600);

        let expired = ending(SystemTime::now() - year);
        fs::write(&cluster.config, config_with(lab, &expired, &quorum)).unwrap();
        cluster.nodes[0].signal(Signal::HUP);
        cluster.nodes[0].warns("has expired or is not valid yet");

        let renewed = ending(SystemTime::now() + year);
        fs::write(&cluster.config, config_with(lab, &renewed, &quorum)).unwrap();
        let trusted = |node: &Node| fs::read_to_string(node.root.join("run/quorumd/pki/ca.crt"));
        for node in &cluster.nodes {
            let before = node.etcd_pid();
            node.signal(Signal::HUP);
            eventually("etcd restarts", || {
                ensure(node.etcd_pid().is_some_and(|pid| Some(pid) != before), ())
            });
            assert_eq!(trusted(node).unwrap(), renewed.0.crt);
        }
        cluster.rolls_until(|_| true);
    });
}
