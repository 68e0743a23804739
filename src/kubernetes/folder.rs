//! The folder in which one program runs: its config files, and the certificates that the node issues
//! to it. The program's user may read it and nobody else, and only the agent writes to it.

use std::{
    net::Ipv4Addr,
    os::unix::fs::chown,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustix::process::geteuid;

use super::{client::Client, kubeconfig::MASTERS, recipe::Recipe, situation::Situation};
use crate::{
    disk::{self, At, DiskError, Owner, Stamp},
    model::{Token, kubernetes::Program},
    net::Host,
    paths::Paths,
    pki::{Authority, Leaf, PkiError, kept_or_new_key, to_pem},
    process::executable::{can_enter, is_mapped},
};

/// Neither Debian nor systemd hands out the IDs from here to 61183.
const FIRST_USER: u32 = 60601;
/// A client of the API keeps its connection for up to five minutes after a renewal.
const SHORTEST_FOR_CLIENTS: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
pub enum FolderError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error("cannot set up TLS: {0}")]
    Client(#[from] reqwest::Error),
}

pub struct Folder {
    program: Program,
    pub path: PathBuf,
    /// `None` when the program has to run as the agent's own user.
    pub user: Option<u32>,
    filled: Option<Filled>,
}

struct Filled {
    recipe: Token,
    situation: Arc<Situation>,
    stamps: Vec<Option<Stamp>>,
    client: Client,
}

impl Folder {
    pub fn new(program: Program, paths: &Paths) -> Folder {
        let user = FIRST_USER + program as u32;
        let can_switch = geteuid().is_root() && is_mapped(user) && can_enter(user, &paths.run());
        Folder {
            program,
            path: paths.kubernetes_run().join(program.to_string()),
            user: can_switch.then_some(user),
            filled: None,
        }
    }

    /// The agent's own way to the program.
    pub fn client(&self) -> Option<&Client> {
        Some(&self.filled.as_ref()?.client)
    }

    pub fn remove(&mut self) -> Result<(), DiskError> {
        self.filled = None;
        disk::remove_tree(&self.path)
    }

    /// Writes all the files, unless they are current.
    pub fn fill(
        &mut self,
        id: Token,
        recipe: &Recipe,
        situation: &Arc<Situation>,
    ) -> Result<(), FolderError> {
        if let Some(filled) = &self.filled
            && filled.recipe == id
            && Arc::ptr_eq(&filled.situation.config, &situation.config)
            && Arc::ptr_eq(&filled.situation.credentials, &situation.credentials)
            && filled.stamps == self.stamps()
        {
            return Ok(());
        }

        disk::make_passing_dir(&self.path, 0o750)?;
        chown(&self.path, None, self.user).at("change the owner of", &self.path)?;
        for (name, content) in &recipe.files {
            self.write(name, content)?;
        }
        let ca = recipe.ca.authority()?;
        self.issue_certificates(&ca, recipe, situation)?;

        let own = client_leaf("quorumd", &[MASTERS], situation);
        let identity = ca.new_identity(&own, SystemTime::now())?;
        let tls = identity.client(&ca.trusted, "http/1.1")?;
        self.filled = Some(Filled {
            recipe: id,
            situation: situation.clone(),
            stamps: self.stamps(),
            client: Client::new(recipe.socket, &tls)?,
        });
        Ok(())
    }

    /// These change when any file is deleted, written to or given away.
    fn stamps(&self) -> Vec<Option<Stamp>> {
        let files = disk::entries(&self.path).unwrap_or_default();
        files.iter().map(|file| Stamp::of(file)).collect()
    }

    /// The subjects are Talos's.
    fn issue_certificates(
        &self,
        ca: &Authority,
        recipe: &Recipe,
        situation: &Situation,
    ) -> Result<(), FolderError> {
        let name = self.program.to_string();
        let is_api_server = self.program == Program::ApiServer;
        let mut sans = vec![
            Host::Name("localhost".to_owned()),
            Host::Address(Ipv4Addr::LOCALHOST.into()),
            Host::Address(recipe.socket.ip()),
        ];
        if is_api_server {
            sans.extend(recipe.hosts());
            sans.extend(api_hosts(situation));
        }
        sans.sort();
        sans.dedup();
        let server = Leaf {
            common_name: Some(&name),
            organizations: if is_api_server { &["kube-master"] } else { &[] },
            sans: &sans,
            serves: true,
            lifetime: situation.config.quorum.certificates.lifetime,
        };
        self.issue("server", ca, &server)?;

        let Some(aggregator_ca) = &recipe.aggregator_ca else {
            let user = format!("system:{name}");
            return self.issue("client", ca, &client_leaf(&user, &[&user], situation));
        };
        let kubelet = client_leaf("apiserver-kubelet-client", &[MASTERS], situation);
        self.issue("kubelet-client", ca, &kubelet)?;
        let proxy = client_leaf("front-proxy-client", &[], situation);
        self.issue("front-proxy-client", &aggregator_ca.authority()?, &proxy)?;

        let etcd_ca = &situation.config.etcd_ca;
        self.write("etcd-ca.crt", &etcd_ca.trusted_pem())?;
        self.issue("etcd-client", etcd_ca, &client_leaf(&name, &[], situation))
    }

    /// The key is kept, so that no reader can meet a pair that does not match.
    fn issue(&self, name: &str, ca: &Authority, leaf: &Leaf) -> Result<(), FolderError> {
        let key_name = format!("{name}.key");
        let key = kept_or_new_key(&self.path.join(&key_name))?;
        let identity = ca.issue(leaf, &key, SystemTime::now())?;
        self.write(&key_name, &key.serialize_pem())?;
        Ok(self.write(&format!("{name}.crt"), &to_pem(&identity.chain))?)
    }

    fn write(&self, name: &str, content: &str) -> Result<(), DiskError> {
        let owner = Owner {
            user: None,
            group: self.user,
        };
        let mode = if self.user.is_some() { 0o640 } else { 0o600 };
        disk::replace(&self.path.join(name), content.as_bytes(), mode, owner)
    }
}

fn client_leaf<'a>(name: &'a str, groups: &'a [&'a str], situation: &Situation) -> Leaf<'a> {
    let lifetime = situation.config.quorum.certificates.lifetime;
    Leaf {
        common_name: Some(name),
        ..Leaf::client(groups, lifetime.max(SHORTEST_FOR_CLIENTS))
    }
}

/// The hosts that the API server's certificate follows without a restart.
fn api_hosts(situation: &Situation) -> Vec<Host> {
    const SERVICE: [&str; 3] = ["kubernetes", "kubernetes.default", "kubernetes.default.svc"];
    let place = &situation.place;
    let names = SERVICE
        .into_iter()
        .chain([&*place.names.short, &place.names.full]);
    let mut hosts = Vec::from_iter(names.map(|name| Host::Name(name.to_owned())));
    hosts.extend(place.addresses.iter().copied().map(Host::Address));
    if let Some(settings) = situation.settings() {
        let domain = &settings.network.dns_domain;
        hosts.push(Host::Name(format!("kubernetes.default.svc.{domain}")));
        hosts.extend(settings.sans.iter().cloned());
    }
    hosts
}
