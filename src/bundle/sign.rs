//! Signs a bundle's file.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use tempfile::NamedTempFile;

use super::{Bundle, BundleError, MANIFEST_FILE, Manifest, SIGNATURE_FILE, SLOT_FILE, Source};
use crate::{disk::At, pki::SigningKey};

/// Replaces any earlier signature. A bundle that is damaged is left as it is.
pub async fn sign(path: &Path, key: &SigningKey) -> Result<Manifest, BundleError> {
    let path = &path.canonicalize().at("open", path)?;
    let bundle = Bundle::read(Source::file(path)?).await?;
    let manifest = bundle.head.unverified()?;
    let text = &bundle.head.manifest;

    let mut draft = NamedTempFile::new_in(path.with_file_name("")).at("write beside", path)?;
    let head = archive_head(text, &key.sign(text), manifest.size).at("write", path)?;
    draft.write_all(&head).at("write", path)?;
    bundle.unpack(&manifest, &mut draft).await?;
    finish(draft, manifest.size, path).at("write", path)?;
    Ok(manifest)
}

/// A tar, up to where the slot's content begins.
fn archive_head(manifest: &[u8], signature: &[u8], size: u64) -> io::Result<Vec<u8>> {
    let header = |size: u64| {
        let mut header = tar::Header::new_ustar();
        header.set_mode(0o644);
        header.set_size(size);
        header
    };
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in [(MANIFEST_FILE, manifest), (SIGNATURE_FILE, signature)] {
        archive.append_data(&mut header(content.len() as u64), name, content)?;
    }
    archive.append_data(&mut header(size), SLOT_FILE, io::empty())?;
    Ok(archive.get_ref().clone())
}

fn finish(mut draft: NamedTempFile, size: u64, path: &Path) -> io::Result<()> {
    // A tar's last file is padded to a whole block, and two blocks of zeros follow it.
    let padding = size.next_multiple_of(512) - size + 1024;
    draft.write_all(&vec![0; padding as usize])?;
    let file = draft.as_file();
    file.set_permissions(fs::metadata(path)?.permissions())?;
    file.sync_all()?;
    draft.persist(path)?;
    Ok(())
}
