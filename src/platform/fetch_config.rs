//! Finds the machine config: in a credential, at a URL, on a volume or in a cloud's user data.

use futures_util::TryStreamExt;
use reqwest::Method;

use super::{
    Choice, Kind, Platform, Pointer, UserData,
    error::{ConfigOrigin, PlatformError},
    file,
    nocloud::Files,
    sha256, user_data, volume,
};
use crate::{
    backup::{BackupError, Bucket},
    cloud::{
        CloudError,
        http::{self, Page, Service},
    },
    config,
};

/// Keys on the kernel's command line that name a source which Talos reads and quorumd does not.
const UNSUPPORTED_KEYS: [&str; 2] = ["talos.config.inline", "talos.config.early"];

/// The content of a source.
type Found = (ConfigOrigin, Vec<u8>);

impl Platform {
    /// The config's text. `None` only if there is certainly none.
    pub async fn config(&self) -> Result<Option<Vec<u8>>, PlatformError> {
        let Some((origin, bytes)) = self.first_source().await? else {
            return Ok(None);
        };
        let user_data = UserData::parse(bytes)
            .map_err(|source| PlatformError::InvalidUserData { origin, source })?;

        // Whoever gave a URL or attached a drive meant it to lead to a config.
        let may_be_empty = matches!(origin, ConfigOrigin::UserData | ConfigOrigin::Credential);
        match user_data {
            UserData::Nothing if may_be_empty => Ok(None),
            UserData::Nothing => Err(PlatformError::EmptyFile { origin }),
            UserData::ForCloudInit(_) if may_be_empty && self.is_nocloud() => Ok(None),
            UserData::ForCloudInit(_) => Err(PlatformError::ForCloudInit { origin }),
            UserData::Config(text) => Ok(Some(text)),
            UserData::Pointer(pointer) => self.follow(pointer, origin).await.map(Some),
        }
    }

    /// The content of the first source that is there.
    async fn first_source(&self) -> Result<Option<Found>, PlatformError> {
        let handed = file::read_optional(&self.paths.handed_config())
            .map_err(PlatformError::ReadHandedConfig)?;
        let credential = file::credential("quorumd.config")?;
        if let Some(bytes) = handed.or(credential) {
            return Ok(Some((ConfigOrigin::Credential, bytes)));
        }

        // Whoever named a source that quorumd does not read does not expect the node to take a
        // config from anyone, as it would if it found none.
        let has_unread_seed = self.cmdline.get(&["ds"]).is_some() && !self.is_nocloud();
        if has_unread_seed || self.cmdline.get(&UNSUPPORTED_KEYS).is_some() {
            return Err(PlatformError::UnsupportedSource);
        }

        let named = self
            .cmdline
            .get(&["quorumd.config", "talos.config"])
            .filter(|source| *source != "none");
        match (self.kind()?, named) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(PlatformError::NoPlatform),
            (Some(_), Some("metal-iso")) => {
                let bytes = self.read_metal_iso().await?;
                Ok(Some((ConfigOrigin::UserData, bytes)))
            }
            (Some(_), Some(url)) => {
                let bytes = self.download(&self.expand(url)?).await?;
                Ok(Some((ConfigOrigin::CmdlineUrl, bytes)))
            }
            (Some(kind), None) => self.read_user_data(kind).await,
        }
    }

    fn is_nocloud(&self) -> bool {
        self.choice == Choice::Named(Kind::Nocloud)
    }

    async fn read_metal_iso(&self) -> Result<Vec<u8>, PlatformError> {
        let labels = ["metal-iso"];
        volume::await_labels(&self.paths, &labels).await?;
        match volume::read(&self.paths, &labels, ["config.yaml"]).await? {
            Some([Some(bytes)]) => Ok(bytes),
            _ => Err(PlatformError::NoConfigVolume),
        }
    }

    /// From where the platform itself keeps user data.
    async fn read_user_data(&self, kind: Kind) -> Result<Option<Found>, PlatformError> {
        let answer = match kind {
            Kind::Metal if self.seed()?.url.is_some() => {
                return Err(PlatformError::UnsupportedSource);
            }
            Kind::Metal => return Ok(self.config_drive().await?.and_then(on_volume)),
            Kind::Nocloud => return self.read_nocloud().await,
            Kind::Hcloud => self.cloud.hetzner_metadata("userdata").await,
            Kind::Aws => self.cloud.aws_metadata("user-data").await,
        };
        let bytes = answer.map_err(PlatformError::Metadata)?;
        Ok(bytes.map(|bytes| (ConfigOrigin::UserData, bytes)))
    }

    async fn read_nocloud(&self) -> Result<Option<Found>, PlatformError> {
        let Some(url) = self.seed()?.url else {
            return Ok(self.volume_files().await?.and_then(on_volume));
        };
        let bytes = self.download(&format!("{url}user-data")).await?;
        Ok(Some((ConfigOrigin::Seed, bytes)))
    }

    /// The config that a pointer leads to.
    async fn follow(
        &self,
        pointer: Pointer,
        origin: ConfigOrigin,
    ) -> Result<Vec<u8>, PlatformError> {
        let bytes = self.download(&pointer.url).await?;
        if pointer
            .sha256
            .is_some_and(|wanted| wanted != sha256(&bytes))
        {
            return Err(PlatformError::WrongHash { origin });
        }
        user_data::unpack(bytes).map_err(PlatformError::InvalidDownload)
    }

    async fn download(&self, url: &str) -> Result<Vec<u8>, PlatformError> {
        if url.starts_with("s3://") {
            let object = self.download_from_s3(url).await;
            object.map_err(PlatformError::DownloadFromS3)
        } else {
            let page = self.get(url).await.and_then(Page::success);
            Ok(page.map_err(PlatformError::Download)?.body)
        }
    }

    /// Stops once it has more than a config may hold, which is enough to refuse the object.
    async fn download_from_s3(&self, url: &str) -> Result<Vec<u8>, BackupError> {
        let mut stream = Bucket::fetch(None, url, &self.cloud).await?.pieces;
        let mut bytes = Vec::new();
        while bytes.len() <= config::MAX_BYTES
            && let Some(chunk) = stream.try_next().await?
        {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    pub(super) async fn get(&self, url: &str) -> Result<Page, CloudError> {
        let exchange = http::request(Service::Download(&self.cloud.outbound()), Method::GET, url)?;
        exchange.send().await
    }
}

fn on_volume(files: Files) -> Option<Found> {
    let origin = if files.is_config_drive {
        ConfigOrigin::ConfigDrive
    } else if files.point_elsewhere() {
        ConfigOrigin::SeededVolume
    } else {
        return Some((ConfigOrigin::UserData, files.user_data?));
    };
    Some((origin, files.user_data.unwrap_or_default()))
}
