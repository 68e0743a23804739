//! Makes and opens a LUKS2 volume, with cryptsetup and systemd-cryptenroll.

use std::{
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    device::{self, HEADER_BYTES},
    keys::{self, KeyError},
    record::Request,
};
use crate::{
    config::Luks,
    disk::{self, At, DiskError, Owner},
    host::{self, HostError},
    paths::Paths,
    random,
};

const NAME: &str = "quorumd-state";
/// Where an open volume is.
pub const MAPPED: &str = "/dev/mapper/quorumd-state";
const TOKEN_FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum LuksError {
    #[error("its header does not say how quorumd encrypted it")]
    NoToken,
    #[error("its header has format {0}, which this release cannot read")]
    NewerToken(u32),
    #[error("{}", .0.join("; "))]
    NoKeyFits(Vec<String>),
    #[error("its nodeID key is not that of this machine's UUID ({0})")]
    OtherUuid(HostError),
    #[error(
        "this machine's TPM does not release its key: it is another TPM, or the firmware has changed ({0})"
    )]
    OtherTpm(HostError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Program(#[from] HostError),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

#[derive(Clone, Copy)]
enum Key {
    NodeId,
    Tpm,
}

fn keys_of(luks: &Luks) -> impl Iterator<Item = Key> + use<> {
    let node_id = luks.has_node_id_key.then_some(Key::NodeId);
    node_id
        .into_iter()
        .chain(luks.tpm_key.as_ref().map(|_| Key::Tpm))
}

pub struct Volume<'a> {
    partition: &'a Path,
    paths: &'a Paths,
    /// In memory, for the files that cryptsetup reads.
    scratch: TempDir,
}

impl<'a> Volume<'a> {
    pub fn new(partition: &'a Path, paths: &'a Paths) -> Result<Volume<'a>, DiskError> {
        let scratch = TempDir::new_in(paths.run()).at("create a folder in", &paths.run())?;
        Ok(Volume {
            partition,
            paths,
            scratch,
        })
    }

    pub async fn uuid(&self) -> Result<String, LuksError> {
        let printed = run("cryptsetup luksUUID", &[self.partition]).await?;
        Ok(String::from_utf8_lossy(&printed).trim().to_owned())
    }

    /// Opens it with any of its keys, and returns the settings that it was made with. It writes
    /// nothing to the partition.
    pub async fn unlock(&self) -> Result<Luks, LuksError> {
        let token = run("cryptsetup token export --token-id=0", &[self.partition]).await?;
        let luks = settings_in(&token)?;
        let mut failures = Vec::new();
        for key in keys_of(&luks) {
            match self.open(self.partition, &luks, key).await {
                Ok(()) => return Ok(luks),
                Err(error) => failures.push(error.to_string()),
            }
        }
        Err(LuksError::NoKeyFits(failures))
    }

    /// Replaces whatever the partition holds with an empty file system in an open volume. The
    /// partition is not touched until each key has been seen to work.
    pub async fn encrypt(&self, request: &Request) -> Result<(), LuksError> {
        let (partition, luks) = (self.partition, &request.luks);
        let header = self.make_header(luks).await?;
        for key in keys_of(luks) {
            self.open(&header, luks, key).await?;
            close().await?;
        }

        disk::open_unused(partition)
            .and_then(|file| device::begin(&file, request.overwrites))
            .at("clear", partition)?;
        if let Some(key) = keys_of(luks).next() {
            self.open(&header, luks, key).await?;
        }
        run(&format!("mkfs.ext4 -q -F -L {NAME}"), &[Path::new(MAPPED)]).await?;

        let header = fs::read(&header).at("read", &header)?;
        File::options()
            .write(true)
            .open(partition)
            .and_then(|file| device::finish(&file, &header))
            .at("write", partition)?;
        Ok(())
    }

    /// Makes the header in a file of its own.
    async fn make_header(&self, luks: &Luks) -> Result<PathBuf, LuksError> {
        // With only a TPM, the first key serves to enrol that, and is then wiped.
        let passphrase = if luks.has_node_id_key {
            keys::node_id_passphrase(self.paths)?
        } else {
            [(); 4].map(|()| random::token().to_string()).concat()
        };
        let key = self.file("key", passphrase.as_bytes())?;
        let header = self.file("header", &vec![0; HEADER_BYTES as usize])?;

        // Neither kind of key is one that a person chose, so the derivation can be cheap.
        let mut format = format!(
            "cryptsetup luksFormat --batch-mode --type=luks2 --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 \
             --offset={} --cipher={} --key-size={}",
            HEADER_BYTES / 512,
            name_of(luks.cipher),
            luks.key_size
        );
        if let Some(size) = luks.block_size {
            format += &format!(" --sector-size={size}");
        }
        run(
            &format!("{format} --header"),
            &[&header, self.partition, &key],
        )
        .await?;

        let token =
            json!({"type": "quorumd", "keyslots": [], "format": TOKEN_FORMAT, "settings": luks});
        let token = self.file("token", token.to_string().as_bytes())?;
        run(
            "cryptsetup token import --token-id=0 --json-file",
            &[&token, &header],
        )
        .await?;

        if let Some(pcrs) = &luks.tpm_key {
            let pcrs = Vec::from_iter(pcrs.iter().map(u8::to_string)).join("+");
            let wipe = if luks.has_node_id_key {
                ""
            } else {
                "--wipe-slot=password"
            };
            let enrol = format!("systemd-cryptenroll --tpm2-device=auto --tpm2-pcrs={pcrs} {wipe}");
            run(&format!("{enrol} --unlock-key-file"), &[&key, &header]).await?;
        }
        Ok(header)
    }

    async fn open(&self, header: &Path, luks: &Luks, key: Key) -> Result<(), LuksError> {
        let mut open = "cryptsetup open --type=luks2".to_owned();
        for option in &luks.options {
            open += &format!(" --perf-{}", name_of(option));
        }
        let volume = [header, self.partition, Path::new(NAME)];
        match key {
            Key::NodeId => {
                let key = self.file("key", keys::node_id_passphrase(self.paths)?.as_bytes())?;
                let arguments = [&[&*key, Path::new("--header")], &volume[..]].concat();
                let opened = run(&format!("{open} --key-file"), &arguments).await;
                opened.map_err(LuksError::OtherUuid)?;
            }
            Key::Tpm => {
                keys::check_tpm(self.paths)?;
                let opened = run(&format!("{open} --token-only --header"), &volume).await;
                opened.map_err(LuksError::OtherTpm)?;
            }
        }
        Ok(())
    }

    fn file(&self, name: &str, content: &[u8]) -> Result<PathBuf, DiskError> {
        let path = self.scratch.path().join(name);
        disk::replace(&path, content, 0o600, Owner::default())?;
        Ok(path)
    }
}

/// Does nothing unless the volume is open, as it is after a restart of userspace.
pub async fn close() -> Result<(), LuksError> {
    if Path::new(MAPPED).exists() {
        run("cryptsetup close", &[Path::new(NAME)]).await?;
    }
    Ok(())
}

fn settings_in(token: &[u8]) -> Result<Luks, LuksError> {
    #[derive(Deserialize)]
    struct Token {
        format: u32,
        #[serde(default)]
        settings: Value,
    }
    let token: Token = serde_json::from_slice(token).or(Err(LuksError::NoToken))?;
    if token.format > TOKEN_FORMAT {
        return Err(LuksError::NewerToken(token.format));
    }
    serde_json::from_value(token.settings).or(Err(LuksError::NoToken))
}

/// The config and cryptsetup have the same words for a cipher or an option.
fn name_of(setting: impl Serialize) -> String {
    json!(setting).as_str().unwrap_or_default().to_owned()
}

/// `words` are the program and its first arguments. They hold no text from outside.
async fn run(words: &str, rest: &[&Path]) -> Result<Vec<u8>, HostError> {
    let mut words = words.split_whitespace();
    let program = words.next().unwrap_or_default();
    let arguments = words
        .map(OsStr::new)
        .chain(rest.iter().map(|path| path.as_os_str()));
    host::run(program, &Vec::from_iter(arguments)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_of_format_1_opens_and_a_newer_one_is_refused() {
        let token = r#"{"type":"quorumd","keyslots":[],"format":1,"settings":{"cipher":"aes-xts-plain64",
            "keySize":512,"blockSize":null,"options":["same_cpu_crypt"],"hasNodeIdKey":true,"tpmKey":[7]}}"#;
        let luks = settings_in(token.as_bytes()).unwrap();
        assert_eq!(keys_of(&luks).count(), 2);

        let newer = token.replace(r#""format":1"#, r#""format":2"#);
        assert!(matches!(
            settings_in(newer.as_bytes()),
            Err(LuksError::NewerToken(2))
        ));
    }
}
