//! quorumd beside bare etcd, in one run: `make bench`, or some of it with `CASES="joining wiped"`.
//! It prints figures and judges none, so use a quiet machine.

mod jobs;
mod kubernetes;
mod snapshots;

use std::{
    env,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::{Command, ExitCode},
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{
    Bare, HUB, Lab, Node, Pulse, ensure, eventually, founding, https, listing, run, settle, soak,
};
use rustix::process::Signal;
use serde_json::json;

type Case = fn(&Arc<Lab>, &mut [Node]);

const CASES: [(&str, Case); 12] = [
    ("founding", founders),
    ("joining", joining),
    ("address", address),
    ("wiped", wiped),
    ("rolling", rolling),
    ("health", jobs::health),
    ("apply", jobs::apply),
    ("idle", idle),
    ("kubernetes", kubernetes::start),
    ("crowd", crowd),
    ("database", snapshots::database),
    ("encodings", snapshots::encodings),
];

fn main() -> ExitCode {
    let given: Vec<String> = env::args().skip(2).collect();
    assert!(
        given
            .iter()
            .all(|name| CASES.iter().any(|case| case.0 == name)),
        "the cases are {:?}",
        CASES.map(|(name, _)| name)
    );
    lab::program(3600, |lab| {
        let mut nodes = lab.nodes([1, 2, 3, 4, 5, 6, 7]);
        for (_, case) in CASES
            .iter()
            .filter(|(name, _)| given.is_empty() || given.iter().any(|wanted| wanted == name))
        {
            case(lab, &mut nodes);
            wipe(&mut nodes);
        }
    })
}

fn wipe(nodes: &mut [Node]) {
    nodes.iter().for_each(Node::kill_all);
    nodes.iter_mut().for_each(Node::wipe);
}

/// Waits for the condition, and polls far more often than the tests' waits do.
fn spin(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed().as_secs() < 300, "it never happened");
        sleep(Duration::from_millis(2));
    }
}

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

fn await_writes(nodes: &[Node]) {
    for node in nodes {
        spin(|| TcpStream::connect(SocketAddr::new(node.address(), 2379)).is_ok());
        spin(|| node.etcd.put("probe", "").is_ok());
    }
}

fn median(times: &[f64]) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

fn slowest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}

/// A copy of the lab's etcd, with the note of its version that the image has.
fn noted_etcd(lab: &Lab) -> PathBuf {
    let path = lab.dir.join("etcd");
    let script = r#"cp "$1" "$2"
        stat --format "$("$2" --version | sed -n 's/^etcd Version: //p') %s %Y" "$2" >"$2.version""#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, "-"]);
    run(shell.arg(lab.tool("etcd-3.5/etcd")).arg(&path)).succeeds();
    path
}

/// Starts bare members one after another, which is etcd's fastest way.
fn start_staggered(nodes: &mut [Node], commands: &mut [Command], tls: &rustls::ClientConfig) {
    nodes[0].spawn(&mut commands[0]);
    spin(|| https("10.77.0.1:2380", tls.clone(), "GET /members", "").is_ok());
    for (node, command) in nodes.iter_mut().zip(commands).skip(1) {
        node.spawn(command);
    }
}

fn founders(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let tls = lab.etcd_ca.client(Some(&lab.etcd_ca.issue(&[HUB], |_| {})));
    let binaries = [
        ("as in the image", noted_etcd(lab)),
        ("asking etcd for its version", lab.tool("etcd-3.5/etcd")),
    ];
    for size in [3, 5, 7] {
        let nodes = &mut nodes[..size];
        let config = lab.config(&founding(&Vec::from_iter(1..=size as u8)));
        let bare = Bare::founding(&*nodes);
        let mut commands = Vec::from_iter(nodes.iter().map(|node| bare.command(node)));
        let mut floor = Vec::new();
        let mut ours = [Vec::new(), Vec::new()];
        for _ in 0..75 {
            floor.push(seconds(|| {
                start_staggered(nodes, &mut commands, &tls);
                await_writes(nodes);
            }));
            wipe(nodes);
            for ((_, binary), times) in binaries.iter().zip(&mut ours) {
                times.push(seconds(|| {
                    for node in nodes.iter_mut() {
                        node.etcd_binary = binary.clone();
                        node.start(&config);
                    }
                    await_writes(nodes);
                }));
                wipe(nodes);
            }
        }
        let floor = median(&floor);
        for ((how, _), times) in binaries.iter().zip(&ours) {
            let typical = median(times);
            println!(
                "{size} founders, {how}: median {typical:.2} s, {:.2}x the floor of {floor:.2} s; slowest of 25 {:.1}x",
                typical / floor,
                slowest(&times[..25]) / floor
            );
        }
    }
}

/// Hosts that drop every packet.
fn silent(node: &Node, count: u8) -> Vec<u8> {
    let numbers = Vec::from_iter(100..100 + count);
    for number in &numbers {
        node.ip(&format!(
            "neigh replace 10.77.0.{number} lladdr 02:00:00:00:00:01 dev eth1"
        ));
    }
    numbers
}

fn joining(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let configs = [
        lab.config(&listing(&[1])),
        lab.config(&listing(&[silent(&nodes[1], 10), vec![1]].concat())),
    ];
    let mut command = Bare::founding(&nodes[..1]).command(&nodes[0]);
    nodes[0].spawn(command.arg("--snapshot-count=1000"));
    settle(&nodes[..1]);
    nodes[0].etcd.outgrow_log();
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..30 {
        times[round % 2].push(seconds(|| {
            nodes[1].start(&configs[round % 2]);
            await_writes(&nodes[1..2]);
        }));
        let member = nodes[1].member_id();
        eventually("the joiner is removed", || nodes[0].etcd.remove(member));
        nodes[1].wipe();
        // etcd derives a member ID from the URL and the current second, so wait for a new second.
        sleep(Duration::from_secs(1));
        await_writes(&nodes[..1]);
    }
    let [alone, behind] = times.each_ref().map(|times| median(times));
    println!(
        "joining a compacted log: median {alone:.2} s, slowest {:.2} s",
        slowest(&times[0])
    );
    println!(
        "the same behind ten silent candidates: median {behind:.2} s, {:.2}x",
        behind / alone
    );
}

/// Measures from the return of `ip addr add`, which is when the kernel has announced the address.
fn address(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let node = &mut nodes[0];
    let config = lab.config(&founding(&[1]));
    let mut times = Vec::new();
    for _ in 0..25 {
        node.remove_address();
        node.start(&config);
        node.waits_for("no-address", "");
        node.add_address();
        times.push(
            1000.0
                * seconds(|| {
                    spin(|| {
                        node.root
                            .join("run/quorumd/etcd.stat")
                            .metadata()
                            .is_ok_and(|file| file.len() > 0)
                    })
                }),
        );
        node.wipe();
    }
    println!(
        "address to certificates and etcd started: median {:.0} ms, slowest {:.0} ms",
        median(&times),
        slowest(&times)
    );
}

fn wiped(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let nodes = &mut nodes[..3];
    let config = lab.config(&founding(&[1, 2, 3]));
    let mut times = Vec::new();
    nodes.iter_mut().for_each(|node| node.start(&config));
    for index in (0..3).cycle().take(9) {
        settle(&*nodes);
        // etcd refuses changes for 5 s after a voter connects, and a real wipe comes later than
        // that.
        sleep(Duration::from_secs(6));
        nodes[index].wipe();
        times.push(seconds(|| {
            nodes[index].start(&config);
            await_writes(&nodes[index..=index]);
        }));
    }
    println!(
        "wiped node to voter: median {:.2} s, slowest {:.2} s",
        median(&times),
        slowest(&times)
    );
}

/// The wait between two members, for the agent and for the careful operator alike.
const SOAK_SECONDS: u64 = 3;

fn rolling(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let nodes = &mut nodes[..3];
    let mut floor = Vec::new();
    let mut ours = Vec::new();
    for _ in 0..5 {
        Bare::cluster(nodes);
        floor.push(longest_gap(nodes, restart_carefully));
        wipe(nodes);

        let with_flags = |flags: &str| {
            lab.config_with_flags(flags, &(founding(&[1, 2, 3]) + &soak(SOAK_SECONDS)))
        };
        let config = lab.file("config.yaml", with_flags(""));
        nodes.iter_mut().for_each(|node| node.start(&config));
        settle(&*nodes);
        ours.push(longest_gap(nodes, |nodes| {
            std::fs::write(&config, with_flags("snapshot-count: 100001")).unwrap();
            nodes.iter().for_each(|node| node.signal(Signal::HUP));
            eventually("the roll", || {
                ensure(nodes.iter().all(|node| node.has_flag("100001")), ())
            });
            for node in &*nodes {
                eventually("it takes a write", || node.etcd.put("probe", ""));
            }
            sleep(Duration::from_secs(SOAK_SECONDS));
        }));
        wipe(nodes);
    }
    println!(
        "longest gap between writes in a rolling restart: median {:.0} ms, {:.2}x a careful one of bare etcd ({:.0} ms)",
        median(&ours),
        median(&ours) / median(&floor),
        median(&floor)
    );
    println!("each round, in ms: {ours:.0?} and {floor:.0?}");
}

/// The longest time without an acknowledged write during the work, in milliseconds.
fn longest_gap(nodes: &mut [Node], work: impl FnOnce(&mut [Node])) -> f64 {
    // What follows a founding, such as the copy of the binary, is no part of a restart.
    sleep(Duration::from_secs(5));
    // Several writers for each member, since a write that meets a change of leader hangs until it
    // times out.
    let pulse = Pulse::start(&*nodes, 3, Duration::from_millis(25));
    work(nodes);
    1000.0 * pulse.longest_gap().as_secs_f64()
}

/// Restarts the followers first, and the leader once it has handed over.
fn restart_carefully(nodes: &mut [Node]) {
    let bare = Bare::founding(&*nodes);
    let members: Vec<u64> = nodes.iter().map(Node::member_id).collect();
    let [_, _, leader_id] = eventually("the leader", || nodes[0].etcd.ids());
    let leader = members
        .iter()
        .position(|member| *member == leader_id)
        .unwrap();
    let [first, second] = [(leader + 1) % 3, (leader + 2) % 3];
    for index in [first, second, leader] {
        let mut command = bare.command(&nodes[index]);
        if index == leader {
            let request = json!({"targetID": members[first].to_string()});
            nodes[leader]
                .etcd
                .call("maintenance/transfer-leadership", request)
                .unwrap();
        }
        nodes[index].end_agent(Signal::TERM);
        nodes[index].spawn(&mut command);
        eventually("it takes a write", || nodes[index].etcd.put("probe", ""));
        sleep(Duration::from_secs(SOAK_SECONDS));
    }
}

fn idle(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let nodes = &mut nodes[..3];
    let config = lab.config(&founding(&[1, 2, 3]));
    nodes.iter_mut().for_each(|node| node.start(&config));
    settle(&*nodes);
    println!("idle: {}", at_rest(nodes, 5));
}

/// What the busiest agent takes in half a minute, after a wait of so many seconds.
fn at_rest(nodes: &[Node], wait: u64) -> String {
    sleep(Duration::from_secs(wait));
    let before = Vec::from_iter(nodes.iter().map(Node::cpu_time));
    sleep(Duration::from_secs(30));
    let cpu = Vec::from_iter(
        nodes
            .iter()
            .zip(before)
            .map(|(node, before)| (node.cpu_time() - before) / 0.3),
    );
    format!(
        "{:.2}% of a core, peak {:.1} MiB",
        slowest(&cpu),
        slowest(&Vec::from_iter(nodes.iter().map(Node::peak_memory)))
    )
}

/// A joiner with many addresses and many candidates.
fn crowd(lab: &Arc<Lab>, nodes: &mut [Node]) {
    for (addresses, candidates) in [(100, 10), (1000, 100)] {
        Bare::cluster(&mut nodes[..1]);
        let batch: String = (0..addresses)
            .map(|index| {
                format!(
                    "addr replace 10.88.{}.{}/32 dev eth0\n",
                    index / 250,
                    index % 250 + 1
                )
            })
            .collect();
        run(nodes[6]
            .command("ip")
            .arg("-batch")
            .arg(lab.file("batch", batch)))
        .succeeds();
        let config = lab.config(&listing(&[silent(&nodes[6], candidates), vec![1]].concat()));
        let time = seconds(|| {
            nodes[6].start(&config);
            await_writes(&nodes[6..]);
        });
        let cpu = nodes[6].cpu_time();
        let memory = nodes[6].peak_memory();
        println!(
            "{addresses} addresses, {candidates} candidates: joined in {time:.2} s, with {cpu:.2} s of CPU and {memory:.1} MiB"
        );
        wipe(nodes);
    }
}
