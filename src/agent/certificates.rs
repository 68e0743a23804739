//! Keeps this node's certificates current, on disk for etcd and in memory for the agent.
//!
//! etcd reads a certificate and its key for each new connection, one after the other. The keys
//! therefore last for the whole boot, and a renewal is one rename for each certificate: no reader
//! can meet a pair that does not match.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use rustix::process::{getegid, geteuid, getgroups};
use rustls::pki_types::CertificateDer;

use crate::{
    config::Config,
    disk::{self, Owner, Stamp},
    model::Moment,
    net::{Host, HostNames},
    pki::{
        Authority, CA_FILE, Credentials, Identity, Leaf, NODE_ROLE, PkiError, kept_or_new_key,
        to_pem,
    },
    process::executable::is_mapped,
};

/// A wall clock that strays this far from the monotonic one has been stepped.
const CLOCK_STEP: Duration = Duration::from_secs(60);

const FILES: [&str; 7] = [
    CA_FILE,
    "server.crt",
    "server.key",
    "peer.crt",
    "peer.key",
    "client.crt",
    "client.key",
];

/// Everything that goes into the certificates. Any change to it renews them.
#[derive(Clone, PartialEq)]
pub struct Subject {
    name: String,
    etcd_sans: Vec<Host>,
    api_sans: Vec<Host>,
    lifetime: Duration,
    etcd_ca: Authority,
    machine_ca: Authority,
    machine_cas: Vec<CertificateDer<'static>>,
    /// The user that etcd runs as, if it is not the agent's.
    reader: Option<u32>,
    /// The group that may read the client key.
    client_group: Option<u32>,
}

impl Subject {
    pub fn new(
        config: &Config,
        names: &HostNames,
        hosts: impl Iterator<Item = Host>,
        reader: Option<u32>,
    ) -> Subject {
        let mut common: Vec<Host> = hosts.collect();
        common.extend([
            Host::Address(IpAddr::V4(Ipv4Addr::LOCALHOST)),
            Host::Address(IpAddr::V6(Ipv6Addr::LOCALHOST)),
            Host::Name(names.short.clone()),
            Host::Name(names.full.clone()),
            Host::Name("localhost".to_owned()),
        ]);

        Subject {
            name: names.short.clone(),
            etcd_sans: sorted_union(&common, &config.quorum.certificates.extra_sans),
            api_sans: sorted_union(&common, &config.api_sans),
            lifetime: config.quorum.certificates.lifetime,
            etcd_ca: config.etcd_ca.clone(),
            machine_ca: config.machine_ca.clone(),
            machine_cas: config.machine_cas(),
            reader,
            client_group: client_group(config).ok().flatten(),
        }
    }

    /// For etcd's client port and its peer port.
    fn etcd_leaf(&self) -> Leaf<'_> {
        Leaf {
            common_name: Some(self.name.as_str()),
            organizations: &[],
            sans: &self.etcd_sans,
            serves: true,
            lifetime: self.lifetime,
        }
    }

    /// For the agent's API, and its calls to other agents.
    fn node_leaf(&self) -> Leaf<'_> {
        Leaf {
            organizations: &[NODE_ROLE],
            sans: &self.api_sans,
            ..self.etcd_leaf()
        }
    }
}

fn sorted_union(first: &[Host], second: &[Host]) -> Vec<Host> {
    let mut hosts = [first, second].concat();
    hosts.sort();
    hosts.dedup();
    hosts
}

/// Why the client key cannot be given to the group that the config names.
#[derive(Debug, thiserror::Error)]
pub enum ClientGroupError {
    #[error("/etc/group has no group {name}")]
    Unknown { name: String },
    #[error("this agent cannot give a file to group {name}")]
    NotPermitted { name: String },
}

/// The ID of `certificates.clientGroup`, if this agent can give a file to that group.
pub fn client_group(config: &Config) -> Result<Option<u32>, ClientGroupError> {
    let Some(name) = &config.quorum.certificates.client_group else {
        return Ok(None);
    };
    let Some(group) = group_id(name) else {
        return Err(ClientGroupError::Unknown { name: name.clone() });
    };

    let is_permitted = is_own_group(group) || geteuid().is_root();
    if !is_permitted || !is_mapped(group) {
        return Err(ClientGroupError::NotPermitted { name: name.clone() });
    }
    Ok(Some(group))
}

/// The ID of a group that is given by its number or its name.
fn group_id(name: &str) -> Option<u32> {
    let id: u32 = name.parse().ok().or_else(|| look_up_group(name))?;
    // To chown, the highest ID means "leave the group as it is".
    (id < u32::MAX).then_some(id)
}

/// A static binary has no NSS, so only `/etc/group` counts.
fn look_up_group(name: &str) -> Option<u32> {
    let groups = fs::read_to_string("/etc/group").ok()?;
    groups.lines().find_map(|line| {
        // A line is `name:password:ID:members`.
        let after_name = line.strip_prefix(name)?.strip_prefix(':')?;
        after_name.split(':').nth(1)?.parse().ok()
    })
}

fn is_own_group(group: u32) -> bool {
    let supplementary = getgroups().unwrap_or_default();
    getegid().as_raw() == group || supplementary.iter().any(|own| own.as_raw() == group)
}

/// What the current certificates were issued for, and when by each of the two clocks.
struct Issued {
    subject: Subject,
    wall: SystemTime,
    moment: Moment,
    files: Vec<Option<Stamp>>,
}

impl Issued {
    /// Whether the certificates are for this subject, have half their life ahead, and have met no
    /// step of the clock.
    fn is_current(&self, subject: &Subject, wall: SystemTime, now: Moment) -> bool {
        let age = now.since(self.moment);
        let drift = wall
            .duration_since(self.wall + age)
            .unwrap_or_else(|behind| behind.duration());
        let half_life = subject.lifetime / 2;
        self.subject == *subject && age + drift < half_life && drift < CLOCK_STEP
    }
}

/// Issues this node's certificates into one directory, and renews them.
pub struct CertManager {
    directory: PathBuf,
    issued: Option<Issued>,
}

impl CertManager {
    pub fn new(directory: PathBuf) -> CertManager {
        CertManager {
            directory,
            issued: None,
        }
    }

    /// The user that the keys were last given to, if it is not the agent's.
    pub fn reader(&self) -> Option<u32> {
        let owner = fs::metadata(self.directory.join("peer.key")).ok()?.uid();
        (owner != geteuid().as_raw()).then_some(owner)
    }

    /// Issues new certificates if it is time to, and returns the credentials made from them.
    pub fn refresh(
        &mut self,
        subject: Subject,
        wall: SystemTime,
        now: Moment,
    ) -> Result<Option<Credentials>, PkiError> {
        if let Some(issued) = &self.issued
            && issued.is_current(&subject, wall, now)
            && issued.files == self.stamps()
        {
            return Ok(None);
        }

        // If issuing fails halfway, the next call has to issue again, whatever its subject.
        self.issued = None;
        let credentials = self.issue(&subject, wall)?;
        self.issued = Some(Issued {
            subject,
            wall,
            moment: now,
            files: self.stamps(),
        });
        Ok(Some(credentials))
    }

    /// These change when any file is deleted, written to or given away.
    fn stamps(&self) -> Vec<Option<Stamp>> {
        FILES
            .iter()
            .map(|name| Stamp::of(&self.directory.join(name)))
            .collect()
    }

    fn issue(&self, subject: &Subject, now: SystemTime) -> Result<Credentials, PkiError> {
        self.write_trusted(&subject.etcd_ca)?;

        let etcd = Owner {
            user: subject.reader,
            group: subject.reader,
        };
        let clients = Owner {
            user: None,
            group: subject.client_group,
        };
        let server_leaf = subject.etcd_leaf();
        let client_leaf = Leaf {
            serves: false,
            ..subject.etcd_leaf()
        };
        self.write_pair("server", &subject.etcd_ca, &server_leaf, etcd, now)?;
        let peer = self.write_pair("peer", &subject.etcd_ca, &server_leaf, etcd, now)?;
        let client = self.write_pair("client", &subject.etcd_ca, &client_leaf, clients, now)?;
        let node = subject.machine_ca.new_identity(&subject.node_leaf(), now)?;

        Ok(Credentials {
            etcd_client: client.client(&subject.etcd_ca.trusted, "h2")?,
            etcd_peer: peer.client(&subject.etcd_ca.trusted, "http/1.1")?,
            node_client: node.client(&subject.machine_cas, "h2")?,
            node_server: node.server(&subject.machine_cas)?,
            expires: now + subject.lifetime,
        })
    }

    fn write_trusted(&self, ca: &Authority) -> Result<(), PkiError> {
        disk::make_passing_dir(&self.directory, 0o755)?;
        let path = self.directory.join(CA_FILE);
        disk::replace(&path, ca.trusted_pem().as_bytes(), 0o644, Owner::default())?;
        Ok(())
    }

    /// Writes `NAME.crt`, and `NAME.key` for `owner`. A key that is already there is kept.
    fn write_pair(
        &self,
        name: &str,
        ca: &Authority,
        leaf: &Leaf,
        owner: Owner,
        now: SystemTime,
    ) -> Result<Identity, PkiError> {
        let key_path = self.directory.join(name).with_extension("key");
        let certificate_path = key_path.with_extension("crt");
        let key = kept_or_new_key(&key_path)?;
        let identity = ca.issue(leaf, &key, now)?;

        let is_for_group = owner.user.is_none() && owner.group.is_some();
        let key_mode = if is_for_group { 0o640 } else { 0o600 };
        disk::replace(&key_path, key.serialize_pem().as_bytes(), key_mode, owner)?;
        disk::replace(
            &certificate_path,
            to_pem(&identity.chain).as_bytes(),
            0o644,
            Owner::default(),
        )?;
        Ok(identity)
    }
}

#[cfg(test)]
mod tests {
    use rcgen::KeyPair;

    use super::*;
    use crate::{config, model::NodeId};

    fn generated_config(now: SystemTime) -> Config {
        let blueprint = config::Blueprint {
            name: "test",
            peers: &[Host::Name("cp1".to_owned())],
            ..Default::default()
        };
        let generated = config::generate(&blueprint, now).unwrap();
        Config::parse(generated.machine_config.as_bytes()).unwrap()
    }

    #[test]
    fn renewal_follows_half_life_clock_steps_and_addresses_and_keeps_the_key() {
        let directory = tempfile::tempdir().unwrap();
        let start = SystemTime::now();
        let config = generated_config(start);
        let names = HostNames::choose(None, "cp1", NodeId(1));
        let mut manager = CertManager::new(directory.path().to_owned());

        let hours = |count: u64| Duration::from_secs(count * 3600);
        let mut renews = |address: u8, wall: u64, monotonic: u64| {
            let host = Host::Address([10, 0, 0, address].into());
            let subject = Subject::new(&config, &names, [host].into_iter(), None);
            manager
                .refresh(subject, start + hours(wall), Moment(hours(monotonic)))
                .unwrap()
                .is_some()
        };
        let key = || fs::read(directory.path().join("peer.key")).unwrap();

        assert!(renews(1, 0, 0));
        let first_key = key();
        let algorithm = KeyPair::from_pem(str::from_utf8(&first_key).unwrap())
            .unwrap()
            .algorithm();
        assert_eq!(algorithm, &rcgen::PKCS_ECDSA_P256_SHA256);

        assert!(!renews(1, 359, 359));
        assert!(renews(1, 360, 360), "half of its life has passed");
        assert!(renews(1, 362, 361), "the clock stepped forward");
        assert!(renews(1, 300, 362), "the clock stepped back");
        assert!(!renews(1, 301, 363));
        assert!(renews(2, 301, 363), "the address changed");
        assert_eq!(key(), first_key);

        for name in FILES {
            let path = directory.path().join(name);
            fs::remove_file(&path).unwrap();
            assert!(renews(2, 301, 363), "{name} was deleted");
            fs::write(&path, "").unwrap();
            assert!(renews(2, 301, 363), "{name} was emptied");
            assert!(fs::read_to_string(&path).unwrap().contains("-----BEGIN"));
        }
    }
}
