//! What can happen to a host's disk and processes, short of a power cut.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
    process::Command,
    sync::{Arc, Weak},
    thread::{self, sleep},
    time::Duration,
};

use rustix::{
    fs::statvfs,
    process::{Pid, Signal, kill_process},
};

use crate::{Node, ensure, eventually, ip, mount, processes::etcd_in, run};

const DISK_SIZE: &str = "size=8g";

/// Kills each etcd that starts on a host, for as long as this lives.
pub struct CrashLoop {
    _alive: Arc<()>,
}

impl Node {
    pub fn data_path(&self, below_member: &str) -> PathBuf {
        self.root.join("var/lib/etcd/member").join(below_member)
    }

    /// Overwrites every page of the database but the first two, which name its root.
    pub fn ruin_database(&self) {
        const KEPT: u64 = 2 * 4096;

        let database = File::options()
            .write(true)
            .open(self.data_path("snap/db"))
            .unwrap();
        let length = database.metadata().unwrap().len() - KEPT;
        database
            .write_all_at(&vec![0xa5; length as usize], KEPT)
            .unwrap();
    }

    /// Copies the data as a power cut would leave it, while etcd goes on.
    pub fn save_data(&self) {
        let pid = self.freeze_etcd();
        let mut copy = Command::new("cp");
        copy.args(["-a", "--sparse=always"]);
        run(copy.arg(self.data_path("")).arg(self.saved_data())).succeeds();
        if let Some(pid) = pid {
            kill_process(pid, Signal::CONT).unwrap();
        }
    }

    /// Puts the saved data back in place. The host has to be off.
    pub fn roll_back(&self) {
        fs::remove_dir_all(self.data_path("")).unwrap();
        fs::rename(self.saved_data(), self.data_path("")).unwrap();
    }

    fn saved_data(&self) -> PathBuf {
        self.root.join("var/lib/saved")
    }

    pub fn freeze_etcd(&self) -> Option<Pid> {
        let pid = self.etcd_pid()?;
        kill_process(pid, Signal::STOP).ok().map(|()| pid)
    }

    /// Each etcd is killed about `life` after it starts.
    pub fn crash_in_a_loop(&self, life: Duration) -> CrashLoop {
        let alive = Arc::new(());
        let watched: Weak<()> = Arc::downgrade(&alive);
        let netns = self.netns.clone();
        thread::spawn(move || {
            while watched.strong_count() > 0 {
                let found = etcd_in(&netns);
                sleep(life);
                if let Some(pid) = found
                    && watched.strong_count() > 0
                {
                    kill_process(pid, Signal::KILL).ok();
                }
            }
        });
        CrashLoop { _alive: alive }
    }

    /// Gives the host a `/var` of its own, in memory, so that it can be filled.
    pub fn mount_disk(&self) {
        let var = self.root.join("var");
        fs::create_dir(&var).unwrap();
        mount(&format!("-t tmpfs -o {DISK_SIZE},mode=755 tmpfs"), &var);
    }

    /// Shrinks the host's own disk until only so many bytes are free.
    pub fn fill_disk(&self, free: u64) {
        let var = self.root.join("var");
        // The kernel refuses if the files have grown meanwhile.
        eventually("the disk is full", || {
            let disk = statvfs(&var).unwrap();
            let used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize;
            // A size of zero would mean no limit.
            let options = format!("remount,size={}", (used + free).max(1));
            let ran = run(Command::new("mount")
                .args(["--no-mtab", "-o", &options])
                .arg(&var));
            ensure(ran.ok, ran)
        });
    }

    pub fn free_disk(&self) {
        mount(&format!("-o remount,{DISK_SIZE}"), &self.root.join("var"));
    }

    /// The bridge drops what the host's link sends or is sent above this size, and tells nobody.
    pub fn limit_path(&self, mtu: u32) {
        ip(&format!("link set {}eth1 mtu {mtu}", self.netns));
    }

    /// Makes the host send single packets, as a real link does, and not whole bursts.
    pub fn send_single_packets(&self) {
        self.ip("link set eth1 gso_max_segs 1");
    }
}
