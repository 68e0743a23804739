//! The private keys that decrypt snapshots. Only an operator's command has them.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    path::Path,
};

use age::{Decryptor, Identity, armor::ArmoredReader, pq, x25519};

use super::packing::is_encrypted;

const MAX_FILE: u64 = 1 << 20;

pub struct Identities(Vec<Box<dyn Identity>>);

/// None of these quotes the file.
#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("cannot be read: {0}")]
    Read(#[from] io::Error),
    #[error("it is itself encrypted; give --identity <(age --decrypt FILE)")]
    Encrypted,
    #[error("it is not UTF-8 text, as age-keygen writes it")]
    NotText,
    #[error(
        "line {0} is a recipient; decrypting takes its identity, which starts with AGE-SECRET-KEY-"
    )]
    Recipient(usize),
    #[error("line {0} is not an identity from age-keygen, which starts with AGE-SECRET-KEY-")]
    Malformed(usize),
    #[error("it holds no identity")]
    Empty,
}

#[derive(Debug, thiserror::Error)]
pub enum DecryptError {
    #[error("it is not encrypted to this identity")]
    OtherIdentity,
    #[error("it is encrypted with a passphrase; decrypt it with `age --decrypt` first")]
    Passphrase,
    #[error("its age header is damaged or cut short")]
    Header,
}

impl Identities {
    pub fn read(path: &Path) -> Result<Identities, IdentityError> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE).read_to_end(&mut bytes)?;
        Identities::parse(&bytes)
    }

    fn parse(bytes: &[u8]) -> Result<Identities, IdentityError> {
        if is_encrypted(bytes) {
            return Err(IdentityError::Encrypted);
        }
        let text = str::from_utf8(bytes).or(Err(IdentityError::NotText))?;
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);

        let mut keys: Vec<Box<dyn Identity>> = Vec::new();
        for (number, line) in (1..).zip(lines) {
            if let Ok(key) = line.parse::<x25519::Identity>() {
                keys.push(Box::new(key));
            } else if let Ok(key) = line.parse::<pq::Identity>() {
                keys.push(Box::new(key));
            } else if line.starts_with("age1") {
                return Err(IdentityError::Recipient(number));
            } else if !line.is_empty() && !line.starts_with('#') {
                return Err(IdentityError::Malformed(number));
            }
        }
        if keys.is_empty() {
            return Err(IdentityError::Empty);
        }
        Ok(Identities(keys))
    }

    /// Each part is authenticated as it is read, and a file that is cut short ends in an error.
    pub fn decrypt(&self, file: File) -> Result<impl Read + Seek + Send + use<>, DecryptError> {
        let file: ArmoredReader<BufReader<File>> = ArmoredReader::new(file);
        let decryptor = Decryptor::new_buffered(file).or(Err(DecryptError::Header))?;
        if decryptor.is_scrypt() {
            return Err(DecryptError::Passphrase);
        }
        let keys = self.0.iter().map(Box::as_ref);
        decryptor.decrypt(keys).map_err(|error| match error {
            age::DecryptError::NoMatchingKeys => DecryptError::OtherIdentity,
            _ => DecryptError::Header,
        })
    }
}

#[cfg(test)]
mod tests {
    use age::secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_file_is_read_as_editors_save_it_and_no_error_quotes_it() {
        let identity = pq::Identity::generate();
        let key = identity.to_string().expose_secret().to_owned();
        let saved = format!("\u{feff}# created: today\r\n\r\n  {key} \r\n{key}");
        assert_eq!(Identities::parse(saved.as_bytes()).unwrap().0.len(), 2);

        for (text, cause) in [
            (format!("#\n{}", &key[..70]), "line 2 is not an identity"),
            (identity.to_public().to_string(), "line 1 is a recipient"),
            ("# nothing\n".to_owned(), "no identity"),
            ("age-encryption.org/v1\n".to_owned(), "itself encrypted"),
        ] {
            let message = Identities::parse(text.as_bytes())
                .err()
                .unwrap()
                .to_string();
            assert!(message.contains(cause), "{message}");
            assert!(!message.contains(&key[30..50]), "{message}");
        }
    }
}
