//! The NoCloud platform. Its files are on a volume, or below a URL that the SMBIOS serial or the
//! kernel's command line gives.

use reqwest::StatusCode;

use super::{
    Platform,
    error::PlatformError,
    facts::{Facts, host_name, lossy_text},
    user_data::UserData,
    volume,
};
use crate::config::metadata;

const CIDATA_LABELS: [&str; 2] = ["cidata", "CIDATA"];
/// OpenStack's drive, which Proxmox can make too.
const CONFIG_DRIVE_LABELS: [&str; 2] = ["config-2", "CONFIG-2"];

/// What `ds=nocloud;s=URL;h=NAME` says.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Seed {
    /// It ends in a slash.
    pub url: Option<String>,
    hostname: Option<String>,
}

/// The files of one source, each if it is there.
#[derive(Default)]
pub(super) struct Files {
    pub user_data: Option<Vec<u8>>,
    meta_data: Option<Vec<u8>>,
    network_config: Option<Vec<u8>>,
    /// They are from a config drive.
    pub is_config_drive: bool,
    has_unread_network: bool,
}

impl Seed {
    /// `None` if the text names no data source, as a real serial number does not.
    pub fn parse(text: &str) -> Result<Option<Seed>, PlatformError> {
        let pairs = text
            .split(';')
            .filter_map(|pair| pair.trim().split_once('='));
        let value = |keys: &[&str]| {
            let (_, value) = pairs.clone().rfind(|(key, _)| keys.contains(key))?;
            Some(value.to_owned())
        };
        let Some(source) = value(&["ds"]) else {
            return Ok(None);
        };
        if !["nocloud", "nocloud-net"].contains(&source.to_ascii_lowercase().as_str()) {
            return Err(PlatformError::UnsupportedSource);
        }

        let mut url = value(&["s", "seedfrom"]);
        if let Some(url) = &mut url {
            let is_http = url.starts_with("http://") || url.starts_with("https://");
            if !is_http || url.contains("__dmi.") || url.contains("%s") {
                return Err(PlatformError::UnsupportedSeed);
            }
            if !url.ends_with('/') {
                url.push('/');
            }
        }
        let hostname = value(&["h", "local-hostname"]);
        Ok(Some(Seed { url, hostname }))
    }
}

impl Platform {
    /// The kernel's command line outranks the serial.
    pub(super) fn seed(&self) -> Result<Seed, PlatformError> {
        let on_cmdline = self.cmdline.get(&["ds"]).map(|value| format!("ds={value}"));
        let first = Seed::parse(&on_cmdline.unwrap_or_default())?.unwrap_or_default();
        let serial = self.dmi("product_serial").unwrap_or_default();
        let second = Seed::parse(&serial)?.unwrap_or_default();
        Ok(Seed {
            url: first.url.or(second.url),
            hostname: first.hostname.or(second.hostname),
        })
    }

    /// `None` if there is no volume.
    pub(super) async fn volume_files(&self) -> Result<Option<Files>, PlatformError> {
        volume::await_labels(&self.paths, &CIDATA_LABELS).await?;
        let names = ["user-data", "meta-data", "network-config"];
        if let Some(files) = volume::read(&self.paths, &CIDATA_LABELS, names).await? {
            let [user_data, meta_data, network_config] = files;
            return Ok(Some(Files {
                user_data,
                meta_data,
                network_config,
                ..Files::default()
            }));
        }
        self.read_config_drive().await
    }

    /// On bare metal, OpenStack writes the drive as a partition.
    pub(super) async fn config_drive(&self) -> Result<Option<Files>, PlatformError> {
        volume::await_labels(&self.paths, &CONFIG_DRIVE_LABELS).await?;
        self.read_config_drive().await
    }

    async fn read_config_drive(&self) -> Result<Option<Files>, PlatformError> {
        let names = [
            "openstack/latest/user_data",
            "openstack/latest/meta_data.json",
            "openstack/latest/network_data.json",
            "openstack/content/0000",
        ];
        let files = volume::read(&self.paths, &CONFIG_DRIVE_LABELS, names).await?;
        Ok(files.map(|[user_data, meta_data, json, interfaces]| Files {
            user_data,
            meta_data,
            network_config: None,
            is_config_drive: true,
            has_unread_network: json.or(interfaces).is_some(),
        }))
    }

    async fn seed_file(&self, url: &str, name: &str) -> Result<Option<Vec<u8>>, PlatformError> {
        let page = self.get(&format!("{url}{name}")).await;
        match page.map_err(PlatformError::Download)? {
            // That is how S3 says that there is no such file, to whoever may not list them.
            page if page.status == StatusCode::FORBIDDEN => Ok(None),
            page => page.optional().map_err(PlatformError::Download),
        }
    }

    /// `None` if there are none, as when they were taken away after the first boot.
    async fn seed_files(&self, url: &str) -> Result<Option<Files>, PlatformError> {
        let files = Files {
            meta_data: self.seed_file(url, "meta-data").await?,
            network_config: self.seed_file(url, "network-config").await?,
            ..Files::default()
        };
        Ok((files.meta_data.is_some() || files.network_config.is_some()).then_some(files))
    }

    pub(super) async fn nocloud_facts(&self) -> Result<Option<Facts>, PlatformError> {
        let seed = self.seed()?;
        let files = match &seed.url {
            Some(url) => self.seed_files(url).await?,
            None => self.volume_files().await?,
        };
        let mut facts = files.map(Files::into_facts).transpose()?;
        if let Some(name) = &seed.hostname {
            let facts = facts.get_or_insert_with(|| Facts::load(&self.paths));
            facts.hostname = Some(host_name(name).ok_or(PlatformError::InvalidHostname)?);
        }
        Ok(facts)
    }
}

impl Files {
    /// Whether `meta-data` says that the user data is at a URL.
    pub fn point_elsewhere(&self) -> bool {
        self.meta_data.as_deref().is_some_and(metadata::has_seed)
    }

    fn into_facts(self) -> Result<Facts, PlatformError> {
        let named = metadata::hostname(&self.meta_data.unwrap_or_default())
            .map_err(PlatformError::InvalidMetaData)?;
        Ok(Facts {
            hostname: named.or_else(|| hostname_for_cloud_init(self.user_data?)),
            network_config: self.network_config.as_deref().map(lossy_text),
            has_unread_network: self.has_unread_network,
            time_servers: Vec::new(),
        })
    }
}

/// Proxmox names a machine only in the `#cloud-config` that it writes for it.
fn hostname_for_cloud_init(user_data: Vec<u8>) -> Option<String> {
    match UserData::parse(user_data) {
        Ok(UserData::ForCloudInit(text)) => metadata::hostname(&text).ok()?,
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_is_read_in_any_order_or_refused_and_never_passed_over() {
        let seed = |text| Seed::parse(text).unwrap();
        assert_eq!(seed("VMware-56 4d"), None);
        assert_eq!(seed("ds=nocloud"), Some(Seed::default()));
        for text in [
            "ds=nocloud-net;s=http://10.0.0.1/a;h=cp1",
            "local-hostname=cp1;seedfrom=http://10.0.0.1/a/;ds=nocloud;i=7",
        ] {
            let expected = Seed {
                url: Some("http://10.0.0.1/a/".to_owned()),
                hostname: Some("cp1".to_owned()),
            };
            assert_eq!(seed(text), Some(expected));
        }
        for text in [
            "ds=openstack",
            "ds=nocloud;s=/seed",
            "ds=nocloud;s=http://a/__dmi.x__/",
        ] {
            assert!(Seed::parse(text).is_err(), "{text}");
        }
    }
}
