//! The settings that become Kubernetes's own config files. quorumd passes them on, and the
//! programs judge them.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value as Json, json};

use super::programs;
use crate::{
    config::{documents::Documents, field::Field, problem::Problem},
    model::{ExtraArgs, kubernetes::Program},
};

#[derive(PartialEq)]
pub struct Policies {
    /// Each plugin's name and configuration.
    pub admission: Vec<Json>,
    pub audit: Option<Json>,
    /// In the order in which they are asked. Empty for the default.
    pub authorizers: Vec<Json>,
    pub authentication: Option<Json>,
    pub token_webhook: Option<TokenWebhook>,
    /// The `resources` of the config for encryption at rest.
    pub encryption: Option<Json>,
    pub scheduler: Option<Json>,
}

#[derive(PartialEq)]
pub struct TokenWebhook {
    pub kubeconfig: String,
    pub version: Option<String>,
    pub cache_ttl: Option<String>,
}

/// `flags` are the API server's.
pub fn read(documents: &Documents, flags: &ExtraArgs) -> Result<Policies, Problem> {
    let cluster = documents.main.get("cluster")?;
    let api_server = cluster.get("apiServer")?;
    let legacy_audit = api_server.get("auditPolicy")?;
    let audit = match documents.in_place_of("KubeAuditPolicyConfig", &[&legacy_audit])? {
        Some(document) => document.get("configuration")?,
        None => legacy_audit,
    };
    let authentication = match documents.single("KubeAuthenticationConfig")? {
        Some(document) => document.get("configuration")?.object()?,
        None => None,
    };
    let webhook = documents.single("KubeAuthenticationWebhookConfig")?;
    let scheduler = programs::section(documents, Program::Scheduler)?;
    Ok(Policies {
        admission: admission(documents, &api_server)?,
        audit: audit.object()?,
        authorizers: authorizers(documents, &api_server, flags)?,
        authentication,
        token_webhook: webhook.map(token_webhook).transpose()?,
        encryption: encryption(documents, &cluster)?,
        scheduler: scheduler.get("config")?.object()?,
    })
}

/// The documents of a kind that may come several times, or else the items of the older list.
fn documents_or_items<'a>(
    documents: &Documents<'a>,
    kind: &str,
    legacy: &Field<'a>,
) -> Result<Vec<Field<'a>>, Problem> {
    let found: Vec<Field> = documents.all(kind).cloned().collect();
    if found.is_empty() {
        return legacy.items();
    }
    legacy.warn_if_outranked(kind);
    Ok(found)
}

fn admission<'a>(documents: &Documents<'a>, api_server: &Field<'a>) -> Result<Vec<Json>, Problem> {
    let legacy = api_server.get("admissionControl")?;
    let mut plugins = Vec::new();
    for plugin in documents_or_items(documents, "KubeAdmissionControlConfig", &legacy)? {
        let name = plugin.get("name")?.required_text()?;
        let configuration = plugin.get("configuration")?.object()?;
        plugins.push(json!({"name": name, "configuration": configuration}));
    }
    Ok(plugins)
}

fn authorizers<'a>(
    documents: &Documents<'a>,
    api_server: &Field<'a>,
    flags: &ExtraArgs,
) -> Result<Vec<Json>, Problem> {
    const KIND: &str = "KubeAuthorizerConfig";
    let legacy = api_server.get("authorizationConfig")?;
    let is_rival = |flag: &&String| flag.starts_with("authorization-");

    let mut authorizers = Vec::new();
    for field in documents_or_items(documents, KIND, &legacy)? {
        if let Some(flag) = flags.keys().find(is_rival) {
            return Err(field.problem(format!("cannot be set together with the flag {flag}")));
        }
        let [name, kind, webhook] = field.pick(["name", "type", "webhook"])?;
        let mut authorizer = json!({"name": name.required_text()?, "type": kind.required_text()?});
        if let Some(webhook) = webhook.object()? {
            authorizer["webhook"] = webhook;
        }
        authorizers.push(authorizer);
    }

    // As in Talos, only the documents can do without these two.
    if let Some(document) = documents.all(KIND).next() {
        if !authorizers.iter().any(|given| given["type"] == "RBAC") {
            document.warn(
                "no authorizer is RBAC, which the controller manager and the scheduler rely on",
            );
        }
    } else if !authorizers.is_empty() {
        for (place, (name, kind)) in [("node", "Node"), ("rbac", "RBAC")].into_iter().enumerate() {
            if !authorizers.iter().any(|given| given["type"] == kind) {
                authorizers.insert(place, json!({"name": name, "type": kind}));
            }
        }
    }
    Ok(authorizers)
}

fn token_webhook(document: &Field) -> Result<TokenWebhook, Problem> {
    let [kubeconfig, version, cache_ttl] = document.pick(["kubeconfig", "version", "cacheTTL"])?;
    Ok(TokenWebhook {
        kubeconfig: kubeconfig.required_text()?.to_owned(),
        version: version.text()?.map(str::to_owned),
        cache_ttl: cache_ttl.text()?.map(str::to_owned),
    })
}

/// The API server would refuse two providers in one item with a message that has their keys.
fn check_providers(resources: &Field) -> Result<(), Problem> {
    resources.needed_by_kubernetes()?;
    for resource in resources.items()? {
        for provider in resource.get("providers")?.items()? {
            if provider.entries()?.len() != 1 {
                return Err(provider.problem("must have one provider; start each with a dash"));
            }
        }
    }
    Ok(())
}

fn encryption(documents: &Documents, cluster: &Field) -> Result<Option<Json>, Problem> {
    let [secretbox, aescbc] =
        cluster.pick(["secretboxEncryptionSecret", "aescbcEncryptionSecret"])?;
    if let Some(document) =
        documents.in_place_of("KubeEtcdEncryptionConfig", &[&secretbox, &aescbc])?
    {
        let config = document.get("config")?;
        check_providers(&config.get("resources")?)?;
        return Ok(config.object()?.map(|config| config["resources"].clone()));
    }

    // The keys' names are stored with the data, so they have to be Talos's.
    let mut providers = Vec::new();
    for (field, provider, name, lengths) in [
        (&secretbox, "secretbox", "key2", &[32][..]),
        (&aescbc, "aescbc", "key1", &[16, 24, 32]),
    ] {
        let Some(secret) = field.text()?.map(str::trim) else {
            continue;
        };
        let key = BASE64_STANDARD.decode(secret).unwrap_or_default();
        if !lengths.contains(&key.len()) {
            return Err(field.problem("must be the base64 of 32 random bytes"));
        }
        providers.push(json!({provider: {"keys": [{"name": name, "secret": secret}]}}));
    }
    if providers.is_empty() {
        secretbox.warn("is missing, so Secrets are stored in etcd unencrypted");
        return Ok(None);
    }
    providers.push(json!({"identity": {}}));
    Ok(Some(
        json!([{"resources": ["secrets"], "providers": providers}]),
    ))
}
