//! Keeps this node's certificates current, on disk for etcd and in memory for the agent.
//!
//! etcd reads a certificate and its key for each new connection, one after the other. The keys therefore last for the
//! whole boot, and a renewal is one rename for each certificate: no reader can meet a pair that does not match.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use rustix::process::{getegid, geteuid, getgroups};

use crate::{
    config::Config,
    disk::{self, Owner},
    model::Moment,
    net::{Host, HostNames},
    pki::{Authority, CA_FILE, Credentials, Identity, Leaf, NODE_ROLE, PkiError, kept_or_new_key},
};

/// A wall clock that strays this far from the monotonic one has been stepped.
const CLOCK_STEP: Duration = Duration::from_secs(60);

/// Everything that goes into the certificates. Any change to it renews them.
#[derive(Clone, PartialEq)]
pub struct Subject {
    name: String,
    etcd_sans: Vec<Host>,
    api_sans: Vec<Host>,
    lifetime: Duration,
    etcd_ca: Authority,
    machine_ca: Authority,
    machine_cas: Vec<rustls::pki_types::CertificateDer<'static>>,
    /// The user that etcd runs as, if it is not the agent's.
    reader: Option<u32>,
    client_group: Option<u32>,
}

impl Subject {
    pub fn new(
        config: &Config,
        names: &HostNames,
        hosts: impl Iterator<Item = Host>,
        reader: Option<u32>,
    ) -> Subject {
        let loopback = [
            IpAddr::V4(Ipv4Addr::LOCALHOST),
            IpAddr::V6(Ipv6Addr::LOCALHOST),
        ]
        .map(Host::Address);
        let own_names =
            [&names.short, &names.full, "localhost"].map(|name| Host::Name(name.to_owned()));
        let common: Vec<Host> = hosts.chain(loopback).chain(own_names).collect();
        let with = |extra: &[Host]| {
            let mut sans = [&common, extra].concat();
            sans.sort();
            sans.dedup();
            sans
        };
        Subject {
            name: names.short.clone(),
            etcd_sans: with(&config.quorum.extra_sans),
            api_sans: with(&config.api_sans),
            lifetime: config.quorum.certificate_lifetime,
            etcd_ca: config.etcd_ca.clone(),
            machine_ca: config.machine_ca.clone(),
            machine_cas: config.machine_cas(),
            reader,
            client_group: client_group(config).ok().flatten(),
        }
    }
}

/// The ID of `certificates.clientGroup`, if this agent can give a file to that group.
pub fn client_group(config: &Config) -> Result<Option<u32>, String> {
    let Some(name) = &config.quorum.client_group else {
        return Ok(None);
    };
    // A static binary has no NSS, so only the file counts.
    let listed = || {
        let groups = fs::read_to_string("/etc/group").ok()?;
        groups.lines().find_map(|line| {
            line.strip_prefix(name)?
                .strip_prefix(':')?
                .split(':')
                .nth(1)?
                .parse()
                .ok()
        })
    };
    let group: u32 = name
        .parse()
        .ok()
        .or_else(listed)
        .filter(|id| *id < u32::MAX)
        .ok_or(format!("/etc/group has no group {name}"))?;
    let is_member = getgroups()
        .into_iter()
        .flatten()
        .chain([getegid()])
        .any(|own| own.as_raw() == group);
    // In a user namespace, even root has only the groups that are mapped there.
    let is_mapped = fs::read_to_string("/proc/self/gid_map").map_or(true, |map| {
        let numbers: Vec<u64> = map
            .split_whitespace()
            .filter_map(|number| number.parse().ok())
            .collect();
        numbers
            .as_chunks()
            .0
            .iter()
            .any(|[first, _, count]| (*first..first + count).contains(&group.into()))
    });
    if (is_member || geteuid().is_root()) && is_mapped {
        Ok(Some(group))
    } else {
        Err(format!("this agent cannot give a file to group {name}"))
    }
}

pub struct CertManager {
    directory: PathBuf,
    issued: Option<(Subject, SystemTime, Moment)>,
}

impl CertManager {
    pub fn new(directory: PathBuf) -> CertManager {
        CertManager {
            directory,
            issued: None,
        }
    }

    /// The user that the keys were last given to.
    pub fn reader(&self) -> Option<u32> {
        fs::metadata(self.directory.join("peer.key"))
            .ok()
            .map(|key| key.uid())
            .filter(|owner| *owner != geteuid().as_raw())
    }

    /// Issues new certificates if it is time to, and returns the credentials made from them.
    pub fn refresh(
        &mut self,
        subject: Subject,
        wall: SystemTime,
        now: Moment,
    ) -> Result<Option<Credentials>, PkiError> {
        if let Some((issued_for, issued_at, since)) = &self.issued {
            let (age, half_life) = (now.since(*since), subject.lifetime / 2);
            let drift = wall
                .duration_since(*issued_at + age)
                .unwrap_or_else(|behind| behind.duration());
            if *issued_for == subject && age + drift < half_life && drift < CLOCK_STEP {
                return Ok(None);
            }
        }
        self.issued = None;
        let credentials = self.issue(&subject, wall)?;
        self.issued = Some((subject, wall, now));
        Ok(Some(credentials))
    }

    fn issue(&self, subject: &Subject, now: SystemTime) -> Result<Credentials, PkiError> {
        disk::make_passing_dir(&self.directory, 0o755)?;
        disk::replace(
            &self.directory.join(CA_FILE),
            subject.etcd_ca.trusted_pem().as_bytes(),
            0o644,
            Owner::default(),
        )?;
        let etcd = Owner {
            user: subject.reader,
            group: subject.reader,
        };
        let clients = Owner {
            user: None,
            group: subject.client_group,
        };
        let (common_name, lifetime) = (Some(subject.name.as_str()), subject.lifetime);
        let leaf = |serves| Leaf {
            common_name,
            organizations: &[],
            sans: &subject.etcd_sans,
            serves,
            lifetime,
        };
        self.write_pair("server", &subject.etcd_ca, &leaf(true), etcd, now)?;
        let peer = self.write_pair("peer", &subject.etcd_ca, &leaf(true), etcd, now)?;
        let client = self.write_pair("client", &subject.etcd_ca, &leaf(false), clients, now)?;

        let node_leaf = Leaf {
            organizations: &[NODE_ROLE],
            sans: &subject.api_sans,
            ..leaf(true)
        };
        let node = subject.machine_ca.new_identity(&node_leaf, now)?;

        Ok(Credentials {
            etcd_client: client.client(&subject.etcd_ca.trusted, "h2")?,
            etcd_peer: peer.client(&subject.etcd_ca.trusted, "http/1.1")?,
            node_client: node.client(&subject.machine_cas, "h2")?,
            node_server: node.server(&subject.machine_cas)?,
            expires: now + lifetime,
        })
    }

    fn write_pair(
        &self,
        name: &str,
        ca: &Authority,
        leaf: &Leaf,
        owner: Owner,
        now: SystemTime,
    ) -> Result<Identity, PkiError> {
        let path = |extension| self.directory.join(name).with_extension(extension);
        let key = kept_or_new_key(&path("key"))?;
        let certificate = ca.issue(leaf, &key, now)?;
        let mode = if owner.user.is_none() && owner.group.is_some() {
            0o640
        } else {
            0o600
        };
        disk::replace(&path("key"), key.serialize_pem().as_bytes(), mode, owner)?;
        disk::replace(
            &path("crt"),
            certificate.pem().as_bytes(),
            0o644,
            Owner::default(),
        )?;
        Ok(Identity::new(&certificate, &key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config, model::NodeId};

    #[test]
    fn renewal_follows_half_life_clock_steps_and_addresses_and_keeps_the_key() {
        let (directory, start) = (tempfile::tempdir().unwrap(), SystemTime::now());
        let blueprint = config::Blueprint {
            name: "test",
            peers: &[Host::Name("cp1".to_owned())],
            ..Default::default()
        };
        let config = Config::parse(
            config::generate(&blueprint, start)
                .unwrap()
                .machine_config
                .as_bytes(),
        )
        .unwrap();
        let (names, mut keeper) = (
            HostNames::choose(None, "cp1", NodeId(1)),
            CertManager::new(directory.path().to_owned()),
        );
        let hours = |count: u64| Duration::from_secs(count * 3600);
        let mut renews = |address: u8, wall: u64, monotonic: u64| {
            let subject = Subject::new(
                &config,
                &names,
                [Host::Address([10, 0, 0, address].into())].into_iter(),
                None,
            );
            keeper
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
    }
}
