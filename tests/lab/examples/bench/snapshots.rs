//! What saving and restoring a large database costs.

use std::{
    process::{Command, Stdio},
    sync::Arc,
    thread::sleep,
    time::Duration,
};

use lab::{AgeKey, Lab, Node, S3, SUBNET, eventually, founding, run};
use rustix::process::Signal;

use crate::{median, seconds, spin};

/// The scheduled snapshot of a database of 1 GiB, from its first byte to its name, in each encoding.
pub fn encodings(lab: &Arc<Lab>, nodes: &mut [Node]) {
    const ROUNDS: usize = 5;
    let node = &mut nodes[0];
    let recipients = format!("recipients: [{}]", AgeKey::new(lab).recipient);
    let encodings = [
        ("plain", String::new()),
        ("encrypted", recipients.clone()),
        ("compressed", "compression: zstd".to_owned()),
        ("both", format!("compression: zstd, {recipients}")),
    ];
    let with = |settings: &str| lab.config(&format!("{}snapshots: {{{settings}}}", founding(&[1])));
    let config = with("every: never");
    node.start(&config);
    let reload = |settings: &str| {
        std::fs::rename(with(settings), &config).unwrap();
        node.signal(Signal::HUP);
    };
    fill_as_kubernetes_does(node);
    let database = eventually("its size", || node.etcd.size()) >> 20;

    let folder = node.root.join("var/lib/quorumd/snapshots");
    let mut times = encodings.each_ref().map(|_| Vec::new());
    let mut sizes = [0; 4];
    for _ in 0..ROUNDS {
        for (index, (_, encoding)) in encodings.iter().enumerate() {
            reload(&format!("every: 20s, {encoding}"));
            spin(|| !node.snapshots().is_empty());
            reload("every: never");
            let is_done = || node.snapshots().iter().all(|name| !name.ends_with(".part"));
            times[index].push(seconds(|| spin(is_done)));
            node.until("is done", |status| status["snapshots"]["local"].is_null());
            sizes[index] = folder.join(&node.snapshots()[0]).metadata().unwrap().len() >> 20;
            std::fs::remove_dir_all(&folder).unwrap();
        }
    }
    for (index, (name, _)) in encodings.iter().enumerate() {
        let time = median(&times[index]);
        let ratio = time / median(&times[0]);
        println!(
            "{database} MiB, {name}: median {time:.1} s, {ratio:.2}x, {} MiB; {:.1?}",
            sizes[index], times[index]
        );
    }

    let store = S3::start(lab);
    reload(&format!(
        "every: 2m, {}, s3: {}",
        encodings[3].1,
        store.settings("a/", "")
    ));
    spin(|| {
        sleep(Duration::from_millis(500));
        node.status()
            .is_ok_and(|status| status["snapshots"]["s3"]["newest"].is_string())
    });
    println!(
        "with an upload too, the agent peaks at {:.1} MiB",
        node.peak_memory()
    );
}

/// Objects of which a fifth is random, as keys and IDs are, and the rest repeats.
fn fill_as_kubernetes_does(node: &Node) {
    for number in 0..1024 {
        let mut value = String::new();
        while value.len() < 1_000_000 {
            let random = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(40));
            value += &format!(
                r#"{{"kind":"Pod","metadata":{{"uid":"{random}","namespace":"default","labels":{{"app":"web"}}}},"spec":{{"restartPolicy":"Always","dnsPolicy":"ClusterFirst","priority":0}}}}"#
            );
        }
        eventually("a write", || {
            node.etcd.put(&format!("object/{number}"), &value)
        });
    }
}

/// A snapshot to disk, up to S3 and back, and a recovery from it.
pub fn database(lab: &Arc<Lab>, nodes: &mut [Node]) {
    let store = S3::start(lab);
    let node = &mut nodes[0];
    for mebibytes in [100, 1000] {
        let config = |every: &str| {
            let snapshots = format!(
                "snapshots: {{every: {every}, s3: {}}}",
                store.settings(&format!("{mebibytes}/"), "")
            );
            lab.file(
                "config.yaml",
                lab.config_text(
                    &format!("advertisedSubnets: [{SUBNET}]"),
                    &(founding(&[1]) + &snapshots),
                ),
            )
        };
        let path = config("never");
        node.start(&path);
        (0..mebibytes).for_each(|number| eventually("ballast", || node.etcd.add_ballast(number)));
        let size = eventually("its size", || node.etcd.size()) >> 20;
        let copy = lab.dir.join("copy.db").display().to_string();
        let saving = seconds(|| _ = node.cli(&format!("snapshot {copy}")).succeeds());

        std::fs::rename(config("1m"), &path).unwrap();
        node.signal(Signal::HUP);
        let newest = || {
            node.status().ok().and_then(|status| {
                status["snapshots"]["s3"]["newest"]
                    .as_str()
                    .map(str::to_owned)
            })
        };
        let name = lab::within(Duration::from_secs(600), || {
            newest().ok_or_else(String::new)
        })
        .unwrap();
        let backing_up = node.peak_memory();

        node.wipe();
        node.start(&config("never"));
        node.waits_for("snapshot-exists", "");
        let recovering = seconds(|| {
            _ = node
                .cli(&format!(
                    "recover --yes --from s3://backups/{mebibytes}/{name}"
                ))
                .succeeds()
        });
        let peak = backing_up.max(node.peak_memory());
        println!(
            "a {size} MiB database: saved in {saving:.1} s, recovered from S3 in {recovering:.1} s, peak {peak:.1} MiB"
        );
        node.wipe();
    }
    packed(lab, node, &store);
}

/// Restores one snapshot of 1 GiB, plain and packed by the usual tools. From S3 the agent unpacks
/// it, and from a file the command does.
fn packed(lab: &Lab, node: &mut Node, store: &S3) {
    node.start(&lab.config(&founding(&[1])));
    (0..1000).for_each(|number| eventually("ballast", || node.etcd.add_ballast(number)));
    let plain = lab.dir.join("backup");
    node.cli(&format!("snapshot {}", plain.display()))
        .succeeds();
    let pack = "gzip -k backup && zstd -q backup && python3 -m zipfile -c backup.zip backup";
    run(Command::new("sh").current_dir(&lab.dir).args(["-c", pack])).succeeds();

    let s3 = store.settings("unused/", "");
    let config = lab.config(&format!("snapshots: {{every: never, s3: {s3}}}"));
    for name in ["backup", "backup.gz", "backup.zst", "backup.zip"] {
        let file = lab.dir.join(name);
        store.put_file(name, &file);
        let mut recover = |from: &str| {
            node.wipe();
            node.start(&config);
            node.waits_for("needs-bootstrap", "");
            let mut command = Command::new(&lab.quorumd);
            command.args(["recover", "--yes", "--from", from, "--root"]);
            let command_peak = peak_memory_of(command.arg(&node.root));
            (node.peak_memory(), command_peak)
        };
        let (agent, _) = recover(&format!("s3://backups/{name}"));
        let (_, command) = recover(&file.display().to_string());
        println!("{name}: the agent peaks at {agent:.1} MiB, the command at {command:.1} MiB");
    }
}

/// Runs a command, which has to succeed.
fn peak_memory_of(command: &mut Command) -> f64 {
    let mut child = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut peak = 0.0;
    while let Some(so_far) = lab::peak_memory(child.id()) {
        peak = so_far;
        sleep(Duration::from_millis(20));
    }
    assert!(child.wait().unwrap().success());
    peak
}
