//! Finds the database in a file that another tool has compressed or archived. The file's content
//! says how it is packed, and its name does not count.

use std::io::{self, BufReader, Cursor, Read, Seek};

use flate2::bufread::MultiGzDecoder;
use zip::{ZipArchive, result::ZipError};

use crate::{
    etcd::Head,
    model::listed,
    text::{printable, shortened},
};

/// The most that a file may unpack to. etcd's makers advise against more than 8 GiB.
pub const MAX_UNPACKED: u64 = 64 << 30;
const MAX_ENTRIES: usize = 10_000;
const MAX_TAR_PADDING: u64 = 16 << 20;
/// How many names a message gives.
const MAX_NAMED: usize = 10;
/// A file's first bytes, as far as they tell its packing.
pub const SIGNATURE_LENGTH: usize = 262;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Zip,
    /// Each of these holds one file, or a tar archive.
    Gzip,
    Zstd,
    Tar,
    /// The database itself, from a source that is no file.
    Bare,
}

#[derive(Debug, thiserror::Error)]
pub enum UnpackError {
    #[error("it is packed with {0}; unpack it first, since only gzip, zstd, zip and tar are read")]
    Unsupported(&'static str),
    #[error("it is encrypted with age; give its identity with --identity FILE")]
    Encrypted,
    #[error("it cannot be unpacked: {0}")]
    Damaged(#[from] io::Error),
    #[error("it unpacks to something that is not an etcd database")]
    NotADatabase,
    #[error("the archive holds no etcd database{}", named(", only ", .0))]
    NoCandidate(Vec<String>),
    #[error("the archive holds several etcd databases, so unpack the one to restore{}", named(": ", .0))]
    SeveralCandidates(Vec<String>),
    #[error("the archive has more than {MAX_ENTRIES} entries")]
    TooManyEntries,
    #[error("it unpacks to more than {} GiB, which is the limit", MAX_UNPACKED >> 30)]
    TooLarge,
    #[error("it goes on far past the end of the database in it")]
    Overlong,
}

impl From<ZipError> for UnpackError {
    fn from(error: ZipError) -> UnpackError {
        UnpackError::Damaged(error.into())
    }
}

fn named(opening: &str, names: &[String]) -> String {
    let shown = names.iter().take(MAX_NAMED);
    let list = listed(shown.map(|name| printable(&shortened(name, 200))));
    match names.len() {
        0 => String::new(),
        1..=MAX_NAMED => format!("{opening}{list}"),
        count => format!("{opening}{list} and {} more", count - MAX_NAMED),
    }
}

impl Packing {
    /// From a file's first bytes. `None` if it is not packed.
    pub fn of(start: &[u8]) -> Result<Option<Packing>, UnpackError> {
        let unsupported = |name| Err(UnpackError::Unsupported(name));
        match start {
            [0x1f, 0x8b, ..] => Ok(Some(Packing::Gzip)),
            // The second is a frame to skip, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Ok(Some(Packing::Zstd))
            }
            // The second is an empty archive.
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Ok(Some(Packing::Zip)),
            _ if is_tar(start) => Ok(Some(Packing::Tar)),
            _ if is_encrypted(start) => Err(UnpackError::Encrypted),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => unsupported("xz"),
            [b'B', b'Z', b'h', ..] => unsupported("bzip2"),
            [0x04, 0x22, 0x4d, 0x18, ..] => unsupported("lz4"),
            [b'7', b'z', 0xbc, 0xaf, ..] => unsupported("7-Zip"),
            _ => Ok(None),
        }
    }

    /// Hands the one file that may be the database to `consume`, as a stream.
    pub fn open(
        self,
        file: &mut (impl Read + Seek),
        consume: impl FnOnce(&mut dyn Read) -> Result<(), UnpackError>,
    ) -> Result<(), UnpackError> {
        if self == Packing::Zip {
            let mut archive = ZipArchive::new(BufReader::new(file))?;
            let index = survey_zip(&mut archive)?.only_candidate()?;
            return consume(&mut archive.by_index(index)?);
        }

        let mut stream = self.decoder(file)?;
        let Head(start) = Head::read(&mut stream)?;
        let holds_archive = is_tar(&start);
        let mut stream = Cursor::new(start).chain(stream);
        if !holds_archive {
            return consume(&mut stream);
        }

        // A tar archive has no index, so it is read once to see what is in it.
        let index = survey_tar(&mut stream)?.only_candidate()?;
        // The decoder's checksum comes after the archive's end.
        io::copy(&mut stream.take(MAX_TAR_PADDING), &mut io::sink())?;
        let mut archive = tar::Archive::new(self.decoder(file)?);
        let entry = archive.entries()?.raw(true).nth(index);
        consume(&mut entry.ok_or(UnpackError::NotADatabase)??)
    }

    /// Reads the file from its start.
    fn decoder<'a>(self, file: &'a mut (impl Read + Seek)) -> io::Result<Box<dyn Read + 'a>> {
        file.rewind()?;
        let file = BufReader::new(file);
        Ok(match self {
            Packing::Gzip => Box::new(MultiGzDecoder::new(file)),
            Packing::Zstd => Box::new(zstd::Decoder::with_buffer(file)?),
            Packing::Tar | Packing::Zip | Packing::Bare => Box::new(file),
        })
    }
}

/// Whether a file that starts so is in one of age's two forms.
pub fn is_encrypted(start: &[u8]) -> bool {
    start.starts_with(b"age-encryption.org/") || start.starts_with(b"-----BEGIN AGE ENCRYPTED FILE")
}

fn is_tar(start: &[u8]) -> bool {
    start.get(257..SIGNATURE_LENGTH) == Some(b"ustar")
}

/// The files in an archive.
#[derive(Default)]
struct Contents {
    /// Those that start as a database does, each with its place among the entries.
    candidates: Vec<(usize, String)>,
    others: Vec<String>,
}

impl Contents {
    fn add(&mut self, index: usize, name: String, content: &mut dyn Read) -> io::Result<()> {
        match Head::read(content)?.database_length() {
            Some(_) => self.candidates.push((index, name)),
            None => self.others.push(name),
        }
        Ok(())
    }

    fn only_candidate(self) -> Result<usize, UnpackError> {
        match self.candidates[..] {
            [(index, _)] => Ok(index),
            [] => Err(UnpackError::NoCandidate(self.others)),
            _ => {
                let names = self.candidates.into_iter().map(|(_, name)| name);
                Err(UnpackError::SeveralCandidates(names.collect()))
            }
        }
    }
}

fn survey_zip(archive: &mut ZipArchive<impl Read + Seek>) -> Result<Contents, UnpackError> {
    if archive.len() > MAX_ENTRIES {
        return Err(UnpackError::TooManyEntries);
    }
    let mut contents = Contents::default();
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        if entry.is_file() {
            let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
            contents.add(index, name, &mut entry)?;
        }
    }
    Ok(contents)
}

fn survey_tar(stream: impl Read) -> Result<Contents, UnpackError> {
    let mut contents = Contents::default();
    let mut total: u64 = 0;
    // Unless the entries are raw, a long name is read into memory, however long it is.
    for (index, entry) in tar::Archive::new(stream).entries()?.raw(true).enumerate() {
        let mut entry = entry?;
        total = total.saturating_add(entry.size());
        if total > MAX_UNPACKED {
            return Err(UnpackError::TooLarge);
        }
        if index == MAX_ENTRIES {
            return Err(UnpackError::TooManyEntries);
        }
        if entry.header().entry_type().is_file() {
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            contents.add(index, name, &mut entry)?;
        }
    }
    Ok(contents)
}
