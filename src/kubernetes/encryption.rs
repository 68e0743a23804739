//! Which keys a config for encryption at rest writes and reads with, as the planner sees them. Pure.

use serde_json::Value as Json;

use crate::{config::kubernetes::Settings, hash, model::kubernetes::EncryptionKeys};

/// A resource is written with the first key of its first provider, and read with any.
pub fn encryption_keys(settings: &Settings) -> EncryptionKeys {
    let mut keys = EncryptionKeys::default();
    for entry in settings.policies.encryption.iter().flat_map(items) {
        for resource in items(&entry["resources"]) {
            let providers = items(&entry["providers"]).filter_map(Json::as_object);
            let providers = Vec::from_iter(providers.flatten());
            for (place, (kind, provider)) in providers.iter().enumerate() {
                // A key management service has a name and no keys, and `identity` has neither.
                let own_keys = items(&provider["keys"]).chain(provider.get("name"));
                let tokens =
                    Vec::from_iter(own_keys.map(|key| hash::of_json(&(resource, kind, key))));
                if place == 0 {
                    keys.writing.extend(tokens.first());
                }
                keys.reading.extend(tokens);
            }
            match providers.iter().position(|(kind, _)| *kind == "identity") {
                Some(0) => _ = keys.written_plain.insert(hash::of_json(resource)),
                Some(_) => {}
                None => _ = keys.never_plain.insert(hash::of_json(resource)),
            }
        }
    }
    keys
}

fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}
