//! Metrics, health checks, alert rules, the dashboard and the support archive.

use std::{fs, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use lab::{HUB, S3, ensure, eventually, founding, http, listing, run, settle};
use serde_json::Value;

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
            // The tests of the control plane look for these.
            .filter(|word| {
                !["quorumd_kubernetes_ready", "quorumd_kubernetes_blocker"].contains(word)
            })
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

/// Every `expr` at any depth of a dashboard, and the selector of each variable that asks Prometheus.
fn queries_in(json: &Value) -> Vec<&str> {
    match json {
        Value::Array(items) => items.iter().flat_map(queries_in).collect(),
        Value::Object(_) if json["type"] == "query" => {
            let (selector, _label) = json["query"]
                .as_str()
                .and_then(|query| query.strip_prefix("label_values(")?.rsplit_once(','))
                .expect("a variable's query is label_values(SELECTOR, LABEL)");
            vec![selector]
        }
        Value::Object(fields) => match json["expr"].as_str() {
            Some(query) => vec![query],
            None => fields.values().flat_map(queries_in).collect(),
        },
        _ => Vec::new(),
    }
}

/// The words of a PromQL query that are not labels, functions, operators or numbers.
fn metrics_in(query: &str) -> Vec<&str> {
    let is_in_word = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let mut names = Vec::new();
    let mut rest = query;
    while let Some(first) = rest.chars().next() {
        let word = rest.split(|next| !is_in_word(next)).next().unwrap();
        let after = &rest[word.len().max(first.len_utf8())..];
        let past = |end: char| after.split_once(end).unwrap().1;
        let is_function = after.trim_start().starts_with('(') || after.starts_with(" by ");
        rest = match (first, word) {
            ('{', _) => past('}'),
            ('[', _) => past(']'),
            (_, "by" | "on") => past(')'),
            (_, "and" | "or" | "unless" | "Inf") => after,
            ('a'..='z' | 'A'..='Z' | '_', _) if !is_function => {
                names.push(word);
                after
            }
            _ => after,
        };
    }
    names
}

#[test]
fn the_dashboard_asks_only_for_metrics_that_an_agent_serves() {
    in_lab(|lab| {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("monitoring/dashboard.json");
        let dashboard: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        let mut names = Vec::new();
        for part in ["templating", "panels"] {
            let queries = queries_in(&dashboard[part]);
            assert!(!queries.is_empty(), "there is no query in {part}");
            for query in queries {
                let named = metrics_in(query);
                assert!(!named.is_empty(), "{query} names no metric");
                names.extend(named);
            }
        }

        // A page leaves out a metric that has no series. So this node has a silent peer, too few
        // voters and a store that is down.
        let [mut node] = lab.nodes([1]);
        let keys = "{accessKeyId: a, secretAccessKey: b}";
        let store = format!("{{bucket: b, endpoint: 'http://{HUB}', credentials: {keys}}}");
        let snapshots = format!("snapshots: {{every: 1s, s3: {store}}}\n");
        let rest = "size: 3\nmetrics: {listen: '0.0.0.0:2384'}";
        node.start(&lab.config(&(listing(&[1, 2]) + &snapshots + rest)));
        let scrape = || http("10.77.0.1:2384", "GET /metrics", "").map(|(_, page)| page);
        node.waits_for("needs-bootstrap", "");
        let blocked = eventually("it serves metrics", scrape);
        node.cli("bootstrap").succeeds();
        eventually("it has served every metric of the dashboard", || {
            let pages = scrape()? + &blocked;
            let served = Vec::from_iter(
                pages
                    .lines()
                    .filter_map(|line| line.split(['{', ' ']).next()),
            );
            let missing = names.iter().find(|name| !served.contains(name));
            ensure(missing.is_none(), missing)
        });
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
