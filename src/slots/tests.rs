//! The boot disk on plain files, in the states that a power cut or damage can leave.

use std::{fs, os::unix::net::UnixListener, sync::Arc, thread, time::Duration};

use futures_util::{StreamExt, stream};
use lab::Partitions;
use tempfile::TempDir;

use super::{BootDisk, SlotError, serve, slot};
use crate::{
    bundle::{self, Bundle, Source},
    model::{Boot, Moment, Stored, Token},
    paths::Paths,
    pki::SigningKey,
    plan::SlotStep,
};

const ARM: SlotStep = SlotStep::Arm {
    image: Token(2),
    limit: Duration::from_secs(100),
};

struct Machine {
    root: TempDir,
    partitions: Partitions,
    key: SigningKey,
}

fn image(id: u64) -> lab::Bundle {
    lab::Bundle::new(id, Some("etcd".as_ref()))
}

impl Machine {
    fn new() -> Machine {
        let root = tempfile::tempdir().unwrap();
        let paths = Paths::new(root.path());
        fs::create_dir_all(paths.state()).unwrap();
        fs::create_dir(root.path().join("proc")).unwrap();
        fs::write(paths.uptime(), "30.25 1.00\n").unwrap();
        fs::create_dir_all(paths.run()).unwrap();
        let listener = UnixListener::bind(paths.run().join("slots.sock")).unwrap();
        let served = paths.clone();
        thread::spawn(move || serve(&listener, &served));
        Machine {
            partitions: Partitions::new(&paths.boot_devices(), &image(1).slot(), ""),
            key: SigningKey::parse(SigningKey::generate().unwrap().as_bytes()).unwrap(),
            root,
        }
    }

    /// Runs GRUB, and then an agent.
    fn boot(&self) -> Arc<BootDisk> {
        let (_, cmdline) = self.partitions.boot().unwrap();
        fs::write(Paths::new(self.root.path()).cmdline(), cmdline).unwrap();
        self.restart_agent()
    }

    fn restart_agent(&self) -> Arc<BootDisk> {
        BootDisk::open(&Paths::new(self.root.path())).unwrap()
    }

    async fn signed(&self, id: u64) -> Source {
        let path = self.root.path().join("bundle");
        fs::write(&path, image(id).unsigned()).unwrap();
        bundle::sign(&path, &self.key).await.unwrap();
        Source::File(path)
    }

    async fn write(&self, disk: &BootDisk, id: u64) -> Result<(), SlotError> {
        let pieces = self.signed(id).await.open(&Default::default()).await?;
        disk.write(Bundle::read(pieces).await?, &[self.key.public()])
            .await
    }

    async fn on_trial(&self) -> Arc<BootDisk> {
        let disk = self.boot();
        self.write(&disk, 2).await.unwrap();
        disk.carry_out(&ARM).unwrap();
        self.boot()
    }
}

fn boot_of(disk: &BootDisk) -> Boot {
    disk.observe(Moment::default()).boot
}

fn reason_of(disk: &BootDisk) -> String {
    disk.status().fell_back.unwrap().reason
}

#[tokio::test]
async fn no_slot_is_written_from_the_arming_of_a_trial_until_it_has_passed() {
    let machine = Machine::new();
    let disk = machine.boot();
    machine.write(&disk, 2).await.unwrap();
    disk.carry_out(&ARM).unwrap();
    assert!(matches!(
        machine.write(&disk, 3).await,
        Err(SlotError::InUse)
    ));

    let disk = machine.boot();
    assert!(matches!(
        machine.write(&disk, 3).await,
        Err(SlotError::InUse)
    ));
    disk.carry_out(&SlotStep::Confirm).unwrap();
    assert_eq!(disk.previous().unwrap(), Token(1));

    machine.write(&disk, 3).await.unwrap();
    assert!(matches!(disk.previous(), Err(SlotError::NoPrevious)));
    assert_eq!(machine.boot().status().running.id, Token(2));
}

#[tokio::test]
async fn a_restart_of_the_agent_neither_prolongs_a_trial_nor_forgets_its_verdict() {
    let machine = Machine::new();
    let disk = machine.on_trial().await;
    let deadline = boot_of(&disk).deadline().unwrap();
    assert!(deadline.0 <= Duration::from_secs(70));

    disk.carry_out(&SlotStep::Reject("why".to_owned())).unwrap();
    let restarted = boot_of(&machine.restart_agent());
    assert!(matches!(restarted, Boot::Rejected { .. }));
    assert!(!machine.partitions.0.join("watchdog").exists());
    assert_eq!(reason_of(&machine.boot()), "why");
}

#[tokio::test]
async fn the_next_agent_stops_the_watchdog_of_a_slot_that_was_just_confirmed() {
    let machine = Machine::new();
    machine.on_trial().await;
    machine.partitions.set_environment("good=b\n");
    assert_eq!(boot_of(&machine.restart_agent()), Boot::Good);
    assert_eq!(machine.partitions.read("watchdog"), b"V");
}

#[tokio::test]
async fn a_slot_that_boots_because_the_good_one_cannot_becomes_the_good_one() {
    let machine = Machine::new();
    machine.write(&machine.boot(), 2).await.unwrap();
    machine.partitions.write("a", 0, &[0; 4096]);
    let disk = machine.boot();
    assert_eq!(machine.partitions.variable("good"), "b");
    assert!(reason_of(&disk).contains("could not load"));
}

#[tokio::test]
async fn a_slot_that_reads_back_wrong_holds_no_image() {
    let machine = Machine::new();
    machine.write(&machine.boot(), 2).await.unwrap();
    let pieces = machine.signed(3).await.open(&Default::default()).await;
    let manifest = Bundle::read(pieces.unwrap())
        .await
        .unwrap()
        .head
        .unverified()
        .unwrap();

    let other_content = fs::File::open(machine.partitions.0.join("a")).unwrap();
    let path = machine.partitions.0.join("b");
    let written = slot::write(&path, &other_content, manifest.size, &manifest.sha256);
    assert!(matches!(written, Err(SlotError::ReadBack)));
    assert!(machine.boot().status().idle.is_none());
}

#[tokio::test]
async fn a_bundle_may_come_in_pieces_of_any_size_and_no_cut_of_it_passes() {
    let small = lab::Bundle {
        root_bytes: 20_000,
        ..image(2)
    };
    let bytes = small.unsigned();
    let unpack = async |bytes: &[u8], size: usize| {
        let pieces = Vec::from_iter(bytes.chunks(size).map(|it| Ok(it.to_vec().into())));
        let bundle = Bundle::read(stream::iter(pieces).boxed()).await?;
        let manifest = bundle.head.unverified()?;
        let mut content = Vec::new();
        bundle
            .unpack(&manifest, &mut content)
            .await
            .map(|()| content)
    };
    for size in [1, 511, 512, 16 << 10, bytes.len()] {
        assert_eq!(
            unpack(&bytes, size).await.unwrap().len(),
            small.slot().len()
        );
    }
    // The last two blocks are tar's own zeros.
    for length in (0..bytes.len() - 1024).step_by(97) {
        assert!(unpack(&bytes[..length], 4096).await.is_err(), "{length}");
    }
}

#[test]
fn the_image_claims_the_state_format_that_its_agent_reads() {
    let line = format!("\nSTATE_FORMAT={}\n", Stored::NEWEST_FORMAT);
    assert!(include_str!("../../image/bundle").contains(&line));
}
