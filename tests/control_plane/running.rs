//! Supervision, certificates, and what an operator is shown.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{MetadataExt, symlink},
};

use lab::{ControlPlane, Node, Operator, PROGRAMS, ensure, eventually, founding, http, settle};
use rustix::process::{Pid, Signal, kill_process};

use crate::{API_SERVER, alone, apply, in_lab, serving};

fn pids(node: &Node) -> [Pid; 3] {
    PROGRAMS.map(|program| node.pid_of(program).unwrap())
}

#[test]
fn the_programs_outlive_the_agent_are_restarted_and_stop_with_it() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let text = kube.config_text("", &(alone() + "metrics: {listen: '0.0.0.0:2384'}"));
        let mut node = serving(lab, &kube, &text);
        let before = pids(&node);

        // In a user namespace, the agent's own user is the only one there is.
        if fs::read_to_string("/proc/self/uid_map")
            .unwrap()
            .contains("4294967295")
        {
            let user = |pid| fs::metadata(format!("/proc/{pid}")).unwrap().uid();
            assert_eq!(before.map(user), [60601, 60602, 60603]);
            let signer = node
                .root
                .join("run/quorumd/kubernetes/kube-controller-manager/signer.key");
            let signer = fs::metadata(signer).unwrap();
            assert_eq!(
                (signer.uid(), signer.gid(), signer.mode() & 0o777),
                (0, 60602, 0o640)
            );
        }

        node.end_agent(Signal::KILL);
        kube.until(&node, "create namespace without-the-agent");
        kube.start(&mut node, &lab.file("config.yaml", &text));
        node.runs_kubernetes();
        assert_eq!(pids(&node), before);

        kill_process(before[2], Signal::KILL).unwrap();
        node.until("has seen the failure", |status| {
            status["kubernetes"]["programs"][2]["failures"] == 1
        });
        node.runs_kubernetes();
        assert_eq!(pids(&node)[..2], before[..2]);
        let (_, metrics) = http("10.77.0.1:2384", "GET /metrics", "").unwrap();
        for line in [
            r#"quorumd_kubernetes_ready{program="kube-apiserver"} 1"#,
            r#"quorumd_kubernetes_failures_total{program="kube-scheduler"} 1"#,
        ] {
            assert!(metrics.contains(line), "{metrics}");
        }

        let services = node.talosctl("service").succeeds();
        for program in PROGRAMS {
            let row = services.lines().find(|row| row.contains(program)).unwrap();
            assert!(row.contains("Running") && row.contains("OK"), "{services}");
            let log = fs::read_to_string(node.root.join(format!("var/log/quorumd/{program}.log")));
            let shown = node.talosctl(&format!("logs {program}")).succeeds();
            assert!(shown.contains(log.unwrap().lines().next().unwrap()));
        }

        assert!(node.end_agent(Signal::TERM).success());
        assert_eq!(node.pids(), []);
    });
}

#[test]
fn only_an_admin_gets_a_kubeconfig_and_certificates_follow_time_and_addresses() {
    in_lab(|lab| {
        let mut kube = ControlPlane::new(lab);
        let cluster = "clusterName: prod\napiServer: {certSANs: [api.example.org]}";
        let text = kube.config_text(cluster, &(alone() + "certificates: {lifetime: 20s}"));
        let node = serving(lab, &kube, &text);

        let [ours, talosctls] = ["ours", "talosctl's"].map(|name| lab.dir.join(name));
        let fetch = format!("kubeconfig {}", ours.display());
        Operator::with_role(&node, "os:operator")
            .run(&fetch)
            .fails_with("os:admin");
        Operator::at(&node).run(&fetch).succeeds();
        Operator::at(&node).run(&fetch).fails_with("--force");
        assert_eq!(fs::metadata(&ours).unwrap().mode() & 0o777, 0o600);
        node.talosctl(&format!("kubeconfig {}", talosctls.display()))
            .succeeds();
        for file in [ours, talosctls] {
            kube.kubeconfig = file;
            assert_eq!(kube.until(&node, "config current-context"), "admin@prod\n");
            assert!(kube.until(&node, "auth whoami").contains("system:masters"));
        }

        for name in [
            "api.example.org",
            "kubernetes.default.svc.cluster.local",
            "10.96.0.1",
            "cp1",
        ] {
            kube.until(&node, &format!("--tls-server-name={name} get namespaces"));
        }
        let first = node.pid_of(API_SERVER);
        node.ip("addr add 10.77.0.33/32 dev eth1");
        eventually("the new address is covered", || {
            kube.kubectl("10.77.0.33", "get namespaces")
        });

        // After three renewals, the first certificate has expired.
        let certificate = node
            .root
            .join("run/quorumd/kubernetes/kube-apiserver/server.crt");
        let mut seen = BTreeSet::new();
        eventually("three renewals", || {
            seen.insert(fs::read(&certificate).unwrap());
            ensure(seen.len() > 3, seen.len())
        });
        kube.kubectl(node.address(), "create namespace later")
            .unwrap();
        assert_eq!(node.pid_of(API_SERVER), first);
    });
}

#[test]
fn etcd_and_its_changes_do_not_wait_for_programs_that_are_missing() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let text = kube.config_text(
            "",
            &(founding(&[1]) + "rollout: {soak: 1s}\nmetrics: {listen: '0.0.0.0:2384'}"),
        );
        let [mut node] = lab.nodes([1]);
        let folder = lab.dir.join("programs");
        node.kubernetes = Some(folder.clone());
        node.start(&lab.file("config.yaml", &text));
        settle([&node]);
        node.until("misses the programs", |status| {
            status["kubernetes"]["blocker"]["message"]
                .to_string()
                .contains("there is no kube-apiserver in")
        });
        let (_, metrics) = http("10.77.0.1:2384", "GET /metrics", "").unwrap();
        assert!(
            metrics.contains(r#"quorumd_kubernetes_blocker{code="degraded"} 1"#),
            "{metrics}"
        );
        let health = node.cli("health");
        assert!(
            !health.ok && health.stdout.contains("no kube-apiserver"),
            "{health:?}"
        );

        let flag = text.replace(
            "  etcd:\n",
            "  etcd:\n    extraArgs: {snapshot-count: 7777}\n",
        );
        node.cli(&apply(lab, &flag)).succeeds();
        assert!(node.has_flag("7777"));

        symlink(lab.tool("kubernetes"), folder).unwrap();
        node.cli("health --wait 120s").succeeds();
        kube.kubectl(node.address(), "get namespaces").unwrap();
    });
}
