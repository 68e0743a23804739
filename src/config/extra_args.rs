//! `cluster.etcd.extraArgs`, and the flags that it may not set.

use super::{field::Field, problem::Problem};
use crate::model::ExtraArgs;

/// Talos denies these too.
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
    let mut args = ExtraArgs::new();
    for (flag, value) in field.entries()? {
        let is_name = flag
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        if !is_name || !flag.starts_with(|first: char| first.is_ascii_lowercase()) {
            return Err(value.problem(
                "is not the name of an etcd flag; write it in lower case, without dashes before it",
            ));
        }
        let items = if value.is_list() {
            value.items()?
        } else {
            vec![value.clone()]
        };
        let texts = items
            .iter()
            .map(|item| Ok(item.text()?.unwrap_or_default().to_owned()));
        let values = texts.collect::<Result<Vec<String>, Problem>>()?;
        if let Some(reason) = denial(flag, &values) {
            return Err(value.problem(format!("{flag} cannot be set: {reason}")));
        }
        args.insert(flag.to_owned(), values);
    }
    Ok(args)
}

pub(super) fn denial(flag: &str, values: &[String]) -> Option<&'static str> {
    Some(match flag {
        _ if MANAGED.contains(&flag) => "quorumd sets it",
        _ if values.iter().any(|value| value.contains('\0')) => "its value has a NUL",
        _ if flag.starts_with("initial-cluster") || flag.starts_with("discovery") => {
            "quorumd founds and joins by itself"
        }
        "initial-advertise-peer-urls" => "choose the address with cluster.etcd.advertisedSubnets",
        "force-new-cluster" => "each restart would evict every other member",
        "strict-reconfig-check" if values != ["true"] => "that check guards quorum",
        "wal-dir" => "quorumd reads the member's identity from the WAL in the data directory",
        "config-file" => "etcd would ignore every flag that quorumd gives it",
        "version" | "help" | "proxy" => "etcd would not serve",
        _ => return None,
    })
}
