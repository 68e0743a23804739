//! Where a bundle comes from.

use std::{
    convert::Infallible,
    fs::File,
    path::{Path, PathBuf},
    str::FromStr,
};

use futures_util::{StreamExt, TryStreamExt};
use reqwest::Method;

use super::{BundleError, Pieces};
use crate::{
    cloud::http::{self, Service},
    config::Outbound,
    disk::{self, At},
};

#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    Url(String),
}

impl FromStr for Source {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Source, Infallible> {
        Ok(match text.contains("://") {
            true => Source::Url(text.to_owned()),
            false => Source::File(text.into()),
        })
    }
}

impl Source {
    pub async fn open(&self, outbound: &Outbound) -> Result<Pieces, BundleError> {
        match self {
            Source::File(path) => Source::file(path),
            Source::Url(url) => {
                let exchange = http::request(Service::LargeDownload(outbound), Method::GET, url)?;
                Ok(exchange.stream().await?.err_into().boxed())
            }
        }
    }

    pub(super) fn file(path: &Path) -> Result<Pieces, BundleError> {
        let file = File::open(path).at("open", path)?;
        Ok(disk::pieces(file, path, u64::MAX).err_into().boxed())
    }
}
