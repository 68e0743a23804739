//! Finds the way from a CA to its root, among the certificates of one file.

use x509_parser::{certificate::X509Certificate, extensions::ParsedExtension};

/// These places in the file, and then those of every certificate above them. If a CA is there
/// twice, as an old and a renewed certificate, both count, and a client picks the valid one.
pub fn with_issuers(mut path: Vec<usize>, file: &[X509Certificate]) -> Vec<usize> {
    let mut done = 0;
    while let Some(child) = path.get(done).map(|index| &file[*index]) {
        for (index, parent) in file.iter().enumerate() {
            if is_issued_by(child, parent) && !path.contains(&index) {
                path.push(index);
            }
        }
        done += 1;
    }
    path
}

pub fn is_root(ca: &X509Certificate) -> bool {
    is_issued_by(ca, ca)
}

/// A CA that gets a new key may keep its name, so the keys' IDs count too, where both are given.
fn is_issued_by(child: &X509Certificate, parent: &X509Certificate) -> bool {
    let ids = issuer_key_id(child).zip(key_id(parent));
    child.issuer().as_raw() == parent.subject().as_raw()
        && ids.is_none_or(|(named, own)| named == own)
}

pub fn key_id<'a>(ca: &'a X509Certificate) -> Option<&'a [u8]> {
    ca.iter_extensions()
        .find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0),
            _ => None,
        })
}

fn issuer_key_id<'a>(ca: &'a X509Certificate) -> Option<&'a [u8]> {
    ca.iter_extensions()
        .find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityKeyIdentifier(issuer) => {
                Some(issuer.key_identifier.as_ref()?.0)
            }
            _ => None,
        })
}
