//! How the state partition is to be encrypted: `machine.systemDiskEncryption`, or the `encryption`
//! of a `VolumeConfig`. Talos's STATE and EPHEMERAL are one partition here.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{documents::Documents, field::Field, problem::Problem};

/// Settings that cannot be followed are no error in the config, since a node that has a disk
/// already runs on whatever that is. A new disk is refused with them.
pub type DiskEncryption = Result<Option<Luks>, Problem>;

/// The registers that neither an upgrade nor the growth of a partition changes.
const STEADY_PCRS: [u8; 6] = [0, 1, 2, 3, 6, 7];
const DEFAULT_PCR: u8 = 7;
const KEY_KINDS: [&str; 4] = ["nodeID", "tpm", "static", "kms"];

/// It is also stored, in the header of the partition that was made with it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Luks {
    pub cipher: Cipher,
    /// In bits.
    pub key_size: u32,
    pub block_size: Option<u32>,
    pub options: BTreeSet<Tuning>,
    pub has_node_id_key: bool,
    /// The PCRs that the TPM's key is sealed to, if there is such a key.
    pub tpm_key: Option<BTreeSet<u8>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cipher {
    #[default]
    #[serde(rename = "aes-xts-plain64")]
    AesXts,
    #[serde(rename = "xchacha12,aes-adiantum-plain64")]
    Adiantum12,
    #[serde(rename = "xchacha20,aes-adiantum-plain64")]
    Adiantum20,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tuning {
    NoReadWorkqueue,
    NoWriteWorkqueue,
    SameCpuCrypt,
}

pub fn read(documents: &Documents, legacy: &Field) -> DiskEncryption {
    let read = read_volumes(documents, legacy);
    if let Err(problem) = &read {
        let mut warning = problem.clone();
        warning.cause += "; a new disk is refused with this disk encryption";
        legacy.warn_of(warning);
    }
    read
}

fn read_volumes<'a>(documents: &Documents<'a>, legacy: &Field<'a>) -> DiskEncryption {
    // A misspelt name would otherwise leave the disk plain.
    legacy.refuse_other_keys(&["state", "ephemeral"])?;
    let [mut state, mut ephemeral] = legacy.pick(["state", "ephemeral"])?;
    for document in documents.all("VolumeConfig") {
        let [name, encryption] = document.pick(["name", "encryption"])?;
        if !encryption.is_set() {
            continue;
        }
        let volume = match name.text()?.map(str::to_uppercase).as_deref() {
            Some("STATE") => &mut state,
            Some("EPHEMERAL") => &mut ephemeral,
            _ => {
                encryption.warn("skipped: disk encryption is only for STATE and EPHEMERAL");
                continue;
            }
        };
        if volume.is_present() {
            return Err(encryption.problem("this volume's encryption is set twice; remove one"));
        }
        *volume = encryption;
    }

    let (for_state, for_data) = (read_luks(&state)?, read_luks(&ephemeral)?);
    if for_state.is_some() && for_data.is_some() && for_state != for_data {
        ephemeral
            .warn("skipped: all of a node's state is on one partition, with STATE's encryption");
    }
    Ok(for_state.or(for_data))
}

fn read_luks(section: &Field) -> DiskEncryption {
    if !section.is_present() {
        return Ok(None);
    }
    let names = [
        "provider",
        "cipher",
        "keySize",
        "blockSize",
        "options",
        "keys",
    ];
    section.warn_of_other_keys(&[&names])?;
    let [provider, cipher, key_size, block_size, options, keys] = section.pick(names)?;
    provider.parse("luks2", |text| (text == "luks2").then_some(()))?;

    let ciphers = "aes-xts-plain64, or xchacha12 or xchacha20 with ,aes-adiantum-plain64";
    let cipher: Cipher = cipher.parse(ciphers, by_name)?.unwrap_or_default();
    let key_sizes: &[u32] = match cipher {
        Cipher::AesXts => &[512, 256],
        Cipher::Adiantum12 | Cipher::Adiantum20 => &[256],
    };
    let tunings = "no_read_workqueue, no_write_workqueue or same_cpu_crypt";
    let mut luks = Luks {
        cipher,
        key_size: number_among(&key_size, key_sizes)?.unwrap_or(key_sizes[0]),
        block_size: number_among(&block_size, &[512, 1024, 2048, 4096])?,
        options: BTreeSet::from_iter(options.parse_each(tunings, by_name)?),
        ..Luks::default()
    };

    for key in keys.items()? {
        add_key(&mut luks, &key)?;
    }
    if !luks.has_node_id_key && luks.tpm_key.is_none() {
        return Err(keys.problem("needs a nodeID key or a tpm key"));
    }
    Ok(Some(luks))
}

fn by_name<T: DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_value(name.into()).ok()
}

/// Talos writes 0 for a size that is not set.
fn number_among(field: &Field, allowed: &[u32]) -> Result<Option<u32>, Problem> {
    if !field.is_set() {
        return Ok(None);
    }
    field.parse(&format!("one of {allowed:?}"), |text| {
        text.parse().ok().filter(|number| allowed.contains(number))
    })
}

/// The slots are numbered in the order of enrolment, and `lockToState` holds on one partition anyway.
fn add_key(luks: &mut Luks, key: &Field) -> Result<(), Problem> {
    key.refuse_other_keys(&[&KEY_KINDS[..], &["slot", "lockToState"]].concat())?;
    let [node_id, tpm, fixed, kms] = key.pick(KEY_KINDS)?;
    for (name, kind) in [("static", fixed), ("kms", kms)] {
        if kind.is_present() {
            return Err(kind.problem(format!("quorumd has no {name} keys, only nodeID and tpm")));
        }
    }
    match (node_id.is_present(), tpm.is_present()) {
        (true, false) => luks.has_node_id_key = true,
        (false, true) if luks.tpm_key.is_none() => luks.tpm_key = Some(read_pcrs(&tpm)?),
        (false, true) => return Err(tpm.problem("there may be only one tpm key")),
        _ => return Err(key.problem("needs exactly one of `nodeID: {}` and `tpm: {}`")),
    }
    Ok(())
}

fn read_pcrs(tpm: &Field) -> Result<BTreeSet<u8>, Problem> {
    let names = ["checkSecurebootStatusOnEnroll", "options"];
    tpm.refuse_other_keys(&names)?;
    let [secure_boot, options] = tpm.pick(names)?;
    if secure_boot.flag()? == Some(true) {
        return Err(secure_boot.problem("the image does not support Secure Boot"));
    }
    options.refuse_other_keys(&["pcrs"])?;
    let pcrs = options.get("pcrs")?;
    if !pcrs.is_present() {
        return Ok([DEFAULT_PCR].into());
    }
    let expected = format!("one of the PCRs that outlast an upgrade, {STEADY_PCRS:?}");
    let steady = |text: &str| text.parse().ok().filter(|pcr| STEADY_PCRS.contains(pcr));
    Ok(BTreeSet::from_iter(pcrs.parse_each(&expected, steady)?))
}
