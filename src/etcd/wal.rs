//! Reads a member's identity and progress from etcd's write-ahead log, the only place that has them
//! while etcd is down.
//!
//! A segment is a run of frames: an 8-byte header with the length, a protobuf record, and padding.
//! A zero length ends the segment.

use std::io::{self, BufReader, Read, Seek};

use crc::{CRC_32_ISCSI, Crc};
use prost::Message;

use crate::model::{ClusterId, MemberId};

// The kinds of record.
const METADATA: i64 = 1;
const ENTRY: i64 = 2;
const HARD_STATE: i64 = 3;
const CHECKSUM: i64 = 4;

/// Longer records are clients' writes, and are skipped.
const MAX_READ: u64 = 2048;
const V2_METHODS: [&str; 5] = ["PUT", "POST", "DELETE", "QGET", "SYNC"];

#[derive(Message)]
struct Record {
    #[prost(int64, tag = 1)]
    kind: i64,
    /// The CRC-32C of the data of every record so far, in this segment and the earlier ones.
    #[prost(uint32, tag = 2)]
    crc: u32,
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

#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    pub cluster: ClusterId,
    pub member: MemberId,
}

/// What the start of a segment says.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// `None` too if the record's checksum does not match.
    pub identity: Option<Identity>,
    /// It has recorded a term, so the member may have voted.
    pub has_state: bool,
    /// It ends in something other than a clean end, before any term.
    pub is_damaged: bool,
}

/// Reads a segment up to its first record of raft's state.
pub fn scan(file: impl Read + Seek) -> io::Result<Segment> {
    let mut reader = BufReader::new(file);
    let mut segment = Segment::default();
    let mut earlier_crc = 0;
    while !segment.has_state {
        let record = match next_record(&mut reader) {
            Ok(Some(record)) => record,
            Ok(None) => break,
            Err(error) if is_torn(&error) => {
                segment.is_damaged = true;
                break;
            }
            Err(error) => return Err(error),
        };
        match record.kind {
            CHECKSUM => earlier_crc = record.crc,
            METADATA => segment.identity = identity_in(&record, earlier_crc),
            HARD_STATE => segment.has_state = true,
            _ => {}
        }
    }
    Ok(segment)
}

/// A damaged ID would pass for that of another member, or of one that was removed.
fn identity_in(record: &Record, earlier_crc: u32) -> Option<Identity> {
    if continued_crc(earlier_crc, &record.data) != record.crc {
        return None;
    }
    let metadata = Metadata::decode(&record.data[..]).ok()?;
    Some(Identity {
        cluster: ClusterId(metadata.cluster),
        member: MemberId(metadata.member),
    })
}

/// The checksum after more data, given the finished checksum of all that came before it.
fn continued_crc(earlier: u32, data: &[u8]) -> u32 {
    static CASTAGNOLI: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    let mut digest = CASTAGNOLI.digest_with_initial((!earlier).reverse_bits());
    digest.update(data);
    digest.finalize()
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
        let is_v2 = V2_METHODS.contains(&request.method.as_str());
        is_v2.then_some(entry.index)
    })
}

/// The highest number that is found in the records of one kind.
fn highest(
    file: impl Read + Seek,
    kind: i64,
    number_in: impl Fn(&[u8]) -> Option<u64>,
) -> io::Result<Option<u64>> {
    let mut reader = BufReader::new(file);
    let mut highest = None;
    loop {
        let record = match next_record(&mut reader) {
            Ok(Some(record)) => record,
            Ok(None) => return Ok(highest),
            Err(error) if is_torn(&error) => return Ok(highest),
            Err(error) => return Err(error),
        };
        if record.kind == kind {
            highest = highest.max(number_in(&record.data));
        }
    }
}

/// Whether the segment's content is at fault, as after a write that was cut short.
fn is_torn(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData
    )
}

/// `None` at the segment's clean end. A record that is too long to read comes back empty.
fn next_record(reader: &mut BufReader<impl Read + Seek>) -> io::Result<Option<Record>> {
    let mut header = [0; 8];
    reader.read_exact(&mut header)?;
    let header = u64::from_le_bytes(header);
    let length = header & ((1 << 56) - 1);
    let padding = (header >> 56) & 7;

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
