//! Reads a member's identity and progress from etcd's write-ahead log, the only place that has them while etcd is down.
//!
//! A segment is a run of frames: 8 bytes of length, a protobuf record, and padding. A zero length ends it.

use std::io::{self, BufReader, Read, Seek};

use prost::Message;

use crate::model::{ClusterId, MemberId};

const METADATA: i64 = 1;
const ENTRY: i64 = 2;
const HARD_STATE: i64 = 3;
/// Longer records are clients' writes.
const MAX_READ: u64 = 2048;

#[derive(Message)]
struct Record {
    #[prost(int64, tag = 1)]
    kind: i64,
    #[prost(bytes = "vec", tag = 3)]
    data: Vec<u8>,
}

#[derive(Message)]
struct Metadata {
    #[prost(uint64, tag = 1)]
    member: u64,
    #[prost(uint64, tag = 2)]
    cluster: u64,
}

#[derive(Message)]
struct HardState {
    #[prost(uint64, tag = 3)]
    commit: u64,
}

#[derive(Message)]
struct Entry {
    /// Zero for a request, as opposed to a change of membership.
    #[prost(int32, tag = 1)]
    kind: i32,
    #[prost(uint64, tag = 3)]
    index: u64,
    #[prost(bytes = "vec", tag = 4)]
    data: Vec<u8>,
}

/// A request of the v2 API. Later requests leave this field out, or have a message in it.
#[derive(Message)]
struct V2Request {
    #[prost(string, tag = 2)]
    method: String,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub identity: Option<(ClusterId, MemberId)>,
    /// It has recorded a term, so the member may have voted.
    pub has_state: bool,
    /// It ends in something other than a clean end, before any term.
    pub is_damaged: bool,
}

pub fn scan(file: impl Read + Seek) -> io::Result<Segment> {
    let (mut reader, mut segment) = (BufReader::new(file), Segment::default());
    while !segment.has_state {
        match next_record(&mut reader) {
            Ok(None) => break,
            Ok(Some(Record {
                kind: METADATA,
                data,
            })) => {
                segment.identity = Metadata::decode(&data[..])
                    .ok()
                    .map(|it| (ClusterId(it.cluster), MemberId(it.member)));
            }
            Ok(Some(record)) => segment.has_state = record.kind == HARD_STATE,
            Err(error) if is_torn(&error) => {
                segment.is_damaged = true;
                break;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(segment)
}

/// The commit index in a segment's last record of raft's state. Every segment begins with one.
pub fn last_commit(file: impl Read + Seek) -> io::Result<Option<u64>> {
    highest(file, HARD_STATE, |data| {
        HardState::decode(data).ok().map(|state| state.commit)
    })
}

/// The index of a segment's last v2 request. etcd writes one at each start, up to 3.5.
pub fn last_v2_entry(file: impl Read + Seek) -> io::Result<Option<u64>> {
    highest(file, ENTRY, |data| {
        let entry = Entry::decode(data).ok().filter(|entry| entry.kind == 0)?;
        let request = V2Request::decode(&entry.data[..]).ok()?;
        ["PUT", "POST", "DELETE", "QGET", "SYNC"]
            .contains(&&*request.method)
            .then_some(entry.index)
    })
}

/// The highest number that is found in the records of one kind.
fn highest(
    file: impl Read + Seek,
    kind: i64,
    number_in: impl Fn(&[u8]) -> Option<u64>,
) -> io::Result<Option<u64>> {
    let (mut reader, mut highest) = (BufReader::new(file), None);
    loop {
        match next_record(&mut reader) {
            Ok(Some(record)) if record.kind == kind => {
                highest = highest.max(number_in(&record.data))
            }
            Ok(Some(_)) => {}
            Err(error) if !is_torn(&error) => return Err(error),
            _ => return Ok(highest),
        }
    }
}

fn is_torn(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData
    )
}

fn next_record(reader: &mut BufReader<impl Read + Seek>) -> io::Result<Option<Record>> {
    let mut frame = [0; 8];
    reader.read_exact(&mut frame)?;
    let frame = u64::from_le_bytes(frame);
    let (length, padding) = (frame & ((1 << 56) - 1), (frame >> 56) & 7);
    if length == 0 {
        return Ok(None);
    }
    if length > u64::from(u32::MAX) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    if length > MAX_READ {
        reader.seek_relative((length + padding) as i64)?;
        return Ok(Some(Record::default()));
    }
    let mut bytes = vec![0; (length + padding) as usize];
    reader.read_exact(&mut bytes)?;
    Record::decode(&bytes[..length as usize])
        .map(Some)
        .map_err(|_| io::ErrorKind::InvalidData.into())
}
