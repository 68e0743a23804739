//! The messages that `build.rs` generates from `proto/`.

pub mod etcd {
    include!(concat!(env!("OUT_DIR"), "/etcdserverpb.rs"));
}

pub mod quorumd {
    include!(concat!(env!("OUT_DIR"), "/quorumd.v1.rs"));

    pub const STATUS: &str = "/quorumd.v1.Agent/Status";
    pub const BOOTSTRAP: &str = "/quorumd.v1.Agent/Bootstrap";
    pub const LEAVE: &str = "/quorumd.v1.Agent/Leave";
    pub const REBOOT: &str = "/quorumd.v1.Agent/Reboot";
    pub const SNAPSHOT: &str = "/quorumd.v1.Agent/Snapshot";
    pub const LIST_SNAPSHOTS: &str = "/quorumd.v1.Agent/ListSnapshots";
    pub const RECOVER: &str = "/quorumd.v1.Agent/Recover";
    pub const SUPPORT: &str = "/quorumd.v1.Agent/Support";
    pub const DESCRIBE: &str = "/quorumd.v1.Peer/Describe";
}

pub mod machine {
    include!(concat!(env!("OUT_DIR"), "/machine.rs"));

    pub const ETCD_RECOVER: &str = "/machine.MachineService/EtcdRecover";
}

pub mod storage {
    include!(concat!(env!("OUT_DIR"), "/storage.rs"));
}
