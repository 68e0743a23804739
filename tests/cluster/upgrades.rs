//! `quorumd upgrade` and talosctl's, on hosts whose slots are files. `make image-test` has guests.

use std::{fs, path::Path, sync::Arc};

use lab::{
    Build, Bundle, Fault, HUB, Installation, Lab, Mock, Node, Operator, Ran, Signer, Slotted,
    Writer, ensure, eventually, founding, settle, soak,
};
use serde_json::Value;

use crate::in_lab;

/// Hosts that run the image 1, under a writer.
struct Fleet<const N: usize> {
    lab: Arc<Lab>,
    nodes: [Node; N],
    disks: [Slotted; N],
    signer: Signer,
    writer: Writer,
    members: Vec<u64>,
}

fn good(lab: &Lab, id: u64) -> Bundle {
    Bundle::new(id, Some(&lab.tool("etcd-3.5/etcd")))
}

fn slots(node: &Node) -> Value {
    node.until("has slots", |status| !status["slots"].is_null())["slots"].take()
}

fn image_of(node: &Node) -> u64 {
    u64::from_str_radix(slots(node)["running"]["id"].as_str().unwrap(), 16).unwrap()
}

impl<const N: usize> Fleet<N> {
    fn found(lab: &Arc<Lab>, numbers: [u8; N], soak_seconds: u64) -> Fleet<N> {
        let signer = Signer::new(lab);
        let config = lab.config(&(founding(&numbers) + &soak(soak_seconds) + &signer.trusted(1)));
        let mut nodes = lab.nodes(numbers);
        let disks = nodes
            .each_mut()
            .map(|node| Slotted::new(node, &good(lab, 1), &config));
        settle(&nodes);
        let fleet = Fleet {
            lab: lab.clone(),
            writer: Writer::start(&nodes),
            members: nodes[0].etcd.member_ids(),
            nodes,
            disks,
            signer,
        };
        fleet.writer.await_more();
        fleet.is_whole();
        fleet
    }

    fn with_etcd(&self, id: u64, build: Build) -> Bundle {
        let installation = Installation::on(&mut self.lab.nodes([100 + id as u8]));
        installation.install("other", build);
        Bundle::new(id, Some(&installation.path))
    }

    fn upgrade(&mut self, bundle: &Path) -> (Ran, Vec<String>) {
        let words = format!("upgrade {}", bundle.display());
        let mut command = Operator::at(&self.nodes[0]).command(&words);
        Slotted::run(&self.disks, &mut self.nodes, &mut command)
    }

    fn upgrade_to(&mut self, bundle: &Bundle) -> (Ran, Vec<String>) {
        self.upgrade(&self.signer.sign(bundle.unsigned()))
    }

    fn talosctl(&mut self, words: &str) -> Ran {
        let address = self.nodes[0].address().to_string();
        let mut command = self.lab.talosctl("os:admin");
        command.args(["-e", &address, "-n", &address]);
        Slotted::run(&self.disks, &mut self.nodes, command.args(words.split(' '))).0
    }

    /// For a reboot that no command waits for. It counts the boots of all hosts.
    fn await_boots(&mut self, count: usize) {
        eventually("a host reboots", || {
            Slotted::tend(&self.disks, &mut self.nodes);
            ensure(self.boots() == count, self.boots())
        });
    }

    fn boots(&self) -> usize {
        self.disks.iter().map(Slotted::boots).sum()
    }

    fn images(&self) -> [u64; N] {
        self.nodes.each_ref().map(image_of)
    }

    #[track_caller]
    fn is_whole(&self) {
        let operator = Operator::at(&self.nodes[0]);
        operator.run("health --wait 120s").succeeds();
        assert_eq!(self.nodes[0].etcd.member_ids(), self.members);
        self.writer.check(&self.nodes);
    }
}

#[test]
fn an_upgrade_stops_at_a_node_that_falls_back_and_goes_on_when_run_again() {
    in_lab(|lab| {
        let mut fleet = Fleet::found(lab, [1, 2, 3], 1);
        for (bundle, reason, reboots) in [
            (Bundle::new(2, None), "could not load its kernel", 1),
            (
                fleet.with_etcd(3, Build::DiesAtOnce),
                Installation::PANIC,
                2,
            ),
            (fleet.with_etcd(4, Build::NeverServes), "did not serve", 2),
        ] {
            let (ran, rebooted) = fleet.upgrade_to(&bundle);
            ran.fails_with(reason);
            assert_eq!(rebooted, vec![rebooted[0].clone(); reboots]);
            assert_eq!(fleet.images(), [1, 1, 1]);
            let node = fleet.nodes.iter().find(|it| it.hostname == rebooted[0]);
            node.unwrap().warns(reason);
            fleet.is_whole();
        }

        // The command is killed while the first node is on its way.
        let bundle = fleet.signer.sign(good(lab, 5).unsigned());
        let words = format!("upgrade {}", bundle.display());
        let operator = Operator::at(&fleet.nodes[0]);
        let mut job = operator.command(&words).spawn().unwrap();
        fleet.await_boots(fleet.boots() + 1);
        job.kill().and_then(|()| job.wait()).unwrap();
        assert_eq!(fleet.images().iter().filter(|id| **id == 5).count(), 1);
        let leader = eventually("a leader", || {
            let leads = |node: &&Node| node.etcd.ids().is_ok_and(|[_, own, it]| own == it);
            let leader = fleet.nodes.iter().find(leads).ok_or_else(String::new)?;
            Ok(leader.hostname.clone())
        });

        let (ran, rebooted) = fleet.upgrade(&bundle);
        ran.succeeds();
        assert_eq!((rebooted.len(), rebooted.last()), (2, Some(&leader)));
        assert_eq!(fleet.images(), [5, 5, 5]);
        for (node, disk) in fleet.nodes.iter().zip(&fleet.disks) {
            assert_eq!(disk.partitions.variable("good"), "b");
            assert_eq!(disk.partitions.read("watchdog"), b"V");
            assert!(slots(node)["fellBack"].is_null());
        }
        fleet.is_whole();

        let (ran, rebooted) = fleet.upgrade(&bundle);
        ran.succeeds();
        assert!(rebooted.is_empty());
    });
}

#[test]
fn a_bad_bundle_is_refused_before_the_idle_slot_is_touched() {
    in_lab(|lab| {
        let mut fleet = Fleet::found(lab, [1], 1);
        fleet.upgrade_to(&good(lab, 2)).0.succeeds();
        let partitions =
            |fleet: &Fleet<1>| ["boot", "a", "b"].map(|name| fleet.disks[0].partitions.read(name));
        let before = partitions(&fleet);

        let next = good(lab, 3);
        let signed = |bundle: Bundle| fs::read(fleet.signer.sign(bundle.unsigned())).unwrap();
        let whole = signed(next.clone());
        let flipped = |at: usize| {
            let mut bytes = whole.clone();
            bytes[at] ^= 1;
            bytes
        };
        let version_at = whole.windows(5).position(|it| it == b"lab-3").unwrap();
        let too_large = Bundle {
            root_bytes: 4 << 20,
            ..next.clone()
        };
        let foreign = fs::read(Signer::new(lab).sign(next.unsigned())).unwrap();
        let cases = [
            (next.unsigned(), "not signed"),
            (foreign, "no key in upgrades.trustedKeys"),
            (flipped(version_at), "no key in upgrades.trustedKeys"),
            (flipped(whole.len() / 2), "damaged"),
            (whole[..whole.len() / 2].to_vec(), "cut short"),
            ([whole.clone(), vec![0; 1 << 20]].concat(), "longer than"),
            (Vec::new(), "not a bundle"),
            (b"<html>".to_vec(), "not a bundle"),
            (signed(too_large), "a slot holds 4.0 MiB"),
            (
                signed(next.clone().with("architecture", "mips")),
                "for mips",
            ),
            (signed(next.clone().with("layout", 3)), "layout 3"),
            (signed(next.clone().with("etcd", "3.4.23")), "downgrade"),
            (signed(next.clone().with("etcd", "3.7.0")), "skip a minor"),
            (
                signed(next.clone().with("stateFormat", 0)),
                "up to format 0",
            ),
        ];

        // talosctl makes no check of its own, so it shows what the node does.
        let bodies = cases.clone().map(|(bytes, _)| bytes);
        let served = whole.clone();
        let server = Mock::start(8080, None, move |request| {
            match request.line.trim_start_matches("GET /").parse::<usize>() {
                Ok(number) => (200, bodies[number].clone()),
                Err(_) => (200, served.clone()),
            }
        });
        for (number, (bytes, reason)) in cases.iter().enumerate() {
            fleet.upgrade(&lab.file("bad", bytes)).0.fails_with(reason);
            let words = format!("upgrade --wait=false --image http://{HUB}:8080/{number}");
            fleet.talosctl(&words).fails_with(reason);
        }
        let url = format!("http://{HUB}:8080/hush-hush");
        for (fault, reason) in [
            (Fault::Truncated, "cannot download"),
            (Fault::Status(404, ""), "404"),
        ] {
            server.fail("", fault);
            let by_talosctl = fleet.talosctl(&format!("upgrade --wait=false --image {url}"));
            for ran in [fleet.upgrade(Path::new(&url)).0, by_talosctl] {
                assert!(!ran.stderr.contains("hush"), "{ran:?}");
                ran.fails_with(reason);
            }
        }
        server.mend();
        fleet
            .talosctl("upgrade --wait=false")
            .fails_with("URL of a bundle");
        let dry_run = Operator::at(&fleet.nodes[0]).run(&format!("upgrade {url} --dry-run"));
        assert!(dry_run.succeeds().contains("0000000000000003"));
        assert!(partitions(&fleet) == before);

        fleet.upgrade(Path::new(&url)).0.succeeds();
        assert_eq!(fleet.images(), [3]);
    });
}

#[test]
fn talosctl_upgrades_and_rolls_back_one_node_and_is_told_of_a_fall_back() {
    in_lab(|lab| {
        let boot_id = lab.file("boot-id", "0");
        let kernel_file = Path::new("/proc/sys/kernel/random/boot_id");
        lab::mount(&format!("--bind {}", boot_id.display()), kernel_file);
        let mut fleet = Fleet::found(lab, [1], 1);
        fleet
            .talosctl("rollback")
            .fails_with("no image that has served");

        let bundles = [fleet.with_etcd(2, Build::DiesAtOnce), good(lab, 3)];
        let bodies = bundles.map(|it| fs::read(fleet.signer.sign(it.unsigned())).unwrap());
        let _server = Mock::start(8080, None, move |request| {
            // talosctl has read the boot ID by now, and waits for another.
            fs::write(&boot_id, &request.line).unwrap();
            (
                200,
                bodies[usize::from(request.line.ends_with("good"))].clone(),
            )
        });
        let upgrade = |name: &str| format!("upgrade --image http://{HUB}:8080/{name}");
        fleet
            .talosctl(&upgrade("bad"))
            .fails_with(Installation::PANIC);
        fleet.is_whole();
        fleet
            .talosctl("rollback")
            .fails_with("no image that has served");

        assert_eq!(fleet.disks[0].partitions.variable("awaited"), "");

        fleet.talosctl(&upgrade("good")).succeeds();
        assert_eq!(fleet.images(), [3]);
        assert_eq!(fleet.disks[0].partitions.variable("good"), "b");

        let boots = fleet.disks[0].boots();
        fleet.talosctl("rollback").succeeds();
        fleet.await_boots(boots + 1);
        fleet.is_whole();
        assert_eq!(fleet.images(), [1]);
        assert_eq!(fleet.disks[0].partitions.variable("good"), "a");
    });
}

#[test]
fn a_trial_takes_no_bundle_and_no_config_and_a_power_cut_ends_it() {
    in_lab(|lab| {
        let mut fleet = Fleet::found(lab, [1], 3600);
        let bundle = fs::read(fleet.signer.sign(good(lab, 2).unsigned())).unwrap();
        let _server = Mock::start(8080, None, move |_| (200, bundle.clone()));
        let upgrade = format!("upgrade --wait=false --image http://{HUB}:8080/");
        fleet.talosctl(&upgrade).succeeds();
        fleet.await_boots(2);
        fleet.nodes[0].finds_cluster("on-trial");

        let good_slot = fleet.disks[0].partitions.read("a");
        fleet.talosctl(&upgrade).fails_with("only good one");
        assert!(fleet.disks[0].partitions.read("a") == good_slot);
        let config = lab.config(&founding(&[1]));
        let apply = format!("apply-config -f {}", config.display());
        fleet.talosctl(&apply).fails_with("image is on trial");

        fleet.disks[0].reset(&mut fleet.nodes[0]);
        fleet.nodes[0].warns("gave no verdict");

        fleet.talosctl(&upgrade).succeeds();
        fleet.await_boots(4);
        fleet.nodes[0].finds_cluster("on-trial");
        fleet.talosctl("rollback").succeeds();
        fleet.await_boots(5);
        fleet.nodes[0].warns("an operator rolled it back");
        assert_eq!(fleet.images(), [1]);
        fleet.is_whole();
    });
}

#[test]
fn a_rollback_is_refused_once_the_clusters_version_has_risen() {
    in_lab(|lab| {
        let signer = Signer::new(lab);
        let config = lab.config(&(founding(&[1]) + &soak(1) + &signer.trusted(60)));
        let mut nodes = lab.nodes([1]);
        let old = Bundle::new(1, Some(&lab.tool("etcd-3.4/etcd"))).with("etcd", "3.4.23");
        let disks = [Slotted::new(&mut nodes[0], &old, &config)];
        nodes[0].knows_cluster_release(4);

        let words = format!("upgrade {}", signer.sign(good(lab, 2).unsigned()).display());
        let mut command = Operator::at(&nodes[0]).command(&words);
        Slotted::run(&disks, &mut nodes, &mut command).0.succeeds();
        nodes[0].knows_cluster_release(5);
        nodes[0].talosctl("rollback").fails_with("downgrade");
        assert_eq!(disks[0].partitions.variable("trial"), "");
    });
}

#[test]
fn a_machine_without_slots_says_how_it_is_upgraded() {
    in_lab(|lab| {
        let signer = Signer::new(lab);
        let config = lab.config(&(founding(&[1]) + &signer.trusted(60)));
        let words = format!("upgrade {}", signer.sign(good(lab, 2).unsigned()).display());
        let [mut node] = lab.nodes([1]);
        let mut is_told = |cmdline: Option<&str>, advice: &str| {
            node.power_cut();
            if let Some(cmdline) = cmdline {
                node.put("dev/quorumd/disk", "");
                node.put("proc/cmdline", cmdline);
            }
            node.start(&config);
            node.reaches("voter");
            node.cli(&words).fails_with(advice);
            node.talosctl("rollback").fails_with(advice);
        };
        is_told(None, "package manager");
        is_told(Some("quiet"), "by what it boots");
        is_told(Some("quorumd.slot=a"), "quorumd convert");
        node.warns("quorumd convert");
    });
}
