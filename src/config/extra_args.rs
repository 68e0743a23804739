//! A program's `extraArgs`, and the flags that etcd's may not set.

use super::{field::Field, problem::Problem};
use crate::model::ExtraArgs;

/// The flags that quorumd sets. Talos denies these too.
const MANAGED: [&str; 17] = [
    "name",
    "data-dir",
    "auto-tls",
    "peer-auto-tls",
    "listen-peer-urls",
    "listen-client-urls",
    "client-cert-auth",
    "peer-client-cert-auth",
    "cert-file",
    "key-file",
    "trusted-ca-file",
    "peer-cert-file",
    "peer-key-file",
    "peer-trusted-ca-file",
    "experimental-initial-corrupt-check",
    "experimental-compact-hash-check-enabled",
    "experimental-watch-progress-notify-interval",
];

pub fn read(field: &Field) -> Result<ExtraArgs, Problem> {
    read_with(field, "an etcd flag", denial)
}

/// Reads the flags of any program. `denial` says why a config may not set one.
pub fn read_with(
    field: &Field,
    what: &str,
    denial: impl Fn(&str, &[String]) -> Option<&'static str>,
) -> Result<ExtraArgs, Problem> {
    let mut args = ExtraArgs::new();
    for (flag, value) in field.entries()? {
        if !is_flag_name(flag) {
            return Err(value.problem(format!(
                "is not the name of {what}; write it in lower case, without dashes before it"
            )));
        }
        let values = flag_values(&value)?;
        let has_nul = values.iter().any(|value| value.contains('\0'));
        let reason = denial(flag, &values).or(has_nul.then_some("its value has a NUL"));
        if let Some(reason) = reason {
            return Err(value.problem(format!("{flag} cannot be set: {reason}")));
        }
        args.insert(flag.to_owned(), values);
    }
    Ok(args)
}

fn is_flag_name(text: &str) -> bool {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    is_plain && text.starts_with(|first: char| first.is_ascii_lowercase())
}

/// A flag has one value, or a list of them.
fn flag_values(field: &Field) -> Result<Vec<String>, Problem> {
    let items = if field.is_list() {
        field.items()?
    } else {
        vec![field.clone()]
    };
    let mut values = Vec::new();
    for item in items {
        values.push(item.text()?.unwrap_or_default().to_owned());
    }
    Ok(values)
}

/// Why a config may not give etcd this flag, if it may not.
pub(super) fn denial(flag: &str, values: &[String]) -> Option<&'static str> {
    if MANAGED.contains(&flag) {
        return Some("quorumd sets it");
    }
    if flag.starts_with("initial-cluster") || flag.starts_with("discovery") {
        return Some("quorumd founds and joins by itself");
    }
    Some(match flag {
        "initial-advertise-peer-urls" => "choose the address with cluster.etcd.advertisedSubnets",
        "force-new-cluster" => "each restart would evict every other member",
        "strict-reconfig-check" if values != ["true"] => "that check guards quorum",
        "wal-dir" => "quorumd reads the member's identity from the WAL in the data directory",
        "config-file" => "etcd would ignore every flag that quorumd gives it",
        "version" | "help" | "proxy" => "etcd would not serve",
        _ => return None,
    })
}
