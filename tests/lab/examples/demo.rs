//! The main job, on real etcd: `make demo`. With `KUBERNETES=1`, the nodes run Kubernetes too.

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
    time::Instant,
};

use lab::{ControlPlane, Node, ensure, eventually, founding, try_settle};

fn main() -> ExitCode {
    lab::program(600, |lab| {
        let quorum = founding(&[1, 2, 3]) + "replaceAfter: 5s";
        let has_kubernetes = env::args().nth(2).is_some_and(|word| word == "kubernetes");
        let mut kube = has_kubernetes.then(|| ControlPlane::new(lab));
        let config = match &kube {
            Some(kube) => lab.file("config.yaml", kube.config_text("", &quorum)),
            None => lab.config(&quorum),
        };
        let start = |node: &mut Node| match &kube {
            Some(kube) => kube.start(node, &config),
            None => node.start(&config),
        };
        let [first, second] = lab.nodes([1, 2]);
        let late = Node::new(lab, 3);
        let mut nodes = vec![first, second, late];

        println!("\n1. Three nodes start with the same config. cp3 has no private address yet.");
        nodes.iter_mut().for_each(start);
        watch(&nodes, |table| {
            table.contains("no-address") && table.matches("none from 10.77.0.3 (").count() == 2
        });

        println!("\n2. cp3's private link appears.");
        nodes[2].plug_private();
        let cluster = watch_until_settled(&nodes);

        println!("\n3. A write on cp1, and a read on cp3.");
        eventually("a write", || nodes[0].etcd.put("greeting", "hello"));
        read(&nodes[2]);

        println!("\n4. cp1 loses power for good. A new node, cp4, starts with the same config.");
        nodes.remove(0).power_cut();
        nodes.extend(lab.nodes([4]));
        start(&mut nodes[2]);
        assert_eq!(watch_until_settled(&nodes), cluster);
        read(&nodes[2]);

        if kube.is_some() {
            nodes.iter().for_each(|node| _ = node.runs_kubernetes());
        }
        println!(
            "\n5. `quorumd status` on cp4:\n\n{}",
            nodes[2].cli("status --wait 60s --cluster").succeeds()
        );
        if let Some(kube) = &mut kube {
            use_kubectl(kube, &nodes);
        }
        for node in &mut nodes {
            assert!(node.end_agent(rustix::process::Signal::TERM).success());
            assert_eq!(node.pids(), []);
        }
        println!(
            "Every agent and all that it ran stopped cleanly. The host's own network was never touched."
        );
    })
}

fn use_kubectl(kube: &mut ControlPlane, nodes: &[Node]) {
    println!("6. `quorumd kubeconfig`, and then kubectl against each of the three nodes.\n");
    kube.kubeconfig = nodes[0].lab.dir.join("kubeconfig");
    nodes[0]
        .cli(&format!("kubeconfig {}", kube.kubeconfig.display()))
        .succeeds();
    let create = "create configmap greeting --from-literal=word=hello";
    let get = "get configmap greeting -o jsonpath={.data.word}";
    for (node, words, expected) in [
        (&nodes[0], create, "configmap/greeting created"),
        (&nodes[1], get, "hello"),
        (&nodes[2], get, "hello"),
    ] {
        let printed = kube.until(node, words);
        assert_eq!(printed.trim(), expected);
        println!(
            "   {}: kubectl {words}\n   {}\n",
            node.hostname,
            printed.trim()
        );
    }
}

fn read(node: &Node) {
    let found = eventually("a read", || node.etcd.get("greeting"));
    assert_eq!(found, [("greeting".to_owned(), "hello".to_owned())]);
    println!("   {} reads greeting = {}", node.hostname, found[0].1);
}

fn watch_until_settled(nodes: &[Node]) -> u64 {
    let started = Instant::now();
    watch(nodes, |table| {
        table.matches("healthy").count() == nodes.len()
    });
    let cluster = eventually("one cluster", || try_settle(&Vec::from_iter(nodes)));
    println!(
        "   cluster {cluster:016x} has {} voters, after {:.1} s",
        nodes.len(),
        started.elapsed().as_secs_f64()
    );
    cluster
}

/// Shows a table of the nodes until it satisfies `is_done`. On a terminal it is redrawn in place.
fn watch(nodes: &[Node], is_done: impl Fn(&str) -> bool) {
    let mut shown = String::new();
    eventually("the next stage", || {
        let table: String = nodes.iter().map(row).collect();
        if table != shown {
            let redraw = !shown.is_empty() && io::stdout().is_terminal();
            let before = if redraw {
                format!("\x1b[{}F\x1b[J", nodes.len() + 1)
            } else {
                String::new()
            };
            // Long lines are cut, not wrapped, so that the table keeps its height.
            let (no_wrap, wrap) = if io::stdout().is_terminal() {
                ("\x1b[?7l", "\x1b[?7h")
            } else {
                ("", "")
            };
            print!("{before}{no_wrap}   NODE  PHASE     ADDRESS    STATE\n{table}{wrap}");
            shown = table;
        }
        ensure(is_done(&shown), &shown)
    });
}

fn row(node: &Node) -> String {
    let Ok(status) = node.status() else {
        return format!("   {:5} booting\n", node.hostname);
    };
    let text = |value: &serde_json::Value| value.as_str().unwrap_or("-").to_owned();
    let state = match &status["blocker"] {
        serde_json::Value::Null => "healthy".to_owned(),
        blocker => format!("{}: {}", text(&blocker["code"]), text(&blocker["message"])),
    };
    format!(
        "   {:5} {:9} {:10} {state}\n",
        node.hostname,
        text(&status["phase"]),
        text(&status["advertised"][0])
    )
}
