//! Packed files as tools make them, and as they get damaged.

use std::io::{Seek, Write};

use futures_util::TryStreamExt;

use super::*;
use crate::model::fnv;

/// The start of a bbolt file that claims this many pages, with `tag` at its end.
fn database(pages: u64, tag: u8) -> Vec<u8> {
    let mut bytes = vec![0; 80 * 4096];
    bytes[16..20].copy_from_slice(&0xed0c_daed_u32.to_ne_bytes());
    bytes[24..28].copy_from_slice(&4096_u32.to_ne_bytes());
    bytes[56..64].copy_from_slice(&pages.to_ne_bytes());
    let checksum = fnv(&bytes[16..72]);
    bytes[72..80].copy_from_slice(&checksum.to_ne_bytes());
    bytes.push(tag);
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in files {
        let options = zip::write::SimpleFileOptions::default();
        archive.start_file(name, options).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, *content).unwrap();
    }
    archive.into_inner().unwrap()
}

async fn read(packed: &[u8]) -> Result<Vec<u8>, BackupError> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(packed).and_then(|()| file.rewind()).unwrap();
    let snapshot = read_file(file, Path::new("test"), None).await?;
    let pieces: Vec<Bytes> = snapshot.pieces.try_collect().await?;
    Ok(pieces.concat())
}

#[tokio::test]
async fn every_packing_gives_the_same_database() {
    let database = database(80, 1);
    let (front, back) = database.split_at(50_000);
    let long_name = "backups/".repeat(20) + "db";
    let files: &[(&str, &[u8])] = &[("__MACOSX/._db", b"junk"), (&long_name, &database)];
    let skipped_frame = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9].to_vec();
    for packed in [
        gzip(&database),
        [gzip(front), gzip(back)].concat(),
        zstd(&database),
        [skipped_frame, zstd(front), zstd(back)].concat(),
        zip(files),
        tar(files),
        gzip(&tar(files)),
        zstd(&tar(files)),
    ] {
        assert!(read(&packed).await.unwrap() == database);
    }
}

#[tokio::test]
async fn what_cannot_be_restored_is_refused_with_its_cause() {
    let (one, two) = (database(80, 1), database(80, 2));
    let both: &[(&str, &[u8])] = &[("monday", &one), ("notes", b""), ("tues\x1bday", &two)];
    let cut = |packed: Vec<u8>| packed[..packed.len() - 9].to_vec();
    let endless = [zstd(&one), zstd(&vec![0; 1 << 20]).repeat(300)].concat();
    for (packed, cause) in [
        (zip(both), r"restore: monday, tues\u{1b}day"),
        (gzip(&tar(both)), r"restore: monday, tues\u{1b}day"),
        (
            zip(&[("db.gz", &gzip(&one))]),
            "no etcd database, only db.gz",
        ),
        (zip(&[]), "holds no etcd database"),
        (gzip(&[0; 1 << 20]), "not an etcd database"),
        (gzip(&database(1 << 25, 1)), "more than 64 GiB"),
        (endless, "far past the end"),
        (cut(gzip(&one)), "cannot be unpacked"),
        (cut(gzip(&tar(&both[..1]))), "cannot be unpacked"),
        (cut(zstd(&one)), "cannot be unpacked"),
        (cut(zip(&[("db", &one)])), "cannot be unpacked"),
        (b"\xfd7zXZ\0".to_vec(), "packed with xz"),
    ] {
        let error = read(&packed).await.map(drop).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
