use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

/// Where everything lives, below `--root`.
#[derive(Clone, Debug)]
pub struct Paths {
    root: PathBuf,
}

impl Paths {
    pub fn new(root: &Path) -> Paths {
        Paths { root: std::path::absolute(root).unwrap_or_else(|_| root.to_owned()) }
    }

    pub fn etcd_data(&self) -> PathBuf {
        self.root.join("var/lib/etcd")
    }

    pub fn etcd_log(&self) -> PathBuf {
        self.root.join("var/log/quorumd/etcd.log")
    }

    pub fn state(&self) -> PathBuf {
        self.root.join("var/lib/quorumd")
    }

    pub fn set_aside(&self) -> PathBuf {
        self.state().join("set-aside")
    }

    /// Used in place of `set_aside` when etcd has a file system of its own.
    pub fn set_aside_in_data(&self) -> PathBuf {
        self.etcd_data().join("set-aside")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.state().join("snapshots")
    }

    pub fn state_file(&self) -> PathBuf {
        self.state().join("state.json")
    }

    pub fn stored_config(&self) -> PathBuf {
        self.state().join("config.yaml")
    }

    pub fn run(&self) -> PathBuf {
        self.root.join("run/quorumd")
    }

    pub fn pki(&self) -> PathBuf {
        self.run().join("pki")
    }

    pub fn endpoints(&self) -> PathBuf {
        self.run().join("endpoints")
    }

    pub fn socket(&self) -> PathBuf {
        self.run().join("agent.sock")
    }

    /// A socket's address holds only 107 bytes. This one is short whatever the root, while the directory stays open.
    pub fn short_socket(&self) -> io::Result<(File, PathBuf)> {
        let directory = File::open(self.run())?;
        let path = format!("/proc/self/fd/{}/agent.sock", directory.as_raw_fd());
        Ok((directory, path.into()))
    }
}
