//! Fills in the variables by which one config URL serves many machines.

use std::{fs, path::Path};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Facts, Platform, PlatformError};
use crate::{disk, model::listed, net::HostNames};

const SUBJECT: &str = "config-url";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b':')
    .remove(b'_');

impl Platform {
    /// A variable that this machine has no value for draws a warning. As in Talos, the URL is tried
    /// all the same, since the server may go by another.
    pub(super) fn expand(&self, url: &str) -> Result<String, PlatformError> {
        let hostname = self.given_hostname()?.or(Facts::load(&self.paths).hostname);
        let values = [
            ("uuid", self.dmi("product_uuid")),
            ("serial", self.dmi("product_serial")),
            ("mac", mac_address()),
            ("hostname", hostname.or_else(HostNames::of_kernel)),
            // Talos keeps this one in a partition that the image does not have.
            ("code", None),
        ];
        let (url, lacking) = fill(url, &values);
        let warning = format!(
            "this machine has no value for {} in the config's URL, so it is left in",
            listed(&lacking)
        );
        self.warnings.set_if(!lacking.is_empty(), SUBJECT, &warning);
        Ok(url)
    }

    /// One of the firmware's facts. A file below the root stands in for the machine's own.
    pub(super) fn dmi(&self, name: &str) -> Option<String> {
        let own = Path::new("/sys/class/dmi/id").join(name);
        let text = read_trimmed(&self.paths.dmi().join(name)).or_else(|| read_trimmed(&own))?;
        (!text.is_empty()).then_some(text)
    }
}

/// Also gives the variables that the URL has and that lack a value.
fn fill(url: &str, values: &[(&str, Option<String>)]) -> (String, Vec<String>) {
    let mut url = with_uuid_variable(url);
    let mut lacking = Vec::new();
    for (name, value) in values {
        let variable = format!("${{{name}}}");
        let text = value.as_deref().unwrap_or(&variable).trim();
        let encoded = utf8_percent_encode(text, ESCAPED).to_string();

        let starts: Vec<usize> = (url.to_ascii_lowercase().rmatch_indices(&variable))
            .map(|(start, _)| start)
            .collect();
        for start in &starts {
            url.replace_range(*start..start + variable.len(), &encoded);
        }
        if value.is_none() && !starts.is_empty() {
            lacking.push(variable);
        }
    }
    (url, lacking)
}

/// Talos's oldest form is a parameter `uuid` with no value.
fn with_uuid_variable(url: &str) -> String {
    let Some((base, query)) = url.split_once('?') else {
        return url.to_owned();
    };
    let parameters = query.split('&').map(|parameter| match parameter {
        "uuid" | "uuid=" => "uuid=${uuid}",
        other => other,
    });
    format!("{base}?{}", Vec::from_iter(parameters).join("&"))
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

#[cfg(test)]
mod tests {
    #[test]
    fn variables_are_filled_in_any_case_and_one_without_a_value_is_named() {
        let values = [("uuid", Some("a b&c".to_owned())), ("serial", None)];
        for (given, filled) in [
            ("/${uuid}?u=${UUID}", "/a%20b%26c?u=a%20b%26c"),
            ("?x=1&uuid=", "?x=1&uuid=a%20b%26c"),
            ("?uuid&x=${other}", "?uuid=a%20b%26c&x=${other}"),
            ("?uuid=7", "?uuid=7"),
        ] {
            assert_eq!(super::fill(given, &values), (filled.to_owned(), Vec::new()));
        }
        let (url, lacking) = super::fill("?s=${Serial}", &values);
        assert_eq!((&*url, &*lacking[0]), ("?s=%24%7Bserial%7D", "${serial}"));
    }
}
