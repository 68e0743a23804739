//! From blank nodes to a Kubernetes that is ready, beside the same programs with no agent.

use std::{
    fs::File,
    path::PathBuf,
    process::{Child, Command},
    sync::Arc,
    thread::sleep,
    time::Duration,
};

use lab::{Bare, ControlPlane, HUB, Lab, Node, PROGRAMS, founding, https, run};

use crate::{at_rest, await_writes, median, seconds, spin, start_staggered, wipe};

const ROUNDS: usize = 9;
/// Each question costs the API server a handshake.
const POLL: Duration = Duration::from_millis(50);

/// A program's files and flags, as an agent made them.
struct Prepared {
    program: &'static str,
    folder: PathBuf,
    arguments: Vec<String>,
}

impl Prepared {
    fn copy_from(node: &Node, program: &'static str) -> Prepared {
        let folder = node.lab.dir.join(format!("{}-{program}", node.hostname));
        let original = node.root.join("run/quorumd/kubernetes").join(program);
        run(Command::new("cp").arg("-r").arg(original).arg(&folder)).succeeds();
        // Bare etcd does not listen on loopback.
        let own = |argument: &String| argument.replace("https://127.0.0.1:2379", &node.url(2379));
        Prepared {
            program,
            folder,
            arguments: node.arguments_of(program).iter().map(own).collect(),
        }
    }

    fn spawn(&self, node: &Node) -> Child {
        let mut command = node.command(node.lab.tool("kubernetes").join(self.program));
        let log = File::create(self.folder.join("log")).unwrap();
        command
            .args(&self.arguments)
            .current_dir(&self.folder)
            .stderr(log);
        command.spawn().unwrap()
    }
}

pub fn start(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let nodes = &mut nodes[..3];
    let kube = ControlPlane::new(lab);
    let config = lab.file("config.yaml", kube.config_text("", &founding(&[1, 2, 3])));
    let tls = kube
        .ca
        .client(Some(&kube.ca.issue_for_role("system:masters")));
    let await_readiness = |nodes: &[Node], on_ready: &mut dyn FnMut(usize)| {
        let mut waiting = vec![0, 1, 2];
        spin(|| {
            sleep(POLL);
            waiting.retain(|index| {
                let socket = format!("{}:6443", nodes[*index].address());
                let answer = https(&socket, tls.clone(), "GET /readyz", "");
                let is_ready = answer.is_ok_and(|(status, _)| status == 200);
                if is_ready {
                    on_ready(*index);
                }
                !is_ready
            });
            waiting.is_empty()
        });
    };

    nodes.iter_mut().for_each(|node| kube.start(node, &config));
    nodes.iter().for_each(|node| _ = node.runs_kubernetes());
    let prepared = Vec::from_iter(
        nodes
            .iter()
            .map(|node| PROGRAMS.map(|program| Prepared::copy_from(node, program))),
    );
    println!("idle with Kubernetes: {}", at_rest(nodes, 20));
    wipe(nodes);

    let bare = Bare::founding(&*nodes);
    let etcd_tls = lab.etcd_ca.client(Some(&lab.etcd_ca.issue(&[HUB], |_| {})));
    let mut etcds = Vec::from_iter(nodes.iter().map(|node| bare.command(node)));
    let (mut floor, mut ours) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        // The order is the agent's: etcd, the API server, and the other two once that is ready.
        let mut children = Vec::new();
        floor.push(seconds(|| {
            start_staggered(nodes, &mut etcds, &etcd_tls);
            await_writes(nodes);
            children.extend(
                nodes
                    .iter()
                    .zip(&prepared)
                    .map(|(node, programs)| programs[0].spawn(node)),
            );
            await_readiness(nodes, &mut |index| {
                let others = prepared[index][1..].iter();
                children.extend(others.map(|program| program.spawn(&nodes[index])));
            });
        }));
        wipe(nodes);
        children
            .iter_mut()
            .for_each(|child| _ = child.wait().unwrap());

        ours.push(seconds(|| {
            nodes.iter_mut().for_each(|node| node.start(&config));
            await_readiness(nodes, &mut |_| {});
        }));
        wipe(nodes);
    }
    println!(
        "three API servers ready: median {:.1} s, {:.2}x the floor of {:.1} s",
        median(&ours),
        median(&ours) / median(&floor),
        median(&floor)
    );
    println!("each round, in s: {ours:.1?} and {floor:.1?}");
}
