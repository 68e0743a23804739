//! Asks the platform for the host's name, network and time servers.

use super::{
    Choice, HOSTNAME_KEYS, Kind, Platform,
    error::PlatformError,
    facts::{Facts, host_name, lossy_text},
    file,
};

const HETZNER_TIME: [&str; 3] = ["ntp1.hetzner.de", "ntp2.hetzner.com", "ntp3.hetzner.net"];
const AWS_TIME: [&str; 2] = ["169.254.169.123", "fd00:ec2::123"];

impl Platform {
    /// `None` if the platform has nothing to say, as when its volume has been taken away.
    pub async fn facts(&self) -> Result<Option<Facts>, PlatformError> {
        let facts = match self.kind()? {
            None | Some(Kind::Metal) => None,
            Some(Kind::Nocloud) => self.nocloud_facts().await?,
            Some(Kind::Hcloud) => Some(self.hetzner_facts().await?),
            Some(Kind::Aws) => Some(self.aws_facts().await?),
        };

        let Some(given) = self.given_hostname()? else {
            return Ok(facts);
        };
        let hostname = host_name(&given).ok_or(PlatformError::InvalidHostname)?;
        let mut facts = facts.unwrap_or_else(|| Facts::load(&self.paths));
        facts.hostname = Some(hostname);
        Ok(Some(facts))
    }

    /// A name that outranks the platform's: from a credential, else from the kernel's command line,
    /// which counts only if a platform is named.
    pub(super) fn given_hostname(&self) -> Result<Option<String>, PlatformError> {
        if let Some(bytes) = file::credential("quorumd.hostname")? {
            return Ok(Some(lossy_text(&bytes)));
        }
        if self.choice == Choice::Unnamed {
            return Ok(None);
        }
        Ok(self.cmdline.get(&HOSTNAME_KEYS).map(str::to_owned))
    }

    async fn hetzner_facts(&self) -> Result<Facts, PlatformError> {
        // Every server has a name. A service that gives none is not Hetzner's, and its 404s mean
        // nothing.
        let hostname = match self.hetzner_text("metadata/hostname").await? {
            Some(hostname) if !hostname.trim().is_empty() => hostname,
            _ => return Err(PlatformError::NoHostname),
        };
        let network_config = self.hetzner_text("metadata/network-config").await?;
        Ok(Facts {
            hostname: host_name(&hostname),
            network_config,
            time_servers: HETZNER_TIME.map(str::to_owned).into(),
            ..Facts::default()
        })
    }

    async fn hetzner_text(&self, path: &str) -> Result<Option<String>, PlatformError> {
        let answer = self.cloud.hetzner_metadata(path).await;
        let bytes = answer.map_err(PlatformError::Metadata)?;
        Ok(bytes.as_deref().map(lossy_text))
    }

    async fn aws_facts(&self) -> Result<Facts, PlatformError> {
        let answer = self.cloud.aws_item("local-hostname").await;
        let names = answer.map_err(PlatformError::Metadata)?.unwrap_or_default();
        // A custom DHCP domain can add further names, after spaces.
        let hostname = names.split(' ').next().and_then(host_name);
        Ok(Facts {
            hostname,
            time_servers: AWS_TIME.map(str::to_owned).into(),
            ..Facts::default()
        })
    }
}
