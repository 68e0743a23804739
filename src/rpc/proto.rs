//! The messages and the clients that `build.rs` generates from `proto/`.

pub mod etcd {
    include!(concat!(env!("OUT_DIR"), "/etcdserverpb.rs"));
}

pub mod quorumd {
    include!(concat!(env!("OUT_DIR"), "/quorumd.v1.rs"));
}

pub mod machine {
    include!(concat!(env!("OUT_DIR"), "/machine.rs"));
}

pub mod storage {
    include!(concat!(env!("OUT_DIR"), "/storage.rs"));
}
