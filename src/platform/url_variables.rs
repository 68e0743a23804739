//! Fills in the variables by which one config URL serves many machines.

use std::{fs, path::Path};

use crate::disk;

/// A value that the machine does not have is left empty.
pub fn expand(url: &str, hostname: Option<&str>) -> String {
    let dmi = Path::new("/sys/class/dmi/id");
    let variables = [
        ("${uuid}", read_trimmed(&dmi.join("product_uuid"))),
        ("${serial}", read_trimmed(&dmi.join("product_serial"))),
        ("${mac}", mac_address()),
        ("${hostname}", hostname.map(str::to_owned)),
    ];

    let mut url = url.to_owned();
    for (name, value) in variables {
        url = url.replace(name, &percent_encode(&value.unwrap_or_default()));
    }
    url
}

/// The address of the first physical link that has a carrier.
fn mac_address() -> Option<String> {
    let links = disk::entries(Path::new("/sys/class/net")).ok()?;
    let link = links.iter().find(|link| {
        link.join("device").exists() && read_trimmed(&link.join("carrier")).as_deref() == Some("1")
    })?;
    read_trimmed(&link.join("address"))
}

fn read_trimmed(path: &Path) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned())
}

fn percent_encode(value: &str) -> String {
    let mut encoded = String::new();
    for byte in value.bytes() {
        if byte.is_ascii_alphanumeric() || b"-.:_".contains(&byte) {
            encoded.push(char::from(byte));
        } else {
            encoded.push_str(&format!("%{byte:02X}"));
        }
    }
    encoded
}
