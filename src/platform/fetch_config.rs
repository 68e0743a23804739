//! Finds the machine config: in a credential, at a URL, on a volume or in a cloud's user data.

use futures_util::TryStreamExt;
use reqwest::Method;

use super::{
    CIDATA_LABELS, Choice, HOSTNAME_KEYS, Kind, Platform, Pointer, UserData,
    error::{ConfigOrigin, PlatformError},
    file, sha256, url_variables, user_data, volume,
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
const UNSUPPORTED_KEYS: [&str; 3] = ["talos.config.inline", "talos.config.early", "ds"];

impl Platform {
    /// The config's text. `None` only if there is certainly none.
    pub async fn config(&self) -> Result<Option<Vec<u8>>, PlatformError> {
        let Some((origin, bytes)) = self.first_source().await? else {
            return Ok(None);
        };
        let user_data = UserData::parse(bytes)
            .map_err(|source| PlatformError::InvalidUserData { origin, source })?;

        // Whoever gave a URL meant it to lead to a config.
        let is_from_url = origin == ConfigOrigin::CmdlineUrl;
        let is_nocloud = self.choice == Choice::Named(Kind::Nocloud);
        match user_data {
            UserData::Nothing if is_from_url => Err(PlatformError::EmptyFile { origin }),
            UserData::Nothing => Ok(None),
            UserData::ForCloudInit if is_nocloud && !is_from_url => Ok(None),
            UserData::ForCloudInit => Err(PlatformError::ForCloudInit { origin }),
            UserData::Config(text) => Ok(Some(text)),
            UserData::Pointer(pointer) => self.follow(pointer, origin).await.map(Some),
        }
    }

    /// The content of the first source that is there.
    async fn first_source(&self) -> Result<Option<(ConfigOrigin, Vec<u8>)>, PlatformError> {
        let handed = file::read_optional(&self.paths.handed_config())
            .map_err(PlatformError::ReadHandedConfig)?;
        let credential = file::credential("quorumd.config")?;
        if let Some(bytes) = handed.or(credential) {
            return Ok(Some((ConfigOrigin::Credential, bytes)));
        }

        // Whoever named a source that quorumd does not read does not expect the node to take a
        // config from anyone, as it would if it found none.
        if self.cmdline.get(&UNSUPPORTED_KEYS).is_some() {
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
                let url = url_variables::expand(url, self.cmdline.get(&HOSTNAME_KEYS));
                let bytes = self.download(&url).await?;
                Ok(Some((ConfigOrigin::CmdlineUrl, bytes)))
            }
            (Some(kind), None) => {
                let bytes = self.read_user_data(kind).await?;
                Ok(bytes.map(|bytes| (ConfigOrigin::UserData, bytes)))
            }
        }
    }

    async fn read_metal_iso(&self) -> Result<Vec<u8>, PlatformError> {
        match volume::read(&self.paths, &["metal-iso"], ["config.yaml"]).await? {
            Some([Some(bytes)]) => Ok(bytes),
            _ => Err(PlatformError::NoConfigVolume),
        }
    }

    /// From where the platform itself keeps user data.
    async fn read_user_data(&self, kind: Kind) -> Result<Option<Vec<u8>>, PlatformError> {
        match kind {
            Kind::Metal => Ok(None),
            Kind::Nocloud => {
                let files = volume::read(&self.paths, &CIDATA_LABELS, ["user-data"]).await?;
                Ok(files.and_then(|[bytes]| bytes))
            }
            Kind::Hcloud => {
                let answer = self.cloud.hetzner_metadata("userdata").await;
                answer.map_err(PlatformError::Metadata)
            }
            Kind::Aws => {
                let answer = self.cloud.aws_metadata("user-data").await;
                answer.map_err(PlatformError::Metadata)
            }
        }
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
