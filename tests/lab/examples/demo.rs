//! The main job, on real etcd: `make demo`.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::Instant,
};

use lab::{Node, ensure, eventually, founding, try_settle};

fn main() -> ExitCode {
    lab::program(600, |lab| {
        let config = lab.config(&(founding(&[1, 2, 3]) + "replaceAfter: 5s"));
        let [first, second] = lab.nodes([1, 2]);
        let late = Node::new(lab, 3);
        let mut nodes = vec![first, second, late];

        println!("\n1. Three nodes start with the same config. cp3 has no private address yet.");
        nodes.iter_mut().for_each(|node| node.start(&config));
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
        nodes[2].start(&config);
        assert_eq!(watch_until_settled(&nodes), cluster);
        read(&nodes[2]);

        println!(
            "\n5. `quorumd status` on cp4:\n\n{}",
            nodes[2].cli("status --wait 60s --cluster").succeeds()
        );
        for node in &mut nodes {
            assert!(node.end_agent(rustix::process::Signal::TERM).success());
            assert!(node.etcd_pid().is_none());
        }
        println!(
            "Every agent and its etcd stopped cleanly. The host's own network was never touched."
        );
    })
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
