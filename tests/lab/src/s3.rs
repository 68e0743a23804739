//! SeaweedFS, as a real S3 server. Only its S3 ports are on the private bridge, and the rest is on
//! loopback.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{Ca, HUB, Lab, ensure, eventually, http, run};

/// SeaweedFS's filer. The lab reads objects through it, and so not through the S3 API that the
/// agent uses.
const FILER: &str = "127.0.0.1:8888";

pub struct S3 {
    server: Child,
    ca: Ca,
}

impl S3 {
    pub const KEY_ID: &str = "AKIALABKEY7Q2M4XW9ZT";
    pub const SECRET: &str = "c2VjcmV0IG9mIHRoZSBsYWIncyBTMyBzZXJ2ZXI0";

    /// Starts a server with one bucket, `backups`.
    pub fn start(lab: &Lab) -> S3 {
        let credentials = json!([{"accessKey": S3::KEY_ID, "secretKey": S3::SECRET}]);
        let users = json!({"identities": [{"name": "lab", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}]});
        let ca = Ca::new("store", &rcgen::PKCS_ECDSA_P256_SHA256);
        let data = lab.dir.join("s3");
        let identity = ca.issue(&[HUB], |_| {});
        let files = [
            ("config", users.to_string()),
            ("cert.file", identity.crt),
            ("key.file", identity.key),
        ];
        fs::create_dir(&data).unwrap();
        // SeaweedFS keeps sockets under fixed names in /tmp, where two labs would collide. So it
        // gets its own /tmp.
        let script = r#"mkdir /run/lab && mount -n --rbind .. /run/lab && mount -n -t tmpfs tmpfs /tmp && cd /run/lab/s3 && exec "$@""#;
        let inside =
            |path: PathBuf| Path::new("/run/lab").join(path.strip_prefix(&lab.dir).unwrap());
        let mut command = Command::new("unshare");
        command
            .current_dir(&data)
            .args(["--mount", "sh", "-c", script, "-"])
            .arg(inside(lab.tool("weed")));
        command.args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]);
        command.args([
            "-master.peers=none",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=32",
            "-volume.minFreeSpace=0",
        ]);
        command.args([
            "-s3",
            &format!("-s3.ip.bind={HUB}"),
            "-s3.port.https=8334",
            "-s3.port.iceberg=0",
        ]);
        command.args(files.map(|(flag, content)| {
            format!("-s3.{flag}={}", inside(lab.file(flag, content)).display())
        }));
        // The key that SeaweedFS encrypts with for sse-s3.
        command.env("WEED_S3_SSE_KEY", "the lab's");
        let log = File::create(lab.dir.join("weed.txt")).unwrap();
        let server = command
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        eventually("the bucket is made", || {
            http(FILER, "POST /buckets/backups/", "")
                .and_then(|reply| ensure(reply.0 == 201, reply))
        });
        eventually("S3 answers", || http(&format!("{HUB}:8333"), "GET /", ""));
        S3 { server, ca }
    }

    /// The value of `snapshots.s3`, over TLS, with more keys after a comma.
    pub fn settings(&self, prefix: &str, more: &str) -> String {
        let ca = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &self.ca.0.crt);
        let credentials = format!(
            "{{accessKeyId: {}, secretAccessKey: {}}}",
            S3::KEY_ID,
            S3::SECRET
        );
        format!(
            "{{bucket: backups, prefix: {prefix}, endpoint: 'https://{HUB}:8334', ca: {ca}, credentials: {credentials}{more}}}"
        )
    }

    /// Each object in a folder, with what the server records about it.
    pub fn objects(&self, prefix: &str) -> Vec<(String, Value)> {
        let (_, page) = eventually("a listing", || {
            http(
                FILER,
                &format!("GET /buckets/backups/{prefix}?limit=1000"),
                "",
            )
        });
        let page: Value = serde_json::from_str(&page).unwrap_or_default();
        let name = |entry: &Value| {
            entry["FullPath"]
                .as_str()
                .unwrap()
                .rsplit('/')
                .next()
                .unwrap()
                .to_owned()
        };
        page["Entries"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|entry| (name(entry), entry.clone()))
            .collect()
    }

    pub fn put(&self, key: &str, content: &str) {
        eventually("an upload", || {
            http(FILER, &format!("PUT /buckets/backups/{key}"), content)
                .and_then(|reply| ensure(reply.0 == 201, reply))
        });
    }

    pub fn put_file(&self, key: &str, file: &Path) {
        let url = format!("http://{FILER}/buckets/backups/{key}");
        run(Command::new("curl").args(["-sf", &url, "-T"]).arg(file)).succeeds();
    }

    /// A frozen server accepts connections, and answers none.
    pub fn freeze(&self, is_frozen: bool) {
        kill_process(
            Pid::from_child(&self.server),
            if is_frozen {
                Signal::STOP
            } else {
                Signal::CONT
            },
        )
        .unwrap();
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.server
            .kill()
            .and_then(|()| self.server.wait())
            .unwrap();
    }
}
