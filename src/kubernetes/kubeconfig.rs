//! Kubeconfigs: for the programs on this node, and for an administrator.

use std::{net::SocketAddr, time::SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value as Json;

use crate::{
    config::kubernetes::Settings,
    pki::{Leaf, PkiError},
};

/// Its members have every right, whatever the cluster's roles say.
pub const MASTERS: &str = "system:masters";

/// It names files, which a program reads again once they are renewed.
pub fn for_program(api_server: SocketAddr) -> String {
    let server = format!("https://{api_server}");
    let user = ["client-certificate: client.crt", "client-key: client.key"].map(str::to_owned);
    text(
        "local",
        "local",
        &server,
        "certificate-authority: ca.crt",
        user,
    )
}

/// With a new certificate, and with the names that Talos gives.
pub fn for_admin(settings: &Settings, cluster: &str, now: SystemTime) -> Result<String, PkiError> {
    let ca = settings.ca.authority()?;
    let left_of_ca = ca.not_after.duration_since(now).unwrap_or_default();
    let leaf = Leaf {
        common_name: Some("admin"),
        ..Leaf::client(&[MASTERS], settings.admin_lifetime.min(left_of_ca))
    };
    let pair = ca.issue_with_new_key(&leaf, now)?;

    let data = |key: &str, pem: &str| format!("{key}-data: {}", BASE64_STANDARD.encode(pem));
    let trust = data("certificate-authority", &settings.ca.trusted());
    let user = [
        data("client-certificate", &pair.certificate),
        data("client-key", &pair.key),
    ];
    let context = format!("admin@{cluster}");
    Ok(text(cluster, &context, &settings.endpoint, &trust, user))
}

fn text(cluster: &str, context: &str, server: &str, trust: &str, user: [String; 2]) -> String {
    // JSON is YAML, and quotes whatever needs it.
    let [cluster, context, server] = [cluster, context, server].map(Json::from);
    let [certificate, key] = user;
    format!(
        "apiVersion: v1
kind: Config
clusters:
  - name: {cluster}
    cluster:
      server: {server}
      {trust}
users:
  - name: {context}
    user:
      {certificate}
      {key}
contexts:
  - name: {context}
    context:
      cluster: {cluster}
      user: {context}
      namespace: default
current-context: {context}
"
    )
}
