//! As much of S3 as one bucket needs, with two demands that AWS documents: the bucket is in the
//! host's name, and under Object Lock each part has a checksum, in a header that is signed.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use md5::{Digest, Md5};

use crate::{Mock, mock::Request};

#[derive(Default)]
struct Bucket {
    parts: BTreeMap<String, Vec<u8>>,
    objects: BTreeMap<String, Vec<u8>>,
    flips_a_bit: bool,
    deleted: Vec<String>,
}

pub struct LockedStore(Arc<Mutex<Bucket>>);

impl LockedStore {
    /// Where the bucket `backups` is.
    pub const HOST: &str = "backups.store.lab.test";
    /// The keys of `snapshots.s3`, apart from `addressing`.
    pub const SETTINGS: &str = "bucket: backups, endpoint: 'http://store.lab.test:9000', \
                                credentials: {accessKeyId: lab, secretAccessKey: lab}";

    pub fn start() -> LockedStore {
        let bucket = Arc::<Mutex<Bucket>>::default();
        let shared = bucket.clone();
        Mock::start(9000, None, move |request| match refusal(request) {
            Some((status, code)) => (status, format!("<Error><Code>{code}</Code></Error>").into()),
            None => (200, shared.lock().unwrap().answer(request)),
        });
        LockedStore(bucket)
    }

    pub fn keys(&self) -> Vec<String> {
        self.0.lock().unwrap().objects.keys().cloned().collect()
    }

    /// Damages each object that is uploaded from now on, or stops that.
    pub fn flip_bits(&self, flips_a_bit: bool) {
        self.0.lock().unwrap().flips_a_bit = flips_a_bit;
    }

    pub fn deleted(&self) -> Vec<String> {
        self.0.lock().unwrap().deleted.clone()
    }

    pub fn put(&self, key: &str, content: Vec<u8>) {
        self.0.lock().unwrap().objects.insert(key.into(), content);
    }
}

fn refusal(request: &Request) -> Option<(u16, &'static str)> {
    if request.header("host") != Some(&format!("{}:9000", LockedStore::HOST)) {
        return Some((403, "SecondLevelDomainForbidden"));
    }
    if !request.line.starts_with("PUT ") {
        return None;
    }
    let Some(checksum) = request.header("content-md5") else {
        return Some((400, "InvalidRequest"));
    };
    if !request.header("authorization")?.contains("content-md5") {
        return Some((403, "AccessDenied"));
    }
    (checksum != BASE64_STANDARD.encode(Md5::digest(&request.bytes))).then_some((400, "BadDigest"))
}

impl Bucket {
    fn answer(&mut self, request: &Request) -> Vec<u8> {
        let (method, target) = request.line.split_once(" /").unwrap();
        let (key, query) = target.split_once('?').unwrap_or((target, ""));
        let key = key.to_owned();
        match method {
            "POST" if query.starts_with("uploads") => "<R><UploadId>1</UploadId></R>".into(),
            "PUT" => {
                self.parts.entry(key).or_default().extend(&request.bytes);
                Vec::new()
            }
            "POST" => {
                let mut content = self.parts.remove(&key).unwrap();
                *content.last_mut().unwrap() ^= u8::from(self.flips_a_bit);
                self.objects.insert(key, content);
                "<R><ETag>1</ETag></R>".into()
            }
            "GET" if key.is_empty() => self.listing().into(),
            "GET" => self.objects[&key].clone(),
            "DELETE" => {
                self.objects.remove(&key);
                self.deleted.push(key);
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    fn listing(&self) -> String {
        let mut rows = String::new();
        for (key, content) in &self.objects {
            rows += &format!(
                "<Contents><Key>{key}</Key><Size>{}</Size>\
                 <LastModified>2026-01-01T00:00:00Z</LastModified></Contents>",
                content.len()
            );
        }
        format!("<ListBucketResult>{rows}</ListBucketResult>")
    }
}
