//! Each program's flags and files, as they follow from the config. Pure.
//!
//! A program runs in the folder that has its files, so a recipe is the same on every node.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::kubeconfig;
use crate::{
    config::kubernetes::{Ca, Settings},
    hash,
    model::{ExtraArgs, Token, kubernetes::Program},
    net::Host,
};

/// A config's values for these are added to quorumd's own. For other flags they replace them.
const MERGED: [&str; 3] = [
    "authorization-mode",
    "enable-admission-plugins",
    "controllers",
];
const API_SERVER_CONFIG: &str = "apiserver.config.k8s.io/v1";

/// It is stored, so that a node can go back to it when the config has moved on.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recipe {
    pub flags: ExtraArgs,
    pub env: BTreeMap<String, String>,
    /// By name. The certificates that the node issues are not among them.
    pub files: BTreeMap<String, String>,
    /// Where this node reaches the program.
    pub socket: SocketAddr,
    pub ca: Ca,
    /// The control plane's URL. Only the API server has this, and the next.
    pub endpoint: Option<String>,
    pub aggregator_ca: Option<Ca>,
}

impl Recipe {
    /// `None` for a program that is not to run.
    pub fn new(settings: &Settings, program: Program) -> Option<Recipe> {
        let given = settings.programs.get(&program)?;
        let mut recipe = Recipe {
            flags: ExtraArgs::new(),
            env: given.env.clone(),
            files: BTreeMap::new(),
            socket: socket_of(settings, program),
            ca: settings.ca.clone(),
            endpoint: None,
            aggregator_ca: None,
        };
        recipe.set_all(&[
            ("profiling", "false"),
            ("tls-cert-file", "server.crt"),
            ("tls-private-key-file", "server.key"),
            ("tls-min-version", "VersionTLS12"),
        ]);
        match program {
            Program::ApiServer => recipe.add_api_server(settings),
            Program::ControllerManager => recipe.add_controller_manager(settings),
            Program::Scheduler => recipe.add_scheduler(settings),
        }

        for (flag, values) in &given.flags {
            match recipe.flags.get(flag) {
                Some(own) if MERGED.contains(&flag.as_str()) => {
                    let merged = merged(own, values);
                    recipe.set(flag, &merged);
                }
                _ => _ = recipe.flags.insert(flag.clone(), values.clone()),
            }
        }
        Some(recipe)
    }

    pub fn id(&self) -> Token {
        hash::of_json(self)
    }

    /// The hosts that clients go on using for as long as this recipe runs, whatever the config has
    /// come to say: the endpoint's, and the addresses of the service `kubernetes`.
    pub fn hosts(&self) -> Vec<Host> {
        let lists = self
            .flags
            .get("service-cluster-ip-range")
            .into_iter()
            .flatten();
        let subnets = lists
            .flat_map(|list| list.split(','))
            .filter_map(|text| text.trim().parse().ok());
        let first_of = |subnet: IpNet| subnet.hosts().find(|host| *host != subnet.network());
        let mut hosts = Vec::from_iter(subnets.filter_map(first_of).map(Host::Address));

        let url = self
            .endpoint
            .as_ref()
            .and_then(|url| url.parse::<http::Uri>().ok());
        hosts.extend(url.and_then(|url| Host::parse(url.host()?)));
        hosts
    }

    fn set(&mut self, flag: &str, value: &str) {
        self.flags.insert(flag.to_owned(), vec![value.to_owned()]);
    }

    fn set_all(&mut self, flags: &[(&str, &str)]) {
        flags.iter().for_each(|(flag, value)| self.set(flag, value));
    }

    fn add_file(&mut self, flag: &str, name: &str, content: impl ToString) {
        self.files.insert(name.to_owned(), content.to_string());
        self.set(flag, name);
    }

    fn add_api_server(&mut self, settings: &Settings) {
        self.set_all(&[
            ("allow-privileged", "true"),
            ("enable-admission-plugins", "NodeRestriction"),
            ("enable-bootstrap-token-auth", "true"),
            ("etcd-cafile", "etcd-ca.crt"),
            ("etcd-certfile", "etcd-client.crt"),
            ("etcd-keyfile", "etcd-client.key"),
            ("kubelet-client-certificate", "kubelet-client.crt"),
            ("kubelet-client-key", "kubelet-client.key"),
            (
                "kubelet-preferred-address-types",
                "InternalIP,ExternalIP,Hostname",
            ),
            ("proxy-client-cert-file", "front-proxy-client.crt"),
            ("proxy-client-key-file", "front-proxy-client.key"),
            ("requestheader-allowed-names", "front-proxy-client"),
            ("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
            ("requestheader-group-headers", "X-Remote-Group"),
            ("requestheader-username-headers", "X-Remote-User"),
            (
                "service-cluster-ip-range",
                &joined(&settings.network.services),
            ),
            // This node has no kube-proxy, so a service's own address leads nowhere.
            ("enable-aggregator-routing", "true"),
            // Open watches would otherwise hold up each stop until it is killed.
            ("shutdown-watch-termination-grace-period", "2s"),
        ]);
        self.add_file("client-ca-file", "ca.crt", settings.ca.trusted());
        let aggregator_ca = &settings.aggregator_ca;
        self.add_file(
            "requestheader-client-ca-file",
            "aggregator-ca.crt",
            aggregator_ca.trusted(),
        );
        self.aggregator_ca = Some(aggregator_ca.clone());
        self.endpoint = Some(settings.endpoint.clone());

        self.add_authentication(settings);
        self.add_authorization(settings);
        self.add_audit(settings);
        let policies = &settings.policies;
        if !policies.admission.is_empty() {
            let plugins = json!({"plugins": policies.admission});
            let file = document(API_SERVER_CONFIG, "AdmissionConfiguration", plugins);
            self.add_file("admission-control-config-file", "admission.json", file);
        }
        if let Some(resources) = &policies.encryption {
            let resources = json!({"resources": resources});
            let file = document(API_SERVER_CONFIG, "EncryptionConfiguration", resources);
            self.add_file("encryption-provider-config", "encryption.json", file);
        }
    }

    fn add_authentication(&mut self, settings: &Settings) {
        let accounts = &settings.service_accounts;
        self.add_file(
            "service-account-signing-key-file",
            "accounts.key",
            &accounts.key,
        );
        self.add_file(
            "service-account-key-file",
            "accounts.pub",
            &accounts.public_keys,
        );
        self.flags.insert(
            "service-account-issuer".to_owned(),
            accounts.issuers.clone(),
        );
        self.flags
            .insert("api-audiences".to_owned(), accounts.audiences.clone());

        let given = settings.policies.authentication.as_ref();
        // The API server takes this setting from the file or from the flag, and not from both.
        if given.is_none_or(|given| given["anonymous"].is_null()) {
            self.set("anonymous-auth", "false");
        }
        if let Some(given) = given {
            let file = document(
                API_SERVER_CONFIG,
                "AuthenticationConfiguration",
                given.clone(),
            );
            self.add_file("authentication-config", "authentication.json", file);
        }

        let Some(webhook) = &settings.policies.token_webhook else {
            return;
        };
        let flag = |name| format!("authentication-token-webhook-{name}");
        self.add_file(
            &flag("config-file"),
            "token-webhook.yaml",
            &webhook.kubeconfig,
        );
        for (name, value) in [
            ("version", &webhook.version),
            ("cache-ttl", &webhook.cache_ttl),
        ] {
            if let Some(value) = value {
                self.set(&flag(name), value);
            }
        }
    }

    fn add_authorization(&mut self, settings: &Settings) {
        let authorizers = &settings.policies.authorizers;
        if authorizers.is_empty() {
            return self.set("authorization-mode", "Node,RBAC");
        }
        let authorizers = json!({"authorizers": authorizers});
        let file = document(API_SERVER_CONFIG, "AuthorizationConfiguration", authorizers);
        self.add_file("authorization-config", "authorization.json", file);
    }

    fn add_audit(&mut self, settings: &Settings) {
        let given = settings.policies.audit.clone();
        let policy = given.unwrap_or_else(|| json!({"rules": [{"level": "Metadata"}]}));
        let file = document("audit.k8s.io/v1", "Policy", policy);
        self.add_file("audit-policy-file", "audit.json", file);
        // The log shares etcd's disk, so it gets a quarter of the room that Talos gives it.
        self.set_all(&[
            ("audit-log-maxage", "30"),
            ("audit-log-maxbackup", "4"),
            ("audit-log-maxsize", "50"),
        ]);
    }

    /// The other two talk to this node's API server, which is never older than they are.
    fn add_client(&mut self, settings: &Settings) {
        let kubeconfig = kubeconfig::for_program(socket_of(settings, Program::ApiServer));
        self.add_file("authentication-kubeconfig", "kubeconfig", kubeconfig);
        self.files
            .insert("ca.crt".to_owned(), settings.ca.trusted());
        self.set_all(&[
            ("authorization-kubeconfig", "kubeconfig"),
            ("bind-address", "127.0.0.1"),
            ("leader-elect", "true"),
        ]);
    }

    fn add_controller_manager(&mut self, settings: &Settings) {
        self.add_client(settings);
        let network = &settings.network;
        self.set_all(&[
            ("allocate-node-cidrs", "true"),
            ("cluster-cidr", &joined(&network.pods)),
            ("configure-cloud-routes", "false"),
            ("controllers", "*,tokencleaner"),
            ("kubeconfig", "kubeconfig"),
            ("service-cluster-ip-range", &joined(&network.services)),
            ("use-service-account-credentials", "true"),
        ]);
        for (family, length, subnet_fits) in [
            (
                "ipv4",
                network.node_masks[0],
                IpAddr::is_ipv4 as fn(&IpAddr) -> bool,
            ),
            ("ipv6", network.node_masks[1], IpAddr::is_ipv6),
        ] {
            // The program refuses a length for a family that the pods do not have.
            if let Some(length) = length
                && network
                    .pods
                    .iter()
                    .any(|subnet| subnet_fits(&subnet.addr()))
            {
                self.set(
                    &format!("node-cidr-mask-size-{family}"),
                    &length.to_string(),
                );
            }
        }
        if settings.has_external_cloud_provider {
            self.set("cloud-provider", "external");
        }

        let ca = &settings.ca;
        let roots = settings.root_bundle.clone().unwrap_or_else(|| ca.trusted());
        self.add_file("root-ca-file", "roots.crt", roots);
        self.add_file(
            "cluster-signing-cert-file",
            "signer.crt",
            ca.issuing_certificate(),
        );
        self.add_file("cluster-signing-key-file", "signer.key", &ca.key);
        let accounts_key = &settings.service_accounts.key;
        self.add_file(
            "service-account-private-key-file",
            "accounts.key",
            accounts_key,
        );
    }

    fn add_scheduler(&mut self, settings: &Settings) {
        self.add_client(settings);
        let mut config = settings
            .policies
            .scheduler
            .clone()
            .unwrap_or_else(|| json!({}));
        if !config["clientConnection"].is_object() {
            config["clientConnection"] = json!({});
        }
        config["clientConnection"]["kubeconfig"] = "kubeconfig".into();
        let file = document(
            "kubescheduler.config.k8s.io/v1",
            "KubeSchedulerConfiguration",
            config,
        );
        self.add_file("config", "scheduler.json", file);
    }
}

/// Gives a mapping its version and its kind, unless it names its own.
fn document(api_version: &str, kind: &str, mut content: Json) -> Json {
    for (key, value) in [("apiVersion", api_version), ("kind", kind)] {
        if content[key].is_null() {
            content[key] = value.into();
        }
    }
    content
}

fn joined(subnets: &[IpNet]) -> String {
    Vec::from_iter(subnets.iter().map(IpNet::to_string)).join(",")
}

/// The API server refuses an authorizer that is named twice.
fn merged(own: &[String], given: &[String]) -> String {
    let mut items = Vec::new();
    for item in own.iter().chain(given).flat_map(|list| list.split(',')) {
        let item = item.trim();
        if !item.is_empty() && !items.contains(&item) {
            items.push(item);
        }
    }
    // Of two entries for one controller the first counts, so the config's must not come second.
    let is_turned_off = |item: &str| items.contains(&format!("-{item}").as_str());
    let kept = items.iter().copied().filter(|item| !is_turned_off(item));
    Vec::from_iter(kept).join(",")
}

fn socket_of(settings: &Settings, program: Program) -> SocketAddr {
    let flags = &settings.programs[&program].flags;
    let last = |flag: &str| flags.get(flag)?.last();
    let port = last("secure-port").and_then(|port| port.parse().ok());
    let usual_port = match program {
        Program::ApiServer => 6443,
        Program::ControllerManager => 10257,
        Program::Scheduler => 10259,
    };
    let address = match last("bind-address").map(|address| address.parse::<IpAddr>()) {
        Some(Ok(address)) if !address.is_unspecified() => address,
        _ => Ipv4Addr::LOCALHOST.into(),
    };
    SocketAddr::new(address, port.unwrap_or(usual_port))
}
