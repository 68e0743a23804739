//! Metrics, health checks, alert rules and the support archive.

use std::{fs, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use lab::{HUB, S3, ensure, eventually, founding, http, run, settle};

use crate::in_lab;

#[test]
fn metrics_follow_the_node_and_cover_the_alert_rules() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let config = lab.config(
            &(founding(&[1, 2, 3]) + "metrics: {listen: '0.0.0.0:2384'}\nsnapshots: {every: 1s}"),
        );
        let get = |path: &str| http("10.77.0.1:2384", &format!("GET {path}"), "");
        let shows = |line: &str| {
            eventually(line, || {
                get("/metrics")
                    .and_then(|(_, page)| ensure(page.contains(line), &page).map(|()| page))
            })
        };
        nodes[0].start(&config);
        let blocked = shows("quorumd_blocker{code=\"peers-unreachable\"} 1");
        shows("quorumd_endpoint_failures_total{cause=\"refused\"}");
        assert_eq!(
            [get("/healthz"), get("/readyz")],
            [
                Ok((200, "ok\n".into())),
                Ok((503, "peers-unreachable\n".into()))
            ]
        );

        nodes[1..].iter_mut().for_each(|node| node.start(&config));
        settle(&nodes);
        nodes[0].wipe();
        nodes[0].start(&config);
        shows("quorumd_membership_actions_total{action=\"replace\",result=\"ok\"} 1");
        eventually("it is ready", || ensure(get("/readyz")?.0 == 200, ()));
        shows("quorumd_snapshot_age_seconds{store=\"local\"} 0");
        let page = shows("quorumd_phase{phase=\"voter\"} 1");
        assert!(
            page.contains("quorumd_certificate_expiry_timestamp_seconds{certificate=\"etcd-ca\"}")
        );
        assert!(!page.contains("quorumd_blocker{"));

        // promtool lints the older text format, in which a counter is declared with its suffix.
        let is_counter = |line: &str| {
            line.starts_with("# ")
                && page.contains(&format!(
                    "# TYPE {} counter",
                    line.split(' ').nth(2).unwrap_or("")
                ))
        };
        let older = |line: &str| match Vec::from_iter(line.splitn(4, ' '))[..] {
            [mark, kind, name, rest] if is_counter(line) => {
                format!("{mark} {kind} {name}_total {rest}\n")
            }
            _ => format!("{line}\n"),
        };
        let scraped =
            fs::File::open(lab.file("metrics", page.lines().map(older).collect::<String>()))
                .unwrap();
        let promtool = || Command::new(lab.tool("promtool"));
        run(promtool().args(["check", "metrics"]).stdin(scraped)).succeeds();
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("monitoring");
        run(promtool()
            .args(["check", "rules"])
            .arg(folder.join("alerts.yaml")))
        .succeeds();
        run(promtool()
            .args(["test", "rules"])
            .arg(folder.join("alerts-test.yaml")))
        .succeeds();
        let rules = fs::read_to_string(folder.join("alerts.yaml")).unwrap();
        for name in rules
            .split(|character: char| !character.is_ascii_lowercase() && character != '_')
            .filter(|word| word.starts_with("quorumd_"))
        {
            assert!(
                [&page, &blocked]
                    .iter()
                    .any(|page| page
                        .contains(&format!("# TYPE {} ", name.trim_end_matches("_total")))),
                "no metric is named {name}"
            );
        }
    });
}

#[test]
fn a_port_that_is_taken_is_a_warning_until_it_is_free() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let taken = ["0.0.0.0:50000", "0.0.0.0:2384"]
            .map(|socket| std::net::TcpListener::bind(socket).unwrap());
        let mut agent = Command::new(&lab.quorumd);
        agent
            .arg("run")
            .arg("--root")
            .arg(&node.root)
            .arg("--config")
            .arg(lab.config("metrics: {listen: '0.0.0.0:2384'}"));
        node.spawn(&mut agent);
        node.warns("cannot listen for the API on port 50000");
        node.warns("cannot listen for metrics");
        drop(taken);
        node.until("listens", |status| {
            !status["warnings"].to_string().contains("cannot listen")
        });
        assert_eq!(
            http(&format!("{HUB}:2384"), "GET /healthz", "").unwrap().0,
            200
        );
    });
}

#[test]
fn the_support_archive_has_the_evidence_and_no_secret() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let mut generate = Command::new(lab.tool("talosctl"));
        let patch = r#"{"machine": {"env": {"https_proxy": "http://me:pr0xypass@proxy"}, "registries": {"config": {"r.example":
            {"auth": {"username": "me", "password": "hunter2"}}}}}, "cluster": {"etcd": {"advertisedSubnets": ["10.77.0.0/24"],
            "extraArgs": {"experimental-distributed-tracing-address": "me:fl4gpass@collector"}}}}"#;
        run(generate
            .args([
                "gen",
                "config",
                "lab",
                "https://10.77.0.250:6443",
                "--config-patch",
                patch,
            ])
            .current_dir(&lab.dir))
        .succeeds();
        let store = format!(
            "{{bucket: b, endpoint: 'http://{HUB}', credentials: {{accessKeyId: {}, secretAccessKey: {}, sessionToken: s3ssion}}}}",
            S3::KEY_ID,
            S3::SECRET
        );
        let extension = |name: &str, content: &str| {
            format!(
                "---\napiVersion: v1alpha1\nkind: ExtensionServiceConfig\nname: {name}\nconfigFiles: [{{content: {content:?}}}]\n"
            )
        };
        let text = fs::read_to_string(lab.dir.join("controlplane.yaml")).unwrap()
            + "# c0mmented-out\n"
            + &extension("quorumd", &format!("snapshots: {{every: 1s, s3: {store}}}"))
            + &extension("other", "name: 0ther-service");
        node.start(&lab.file("config.yaml", &text));
        node.waits_for("needs-bootstrap", "");
        node.cli("bootstrap").succeeds();
        let files = [
            ("cacert", "ca.crt"),
            ("cert", "client.crt"),
            ("key", "client.key"),
        ];
        let mut etcdctl = node.command(lab.tool("etcd-3.5/etcdctl"));
        etcdctl.args(files.map(|(flag, file)| {
            format!("--{flag}={}/run/quorumd/pki/{file}", node.root.display())
        }));
        run(etcdctl.args([
            "--endpoints=https://127.0.0.1:2379",
            "put",
            "/registry/secrets/one",
            "d4ta-in-etcd",
        ]))
        .succeeds();
        node.warns("s3 snapshots");
        node.keeps_a_setup();

        let is_secret = |key: &str| {
            ["key", "token", "secret", "id", "secretboxEncryptionSecret"].contains(&key)
        };
        let values = text
            .lines()
            .filter_map(|line| line.trim().split_once(": "))
            .filter(|(key, _)| is_secret(key));
        let mut secrets: Vec<String> = values
            .map(|(_, value)| value.split(' ').next().unwrap().to_owned())
            .collect();
        assert!(secrets.len() >= 10, "talosctl's secrets were not found");
        let decoded: Vec<String> = secrets
            .iter()
            .filter_map(|secret| String::from_utf8(BASE64_STANDARD.decode(secret).ok()?).ok())
            .collect();
        let keys = ["server", "peer", "client"].map(|name| {
            fs::read_to_string(node.root.join(format!("run/quorumd/pki/{name}.key"))).unwrap()
        });
        secrets.extend(
            decoded
                .iter()
                .chain(&keys)
                .filter_map(|pem| pem.lines().nth(1))
                .map(str::to_owned),
        );
        let own = [
            "pr0xypass",
            "hunter2",
            "fl4gpass",
            "s3ssion",
            "c0mmented-out",
            "0ther-service",
            "d4ta-in-etcd",
            S3::KEY_ID,
            S3::SECRET,
        ];
        secrets.extend(own.map(str::to_owned));

        let archive = lab.dir.join("support.tar.gz");
        let unpacked = |flags: &str| run(Command::new("tar").arg(flags).arg(&archive)).succeeds();
        let check = |expected: &[&str]| {
            let all = unpacked("-tzf") + &unpacked("-xzOf");
            assert_eq!(secrets.iter().find(|secret| all.contains(*secret)), None);
            assert_eq!(expected.iter().find(|text| !all.contains(**text)), None);
        };
        node.cli(&format!("support {}", archive.display()))
            .succeeds();
        check(&[
            "\"phase\": \"voter\"",
            "issued certificates",
            "starting an etcd server",
            "IfName(\"eth1\")",
            "Local(10.77.0.1)",
            "Destination(Inet(10.77.0.0))",
            "member/snap/db",
            "\"bucket\": \"b\"",
            "\"key\": \"(removed)\"",
            "10.77.0.0/24",
        ]);

        node.power_cut();
        node.cli(&format!("support {}", archive.display()))
            .fails_with("--force");
        node.cli(&format!("support --force {}", archive.display()))
            .succeeds();
        check(&["no agent is running", "starting an etcd server"]);
    });
}
