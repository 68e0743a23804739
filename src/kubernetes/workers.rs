//! The objects by which a kubelet trades the bootstrap token for a certificate. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value as Json, json};

use crate::config::kubernetes::{Object, Token};

/// On a token's Secret, with the token's ID. It tells the config's tokens from those of others.
const TOKEN_LABEL: &str = "quorumd.io/bootstrap-token";
const BOOTSTRAPPERS: &str = "system:bootstrappers:nodes";
const NODES: &str = "system:nodes";
const REQUESTS: &str = "system:certificates.k8s.io:certificatesigningrequests";

/// The names are Talos's, so a cluster that comes from Talos gets no second set.
pub fn objects(token: Option<&Token>) -> Vec<Object> {
    let mut objects = vec![
        binding(
            "node-bootstrapper",
            "system:node-bootstrapper",
            &[BOOTSTRAPPERS, NODES],
        ),
        binding(
            "approve-node-client-csr",
            &format!("{REQUESTS}:nodeclient"),
            &[BOOTSTRAPPERS],
        ),
        binding(
            "node-renewal",
            &format!("{REQUESTS}:selfnodeclient"),
            &[NODES],
        ),
    ];
    objects.extend(token.map(secret));
    objects.iter().filter_map(Object::new).collect()
}

/// Selects the Secrets of the tokens that earlier configs had.
pub fn former_tokens(token: Option<&Token>) -> String {
    match token {
        Some(token) => format!("{TOKEN_LABEL},{TOKEN_LABEL}!={}", token.id),
        None => TOKEN_LABEL.to_owned(),
    }
}

fn binding(name: &str, role: &str, groups: &[&str]) -> Json {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let subject = |group| json!({"apiGroup": RBAC, "kind": "Group", "name": group});
    json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": "ClusterRoleBinding",
        "metadata": {"name": format!("system-bootstrap-{name}")},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
        "subjects": Json::from_iter(groups.iter().map(subject)),
    })
}

fn secret(token: &Token) -> Json {
    let encoded = |text: &str| BASE64_STANDARD.encode(text);
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "bootstrap.kubernetes.io/token",
        "metadata": {
            "name": format!("bootstrap-token-{}", token.id),
            "namespace": "kube-system",
            "labels": {TOKEN_LABEL: token.id},
        },
        "data": {
            "token-id": encoded(&token.id),
            "token-secret": encoded(&token.secret),
            "usage-bootstrap-authentication": encoded("true"),
            "auth-extra-groups": encoded(BOOTSTRAPPERS),
        },
    })
}
