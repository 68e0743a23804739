//! A real kube-apiserver on the lab's own address, as etcd's client.

use std::{
    fs::File,
    path::Path,
    process::{Child, Command},
};

use serde_json::Value;

use crate::{Ca, Checked, HUB, Lab, https};

pub struct ApiServer {
    server: Child,
    ca: Ca,
}

impl ApiServer {
    /// `pki` holds `ca.crt`, `client.crt` and `client.key`. The server claims to be at
    /// `advertised`.
    pub fn start(
        lab: &Lab,
        ca: &Ca,
        etcd_servers: &str,
        pki: &Path,
        advertised: &str,
    ) -> ApiServer {
        let serving = ca.issue(&[HUB], |_| {});
        let files = [
            ("tls-cert-file", lab.file("api.crt", serving.crt)),
            ("tls-private-key-file", lab.file("api.key", &serving.key)),
            (
                "service-account-key-file",
                lab.file("accounts.crt", &ca.0.crt),
            ),
            (
                "service-account-signing-key-file",
                lab.file("accounts.key", &ca.0.key),
            ),
            ("client-ca-file", lab.file("ca.crt", &ca.0.crt)),
            ("etcd-cafile", pki.join("ca.crt")),
            ("etcd-certfile", pki.join("client.crt")),
            ("etcd-keyfile", pki.join("client.key")),
        ];
        let mut command = Command::new(lab.tool("kubernetes/kube-apiserver"));
        command.args([
            format!("--etcd-servers={etcd_servers}"),
            format!("--advertise-address={advertised}"),
        ]);
        command.args([
            "--authorization-mode=RBAC",
            "--service-account-issuer=lab",
            "--service-cluster-ip-range=10.96.0.0/24",
        ]);
        command.args(files.map(|(flag, path)| format!("--{flag}={}", path.display())));
        let server = command
            .stderr(File::create(lab.dir.join("apiserver.log")).unwrap())
            .spawn()
            .unwrap();
        ApiServer {
            server,
            ca: ca.clone(),
        }
    }

    /// Sends a request as an administrator. Returns the status and the reply.
    pub fn call(&self, request: &str, body: &str) -> Checked<(u16, Value)> {
        let tls = self
            .ca
            .client(Some(&self.ca.issue_for_role("system:masters")));
        https(&format!("{HUB}:6443"), tls, request, body)
            .map(|(status, reply)| (status, serde_json::from_str(&reply).unwrap_or_default()))
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        self.server
            .kill()
            .and_then(|()| self.server.wait())
            .unwrap();
    }
}
