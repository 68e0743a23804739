use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use lab::{
    Ca, Cluster, Gateway, Node, ensure, eventually, founding, ip_sans, run, settle, soak,
    throughout,
};
use rustix::process::Signal;

use crate::in_lab;

/// A CA bundle that issues from `issuer`, and trusts both CAs.
fn bundle(issuer: &Ca, also: &Ca) -> Ca {
    Ca(lab::Pair {
        crt: issuer.0.crt.clone() + &also.0.crt,
        ..issuer.0.clone()
    })
}

#[test]
fn certificates_follow_addresses_without_a_restart() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([5]);
        node.start(&lab.config(&founding(&[5])));
        settle([&node]);
        let pid = node.etcd_pid();
        // A node that did not keep its address would choose 10.77.0.4 over 10.77.0.5.
        let added = ["10.77.0.4", "203.0.113.7", "2001:db8::7"];
        added
            .iter()
            .for_each(|address| node.ip(&format!("addr add {address} dev eth1")));
        let always = ["10.77.0.5", "198.51.100.5", "127.0.0.1", "::1"];
        let wanted: BTreeSet<String> = added
            .iter()
            .chain(&always)
            .map(ToString::to_string)
            .collect();
        for port in [2379, 2380] {
            eventually("the new addresses", || {
                node.etcd
                    .served_certificate(port)
                    .and_then(|served| ensure(ip_sans(&served) == wanted, ip_sans(&served)))
            });
        }
        let client =
            pem::parse(fs::read(node.root.join("run/quorumd/pki/client.crt")).unwrap()).unwrap();
        assert_eq!(ip_sans(client.contents()), wanted);
        let status = node.until("has nothing pending", |status| {
            status["clusterBlocker"].is_null()
        });
        assert_eq!(
            (status["advertised"].to_string(), node.etcd_pid()),
            (r#"["10.77.0.5"]"#.to_owned(), pid)
        );
    });
}

#[test]
fn certificates_renew_while_every_handshake_succeeds() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.start(&lab.config(&(founding(&[1]) + "certificates: {lifetime: 10s}")));
        settle([&node]);
        let pid = node.etcd_pid();
        let mut seen = BTreeSet::new();
        eventually("three renewals", || {
            seen.insert(node.etcd.served_certificate(2379).unwrap());
            ensure(seen.len() > 3, seen.len())
        });
        assert_eq!(node.etcd_pid(), pid);
    });
}

#[test]
fn a_ca_near_or_past_its_end_is_reported() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let ending = |end: SystemTime| {
            let ca = Ca::with("etcd", &rcgen::PKCS_ECDSA_P256_SHA256, |params| {
                params.not_after = end.into()
            });
            lab.file(
                "config.yaml",
                lab.config_text("", &founding(&[1]))
                    .replace(&lab.etcd_ca.as_yaml(), &ca.as_yaml()),
            )
        };
        let day = Duration::from_secs(24 * 3600);
        node.start(&ending(SystemTime::now() - day));
        node.waits_for("certificates", "the etcd CA expired");
        node.power_cut();
        node.start(&ending(SystemTime::now() + day));
        node.reaches("voter");
        node.warns("the etcd CA is valid only until");
    });
}

#[test]
fn the_etcd_ca_is_replaced_in_three_steps_and_not_in_one() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, &soak(1));
        let old = &lab.etcd_ca;
        let new = Ca::new("etcd next", &rcgen::PKCS_ECDSA_P256_SHA256);
        let text = fs::read_to_string(&cluster.config).unwrap();
        let apply = |cluster: &Cluster, ca: &Ca| {
            fs::write(&cluster.config, text.replace(&old.as_yaml(), &ca.as_yaml())).unwrap();
            cluster
                .nodes
                .iter()
                .for_each(|node| node.signal(Signal::HUP));
        };
        apply(&cluster, &new);
        cluster
            .nodes
            .iter()
            .for_each(|node| node.warns("rotate the CA in steps"));

        for step in [bundle(old, &new), bundle(&new, old), new.clone()] {
            let before = cluster.nodes.each_ref().map(|node| node.etcd_pid());
            apply(&cluster, &step);
            for (node, pid) in cluster.nodes.iter().zip(before) {
                eventually("etcd restarts", || ensure(node.etcd_pid() != pid, ()));
            }
            cluster.nodes[0]
                .cli("status --wait 120s --cluster")
                .succeeds();
        }
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.etcd = Gateway::new(node.address(), &new));
        cluster.is_whole();
    });
}

#[test]
fn a_step_of_the_etcd_ca_waits_until_every_voter_has_taken_the_one_before() {
    const NOT_TAKEN: &str = "the new config was not taken";
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, &soak(1));
        let old = &lab.etcd_ca;
        let new = Ca::new("etcd next", &rcgen::PKCS_ECDSA_P256_SHA256);
        let text = fs::read_to_string(&cluster.config).unwrap();
        let [first, second, third] = [bundle(old, &new), bundle(&new, old), new.clone()]
            .map(|ca| text.replace(&old.as_yaml(), &ca.as_yaml()));
        let [eager @ .., laggard] = &mut cluster.nodes;
        let give = |nodes: &[Node], config: &Path, step: &str| {
            fs::write(config, step).unwrap();
            nodes.iter().for_each(|node| node.signal(Signal::HUP));
        };
        let is_too_early = |step: &str| {
            let pids = || eager.each_ref().map(Node::etcd_pid);
            let before = pids();
            let file = lab.file("step.yaml", step);
            eager[0]
                .talosctl(&format!("apply-config -f {}", file.display()))
                .fails_with("cut the node off");
            give(eager, &cluster.config, step);
            eager.iter().for_each(|node| node.warns(NOT_TAKEN));
            throughout("neither restarts", 3, || ensure(pids() == before, ()));
        };
        let is_taken = || {
            for node in eager.iter() {
                node.until("has taken the step", |status| {
                    !status["warnings"].to_string().contains(NOT_TAKEN)
                        && status["clusterBlocker"].is_null()
                });
            }
        };
        let takes_writes_from =
            |node: &Node, ca: &Ca| Gateway::new(node.address(), ca).put("probe", "");

        // A silent voter holds up the first step, so no running etcd trusts the new CA.
        laggard.power_cut();
        give(eager, &cluster.config, &first);
        eager
            .iter()
            .for_each(|node| node.warns("when its turn comes"));
        is_too_early(&second);
        let own_config = lab.file("config.yaml", &first);
        laggard.start(&own_config);
        for node in eager.iter() {
            eventually("it issues from the new CA", || {
                takes_writes_from(node, &new)
            });
        }
        is_taken();

        // The laggard still issues from the old CA.
        is_too_early(&third);
        give(std::slice::from_ref(laggard), &own_config, &second);
        for node in eager.iter() {
            eventually("it has dropped the old CA", || {
                let is_refused = takes_writes_from(node, &bundle(old, &new)).is_err();
                takes_writes_from(node, &new).and(ensure(is_refused, "the old CA gives access"))
            });
        }
        is_taken();

        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.etcd = Gateway::new(node.address(), &new));
        cluster.is_whole();
    });
}

#[test]
fn an_expired_etcd_ca_is_replaced_in_one_step() {
    in_lab(|lab| {
        let end = SystemTime::now() + Duration::from_secs(20);
        let expiring = Ca::with("etcd", &rcgen::PKCS_ECDSA_P256_SHA256, |params| {
            params.not_after = end.into()
        });
        let text = fs::read_to_string(lab.config(&(founding(&[1, 2, 3]) + &soak(1)))).unwrap();
        let mut nodes = lab.nodes([1, 2, 3]);
        nodes
            .iter_mut()
            .for_each(|node| node.etcd = Gateway::new(node.address(), &expiring));
        let config = lab.file(
            "config.yaml",
            text.replace(&lab.etcd_ca.as_yaml(), &expiring.as_yaml()),
        );
        let mut cluster = Cluster::start(nodes, config);
        for node in &cluster.nodes {
            node.until("says that the CA has expired", |status| {
                status.to_string().contains("the etcd CA expired")
            });
        }

        cluster.reload(&text);
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.etcd = Gateway::new(node.address(), &lab.etcd_ca));
        cluster.is_whole();
    });
}

#[test]
fn the_operator_keeps_access_while_the_machine_ca_is_replaced() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        let old = &lab.machine_ca;
        let new = Ca::new("talos next", &rcgen::PKCS_ED25519);
        let text = fs::read_to_string(&cluster.config).unwrap();
        let folder = lab.dir.join("admin");
        let talosconfig = format!("--talosconfig {}/talosconfig", folder.display());
        let renew = |config: &Path| {
            let words = format!(
                "gen talosconfig lab --force -o {} --config {}",
                folder.display(),
                config.display()
            );
            cluster.nodes[0].cli(&words).succeeds();
        };
        renew(&cluster.config);
        for (issuer, also) in [(old, Some(&new)), (&new, Some(old)), (&new, None)] {
            let accepted = also
                .map(|ca| format!("\n  acceptedCAs: [{}]", ca.as_yaml()))
                .unwrap_or_default();
            let step = lab.file(
                "step.yaml",
                text.replace(&old.as_yaml(), &(issuer.as_yaml() + &accepted)),
            );
            for node in &cluster.nodes {
                let words = format!(
                    "{talosconfig} -e {0} -n {0} apply-config -f {1}",
                    node.address(),
                    step.display()
                );
                run(lab.talosctl("os:admin").args(words.split(' '))).succeeds();
            }
            cluster.nodes[0]
                .cli(&format!(
                    "status {talosconfig} --nodes 10.77.0.1 --wait 60s --cluster"
                ))
                .succeeds();
            renew(&step);
        }
        assert!(
            !cluster.nodes[0].talosctl("version").ok,
            "the old CA still gives access"
        );
        cluster.is_whole();
    });
}
