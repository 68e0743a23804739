//! The secrets of a Kubernetes cluster that the agents run, and a real kubectl for it.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::PKCS_ECDSA_P256_SHA256;
use serde_json::json;

use crate::{Ca, Checked, Lab, Node, SUBNET, ensure, eventually, run};

pub const PROGRAMS: [&str; 3] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

pub struct ControlPlane {
    lab: Arc<Lab>,
    pub ca: Ca,
    pub aggregator_ca: Ca,
    /// The private key of the service accounts, as PEM.
    pub accounts_key: String,
    /// It starts as one that the lab has issued.
    pub kubeconfig: PathBuf,
    pub port: u16,
}

impl ControlPlane {
    pub const TOKEN: &str = "abcdef.0123456789abcdef";

    pub fn new(lab: &Arc<Lab>) -> ControlPlane {
        let ca = Ca::new("kubernetes", &PKCS_ECDSA_P256_SHA256);
        let admin = ca.issue_for_role("system:masters");
        let data = |pem: &str| BASE64_STANDARD.encode(pem);
        let user = json!({"client-certificate-data": data(&admin.crt), "client-key-data": data(&admin.key)});
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": {"certificate-authority-data": data(&ca.0.crt)}}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        ControlPlane {
            lab: lab.clone(),
            aggregator_ca: Ca::new("front-proxy", &PKCS_ECDSA_P256_SHA256),
            accounts_key: Ca::new("accounts", &PKCS_ECDSA_P256_SHA256).0.key,
            kubeconfig: lab.file("kubeconfig", kubeconfig.to_string()),
            port: 6443,
            ca,
        }
    }

    /// A config with Kubernetes on, whose endpoint is host 1. `cluster` is more lines for that
    /// section.
    pub fn config_text(&self, cluster: &str, quorum: &str) -> String {
        let keys = format!(
            "controlPlane: {{endpoint: 'https://10.77.0.1:6443'}}\nca: {}\naggregatorCA: {}\n\
             serviceAccount: {{key: {}}}\ntoken: {}\nsecretboxEncryptionSecret: {}\n{cluster}",
            self.ca.as_yaml(),
            self.aggregator_ca.as_yaml(),
            BASE64_STANDARD.encode(&self.accounts_key),
            ControlPlane::TOKEN,
            BASE64_STANDARD.encode([7; 32]),
        );
        let quorum = format!("kubernetes: {{enabled: true}}\n{quorum}");
        let plain = self
            .lab
            .config_text(&format!("advertisedSubnets: [{SUBNET}]"), &quorum);
        let section = format!("cluster:\n  {}\n", keys.replace('\n', "\n  "));
        plain.replacen("cluster:\n", &section, 1)
    }

    /// Starts the agent with the lab's programs, unless the host has been given others.
    pub fn start(&self, node: &mut Node, config: &Path) {
        node.kubernetes
            .get_or_insert_with(|| self.lab.tool("kubernetes"));
        node.start(config);
    }

    /// Asks the API server at this address.
    pub fn kubectl(&self, address: impl ToString, words: &str) -> Checked<String> {
        let server = format!("--server=https://{}:{}", address.to_string(), self.port);
        let ran = run(Command::new(self.lab.tool("kubectl"))
            .args([&server, "--request-timeout=20s", "--kubeconfig"])
            .arg(&self.kubeconfig)
            .args(words.split(' ')));
        ensure(ran.ok, &ran.stderr).map(|()| ran.stdout)
    }

    /// Waits until kubectl succeeds, and returns what it printed.
    #[track_caller]
    pub fn until(&self, node: &Node, words: &str) -> String {
        eventually(words, || self.kubectl(node.address(), words))
    }
}

impl Node {
    /// Waits until the programs are ready, and no change to them is pending.
    #[track_caller]
    pub fn runs_kubernetes(&self) -> serde_json::Value {
        self.until("runs Kubernetes", |status| {
            let kubernetes = &status["kubernetes"];
            kubernetes["blocker"].is_null() && kubernetes["programs"][0]["ready"] == true
        })
    }
}
