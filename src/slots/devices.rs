//! The only code that opens the boot disk's partitions while a node runs. It is `quorumd
//! serve-slots`, in a unit of its own, and the agent asks it over a socket.
//!
//! A request is a line of JSON, and so is its reply. No request can change the slot that is running,
//! or the kernel's arguments.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::{
        fs::FileExt,
        net::{UnixListener, UnixStream},
    },
    path::Path,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    SlotError,
    environment::{self, Name},
    slot,
};
use crate::{
    bundle::Manifest,
    disk::At,
    paths::{self, Paths},
    platform::Cmdline,
};

/// In the boot partition: GRUB's environment block, after the header of the tar that holds it.
const ENVIRONMENT_AT: u64 = 512;
/// And why the agent on trial gave up, as text that is padded with zeros.
const NOTE_AT: u64 = 8192;
const NOTE_SIZE: usize = 4096;
const MAX_LINE: u64 = 128 << 10;
const SOCKET: &str = "slots.sock";

#[derive(Serialize, Deserialize)]
enum Request {
    Look,
    StoreEnvironment(Vec<u8>),
    StoreNote(String),
    /// The content follows the request.
    WriteIdle {
        size: u64,
        sha256: String,
    },
}

/// What the disk holds.
#[derive(Serialize, Deserialize)]
pub struct Sight {
    pub environment: Vec<u8>,
    pub note: String,
    /// The first block of each slot.
    pub running: Vec<u8>,
    pub idle: Vec<u8>,
    pub idle_size: u64,
}

/// The slot that the machine has booted from. `None` if it booted over the network.
pub fn running_slot(cmdline: &Cmdline) -> Option<Name> {
    cmdline.get(&["quorumd.slot"]).and_then(Name::parse)
}

/// The agent's end. Each call returns once the disk has the change.
pub struct Devices(pub Paths);

impl Devices {
    pub fn look(&self) -> Result<Sight, SlotError> {
        self.ask(&Request::Look, io::empty())
    }

    pub fn store_environment(&self, block: Vec<u8>) -> Result<(), SlotError> {
        self.ask(&Request::StoreEnvironment(block), io::empty())
    }

    pub fn store_note(&self, note: String) -> Result<(), SlotError> {
        self.ask(&Request::StoreNote(note), io::empty())
    }

    pub fn write_idle(&self, content: impl Read, manifest: &Manifest) -> Result<(), SlotError> {
        let (size, sha256) = (manifest.size, manifest.sha256.clone());
        self.ask(&Request::WriteIdle { size, sha256 }, content)
    }

    fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
        mut content: impl Read,
    ) -> Result<T, SlotError> {
        let path = self.0.run().join(SOCKET);
        let (_folder, short_path) = paths::shortened(&self.0.run(), SOCKET).at("reach", &path)?;
        let mut stream = UnixStream::connect(short_path).at("reach", &path)?;
        send(&stream, request).at("write to", &path)?;
        // A service that gives up stops reading, and its reply says why.
        io::copy(&mut content, &mut stream).ok();
        stream.shutdown(std::net::Shutdown::Write).ok();
        let reply: Result<T, String> =
            receive(&mut BufReader::new(stream)).at("read from", &path)?;
        reply.map_err(SlotError::Device)
    }
}

/// Serves one request at a time, until the socket fails.
pub fn serve(listener: &UnixListener, paths: &Paths) -> io::Result<()> {
    loop {
        let (stream, _) = listener.accept()?;
        let reply = answer(&mut BufReader::new(&stream), paths).map_err(|error| error.to_string());
        // The agent may have died meanwhile.
        send(&stream, &reply).ok();
    }
}

fn answer(input: &mut impl BufRead, paths: &Paths) -> Result<Value, SlotError> {
    let request = receive(input).at("read from", SOCKET.as_ref())?;
    let cmdline = fs::read_to_string(paths.cmdline()).at("read", &paths.cmdline())?;
    let running = running_slot(&Cmdline::parse(&cmdline)).ok_or(SlotError::Undescribed)?;
    let devices = paths.boot_devices();
    let [running, idle] = [running, running.other()].map(|name| devices.join(name.to_string()));
    let boot = devices.join("boot");

    match request {
        Request::Look => return Ok(serde_json::json!(look(&boot, &running, &idle)?)),
        Request::StoreEnvironment(block) => store(&boot, block, ENVIRONMENT_AT, environment::SIZE)?,
        Request::StoreNote(note) => store(&boot, note.into_bytes(), NOTE_AT, NOTE_SIZE)?,
        Request::WriteIdle { size, sha256 } => slot::write(&idle, input, size, &sha256)?,
    }
    Ok(Value::Null)
}

fn look(boot: &Path, running: &Path, idle: &Path) -> Result<Sight, SlotError> {
    let read = |path: &Path, offset: u64, length: usize| {
        let mut bytes = vec![0; length];
        let read = File::open(path).and_then(|file| file.read_exact_at(&mut bytes, offset));
        read.map(|()| bytes).at("read", path)
    };
    let note = read(boot, NOTE_AT, NOTE_SIZE)?;
    Ok(Sight {
        environment: read(boot, ENVIRONMENT_AT, environment::SIZE)?,
        note: String::from_utf8_lossy(&note)
            .trim_end_matches('\0')
            .to_owned(),
        running: read(running, 0, slot::FIRST_BLOCK)?,
        idle: read(idle, 0, slot::FIRST_BLOCK)?,
        idle_size: slot::size(idle)?,
    })
}

/// Writes exactly `size` bytes.
fn store(boot: &Path, mut bytes: Vec<u8>, offset: u64, size: usize) -> Result<(), SlotError> {
    bytes.resize(size, 0);
    let file = File::options().write(true).open(boot).at("open", boot)?;
    Ok(slot::write_synced(&file, &bytes, offset).at("write", boot)?)
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    input.take(MAX_LINE).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
