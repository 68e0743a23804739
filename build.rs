//! Generates the protobuf messages. protox stands in for protoc, so the build needs only Rust and a C compiler.

use std::{error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = fs::read_dir("proto")?
        .map(|entry| entry.map(|it| it.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.sort();
    Ok(prost_build::Config::new().compile_fds(protox::compile(files, ["proto"])?)?)
}
