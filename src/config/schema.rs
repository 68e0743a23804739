//! The shape of a `QuorumConfig` as types, from which `machine-config/quorumconfig.schema.json` is generated. The reader
//! does not use them, since its errors name lines. A test keeps the two in step.
#![allow(dead_code, reason = "only the types' shapes are used")]

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde_json::{Value, json};

macro_rules! sections {
    ($($(#[$doc:meta])* $name:ident { $($fields:tt)* })+) => {$(
        $(#[$doc])*
        #[derive(JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        #[schemars(inline)]
        struct $name { $($fields)* }
    )+};
}

sections! {
    /// quorumd's own document in a Talos machine config.
    QuorumConfig {
        #[schemars(extend("enum" = ["v1alpha1"]))]
        api_version: Option<String>,
        #[schemars(extend("enum" = ["QuorumConfig"]))]
        kind: Option<String>,
        /// Voters wanted. By default there is no limit.
        #[schemars(range(min = 1, max = 99))]
        size: Option<u8>,
        /// `auto` founds without an operator, and needs `size` and `discovery`.
        #[schemars(extend("enum" = ["manual", "auto"], "default" = "manual"))]
        bootstrap: Option<String>,
        /// How long a member must be dead before it can lose its place, or `never`.
        #[schemars(extend("default" = "5m"))]
        replace_after: Option<String>,
        discovery: Option<Discovery>,
        certificates: Option<Certificates>,
        snapshots: Option<Snapshots>,
        upkeep: Option<Upkeep>,
        rollout: Option<Rollout>,
        metrics: Option<Metrics>,
    }
    /// Where the other nodes are. The sources combine.
    Discovery {
        /// Addresses or DNS names, without ports.
        r#static: Option<Vec<String>>,
        srv: Option<Srv>,
        hcloud: Option<Hcloud>,
        aws: Option<Aws>,
    }
    Srv {
        domain: String,
    }
    Hcloud {
        label_selector: String,
        /// A read-only API token.
        token: String,
        /// The private network's name or ID.
        #[schemars(extend("type" = ["string", "integer"]))]
        network: Option<String>,
        endpoint: Option<String>,
    }
    Aws {
        tags: BTreeMap<String, String>,
        region: Option<String>,
        endpoint: Option<String>,
        #[schemars(extend("default" = "quorumd"))]
        lifecycle_hook: Option<String>,
    }
    Certificates {
        /// At least 10s.
        #[schemars(extend("default" = "720h"))]
        lifetime: Option<String>,
        #[serde(rename = "extraSANs")]
        extra_sans: Option<Vec<String>>,
        /// A group that may read the client certificate's key.
        #[schemars(extend("type" = ["string", "integer"]))]
        client_group: Option<String>,
    }
    Snapshots {
        /// A duration, or `never`.
        #[schemars(extend("default" = "1h"))]
        every: Option<String>,
        #[schemars(range(min = 1, max = 10_000), extend("default" = 24))]
        keep: Option<u16>,
        s3: Option<S3>,
    }
    S3 {
        bucket: String,
        /// A folder of the cluster's own.
        prefix: Option<String>,
        region: Option<String>,
        endpoint: Option<String>,
        /// The store's own CA, as PEM or its base64.
        ca: Option<String>,
        credentials: Option<Credentials>,
        encryption: Option<Encryption>,
    }
    Credentials {
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
    }
    Encryption {
        #[schemars(extend("enum" = ["sse-s3", "sse-kms", "sse-c"]))]
        mode: String,
        /// For sse-kms the key's ID, and for sse-c the base64 of 32 bytes.
        key: Option<String>,
    }
    Upkeep {
        #[schemars(extend("default" = true))]
        defragment: Option<bool>,
        #[schemars(extend("default" = true))]
        disarm: Option<bool>,
    }
    Rollout {
        /// How long a new etcd binary, flag or CA serves on one member before it goes to the next. At least 1s.
        #[schemars(extend("default" = "10s"))]
        soak: Option<String>,
    }
    Metrics {
        /// An address and a port, such as 127.0.0.1:2384.
        listen: Option<String>,
    }
}

#[test]
fn the_checked_in_schema_is_the_generated_one() {
    let generated = format!("{:#}\n", schemars::schema_for!(QuorumConfig).to_value());
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/machine-config/quorumconfig.schema.json"
    );
    if std::env::var_os("REWRITE_SCHEMA").is_some() {
        std::fs::write(path, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == generated,
        "run: REWRITE_SCHEMA=1 cargo test --lib schema"
    );
}

/// The reader lists a section's keys when it meets one that it does not know.
#[test]
fn the_reader_has_exactly_the_schemas_keys() {
    let mut pending = vec![(
        Vec::<String>::new(),
        schemars::schema_for!(QuorumConfig).to_value(),
    )];
    let mut sections = 0;
    while let Some((path, schema)) = pending.pop() {
        let Some(properties) = schema["properties"].as_object() else {
            continue;
        };
        let mut probe = path
            .iter()
            .rev()
            .fold(json!({"zzzzzz": 1}), |inner, key| json!({key: inner}));
        if let Some(s3) = probe.pointer_mut("/snapshots/s3") {
            s3["bucket"] = "b".into();
        }
        probe["kind"] = Value::from("QuorumConfig");
        let problem =
            super::Config::parse(format!("machine: {{}}\n---\n{probe}").as_bytes()).unwrap_err();
        let keys = Vec::from_iter(properties.keys().map(String::as_str)).join(", ");
        assert_eq!(
            problem.cause,
            format!("unknown key; the keys here are {keys}"),
            "{path:?}"
        );
        pending.extend(properties.iter().map(|(key, inner)| {
            (
                [&path[..], std::slice::from_ref(key)].concat(),
                inner.clone(),
            )
        }));
        sections += 1;
    }
    assert_eq!(sections, 13);
}
