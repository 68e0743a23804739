//! Kubernetes's CAs, the key of its service accounts, and the token of its workers.

use serde::{Deserialize, Serialize};

use crate::{
    config::{documents::Documents, field::Field, problem::Problem},
    pki::{self, Authority, PkiError},
};

/// A CA as PEM files, in the form that Go reads.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ca {
    /// The issuing certificate comes first.
    pub certificates: String,
    pub key: String,
    /// More CAs whose clients are let in.
    pub accepted: String,
}

impl Ca {
    pub fn authority(&self) -> Result<Authority, PkiError> {
        Authority::from_pem(self.certificates.as_bytes(), self.key.as_bytes())
    }

    pub fn issuing_certificate(&self) -> &str {
        let mut blocks = self
            .certificates
            .split_inclusive("-----END CERTIFICATE-----\n");
        blocks.next().unwrap_or_default()
    }

    pub fn trusted(&self) -> String {
        self.certificates.clone() + &self.accepted
    }
}

#[derive(PartialEq)]
pub struct ServiceAccounts {
    pub key: String,
    /// The PEM of every key whose tokens are taken.
    pub public_keys: String,
    /// New tokens name the first.
    pub issuers: Vec<String>,
    pub audiences: Vec<String>,
}

/// A bootstrap token.
#[derive(PartialEq)]
pub struct Token {
    pub id: String,
    pub secret: String,
}

pub fn cluster_ca(documents: &Documents, cluster: &Field) -> Result<Ca, Problem> {
    let accepted = cluster.get("acceptedCAs")?;
    if let Some(document) = documents.in_place_of("KubeAPIServerCAConfig", &[&accepted])? {
        return ca_of_document(document);
    }
    let items = accepted.items()?;
    let accepted: Result<Vec<Field>, _> = items.iter().map(|item| item.get("crt")).collect();
    ca(&cluster.get("ca")?, "crt", &accepted?)
}

pub fn aggregator_ca(documents: &Documents, cluster: &Field) -> Result<Ca, Problem> {
    let legacy = cluster.get("aggregatorCA")?;
    match documents.in_place_of("KubeAggregatorCAConfig", &[&legacy])? {
        Some(document) => ca_of_document(document),
        None => ca(&legacy, "crt", &[]),
    }
}

fn ca_of_document(document: &Field) -> Result<Ca, Problem> {
    let accepted = document.get("acceptedCAs")?.items()?;
    ca(&document.get("issuingCA")?, "cert", &accepted)
}

fn ca(field: &Field, certificate_key: &str, accepted: &[Field]) -> Result<Ca, Problem> {
    field.needed_by_kubernetes()?;
    let authority = field.authority(certificate_key)?;
    let mut accepted_pem = String::new();
    for item in accepted {
        accepted_pem += &pki::to_pem(&item.certificates()?);
    }
    Ok(Ca {
        certificates: authority.trusted_pem(),
        key: converted(&field.get("key")?, pki::private_key_pem)?,
        accepted: accepted_pem,
    })
}

fn converted(
    key: &Field,
    convert: fn(&[u8]) -> Result<String, PkiError>,
) -> Result<String, Problem> {
    convert(&key.pem()?).map_err(|error| key.problem(error.to_string()))
}

pub fn root_bundle(documents: &Documents) -> Result<Option<String>, Problem> {
    let Some(document) = documents.single("KubeAPIServerCAConfig")? else {
        return Ok(None);
    };
    let bundle = document.get("rootCABundle")?;
    if !bundle.is_set() {
        return Ok(None);
    }
    Ok(Some(pki::to_pem(&bundle.certificates()?)))
}

pub fn service_accounts(
    documents: &Documents,
    cluster: &Field,
    endpoint: &str,
) -> Result<ServiceAccounts, Problem> {
    let legacy = cluster.get("serviceAccount")?;
    let Some(document) = documents.in_place_of("KubeServiceAccountConfig", &[&legacy])? else {
        return issued_by(&legacy.get("key")?, endpoint);
    };
    let [issuer, accepted] = document.pick(["issuer", "accepted"])?;
    let url = issuer.get("issuerURL")?.required_text()?;
    let mut accounts = issued_by(&issuer.get("privateKey")?, url)?;

    let [keys, issuers, audiences] = accepted.pick(["publicKeys", "issuers", "audiences"])?;
    for key in keys.items()? {
        accounts.public_keys += &String::from_utf8_lossy(&key.pem()?);
        accounts.public_keys += "\n";
    }
    let texts = |list: &Field| list.parse_each("text", |text| Some(text.to_owned()));
    accounts.issuers.extend(texts(&issuers)?);
    if audiences.is_set() {
        accounts.audiences = texts(&audiences)?;
    }
    Ok(accounts)
}

fn issued_by(key: &Field, issuer: &str) -> Result<ServiceAccounts, Problem> {
    key.needed_by_kubernetes()?;
    Ok(ServiceAccounts {
        key: converted(key, pki::private_key_pem)?,
        public_keys: converted(key, pki::token_verifier_pem)?,
        issuers: vec![issuer.to_owned()],
        audiences: vec![issuer.to_owned()],
    })
}

pub fn token(field: &Field) -> Result<Option<Token>, Problem> {
    let Some(text) = field.text()? else {
        return Ok(None);
    };
    let is_part = |part: &str, length| {
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
        part.len() == length && part.bytes().all(is_allowed)
    };
    match text.trim().split_once('.') {
        Some((id, secret)) if is_part(id, 6) && is_part(secret, 16) => Ok(Some(Token {
            id: id.to_owned(),
            secret: secret.to_owned(),
        })),
        // The message does not quote it, since a token with one slip in it is still a secret.
        _ => Err(field.problem("must be 6 lower-case letters or digits, a dot, and 16 more")),
    }
}
