//! One member, through the JSON gateway on etcd's client port.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::{Ca, Checked, HUB};

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Gateway {
    pub address: IpAddr,
    tls: Arc<ClientConfig>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub id: u64,
    pub name: String,
    pub peer_urls: Vec<String>,
    pub is_learner: bool,
}

impl Gateway {
    pub fn new(address: IpAddr, ca: &Ca) -> Gateway {
        let mut tls = ca.client(Some(&ca.issue(&[HUB, "fd77::fe"], |_| {})));
        // A resumed session would show the certificate of the first one.
        tls.resumption = rustls::client::Resumption::disabled();
        Gateway {
            address,
            tls: Arc::new(tls),
        }
    }

    pub(crate) fn connect(
        &self,
        port: u16,
    ) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let mut plain = TcpStream::connect_timeout(
            &SocketAddr::new(self.address, port),
            Duration::from_secs(1),
        )?;
        plain
            .set_read_timeout(Some(TIMEOUT))
            .and_then(|()| plain.set_nodelay(true))?;
        let mut tls = ClientConnection::new(self.tls.clone(), self.address.into())
            .map_err(io::Error::other)?;
        tls.complete_io(&mut plain)?;
        Ok(StreamOwned::new(tls, plain))
    }

    pub fn served_certificate(&self, port: u16) -> Checked<Vec<u8>> {
        Ok(self
            .connect(port)
            .map_err(|error| error.to_string())?
            .conn
            .peer_certificates()
            .unwrap()[0]
            .to_vec())
    }

    pub fn call(&self, path: &str, request: Value) -> Checked<Value> {
        let exchange = || -> io::Result<String> {
            let mut stream = self.connect(2379)?;
            let body = request.to_string();
            let mut reply = String::new();
            // With HTTP/1.0 the reply is not chunked, and ends with the connection.
            stream.write_all(
                format!(
                    "POST /v3/{path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                )
                .as_bytes(),
            )?;
            stream.read_to_string(&mut reply).map(|_| reply)
        };
        let reply = exchange().map_err(|error| format!("{path} at {}: {error}", self.address))?;
        match reply.split_once("\r\n\r\n") {
            Some((head, body)) if head.starts_with("HTTP/1.0 200") => {
                serde_json::from_str(body).map_err(|error| error.to_string())
            }
            other => Err(format!(
                "{path} at {}: {}",
                self.address,
                other.map_or(&*reply, |(_, body)| body)
            )),
        }
    }

    pub fn put(&self, key: &str, value: &str) -> Checked {
        self.call(
            "kv/put",
            json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value)}),
        )
        .map(drop)
    }

    /// Writes past the 5,000 entries that etcd keeps for followers.
    pub fn outgrow_log(&self) {
        let write = || (0..1700).for_each(|_| crate::eventually("a write", || self.put("age", "")));
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(write)));
    }

    /// A linearizable read of every key and value with the prefix.
    pub fn get(&self, prefix: &str) -> Checked<Vec<(String, String)>> {
        let range = json!({"key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(format!("{prefix}~"))});
        let text = |field: &Value| {
            String::from_utf8(
                BASE64_STANDARD
                    .decode(field.as_str().unwrap_or(""))
                    .unwrap(),
            )
            .unwrap()
        };
        Ok(list(&self.call("kv/range", range)?["kvs"])
            .map(|pair| (text(&pair["key"]), text(&pair["value"])))
            .collect())
    }

    /// Each value that the key has had from this revision on. It takes a call for each revision.
    pub fn history(&self, key: &str, from: u64) -> Checked<Vec<String>> {
        let mut values = Vec::new();
        for revision in from..=self.revision()? {
            let reply = self.call(
                "kv/range",
                json!({"key": BASE64_STANDARD.encode(key), "revision": revision}),
            )?;
            for pair in list(&reply["kvs"]).filter(|pair| number(&pair["mod_revision"]) == revision)
            {
                let value = BASE64_STANDARD
                    .decode(pair["value"].as_str().unwrap_or(""))
                    .unwrap();
                values.push(String::from_utf8(value).unwrap());
            }
        }
        Ok(values)
    }

    /// The cluster's members, sorted by ID.
    pub fn members(&self) -> Checked<Vec<Member>> {
        self.get("no such key")?;
        let member = |entry: &Value| Member {
            id: number(&entry["ID"]),
            name: entry["name"].as_str().unwrap_or("").to_owned(),
            peer_urls: list(&entry["peerURLs"])
                .map(|url| url.as_str().unwrap().to_owned())
                .collect(),
            is_learner: entry["isLearner"] == true,
        };
        let mut members: Vec<Member> =
            list(&self.call("cluster/member/list", json!({}))?["members"])
                .map(member)
                .collect();
        members.sort();
        Ok(members)
    }

    pub fn member_ids(&self) -> Vec<u64> {
        crate::eventually("a member list", || self.members())
            .iter()
            .map(|member| member.id)
            .collect()
    }

    /// The IDs of the cluster, of this member, and of its leader.
    pub fn ids(&self) -> Checked<[u64; 3]> {
        let status = self.call("maintenance/status", json!({}))?;
        Ok([
            &status["header"]["cluster_id"],
            &status["header"]["member_id"],
            &status["leader"],
        ]
        .map(number))
    }

    pub fn version(&self) -> Checked<String> {
        Ok(self.call("maintenance/status", json!({}))?["version"]
            .as_str()
            .unwrap()
            .to_owned())
    }

    /// The size of the member's database file.
    pub fn size(&self) -> Checked<u64> {
        Ok(number(
            &self.call("maintenance/status", json!({}))?["dbSize"],
        ))
    }

    /// The part of the database file that holds data.
    pub fn size_in_use(&self) -> Checked<u64> {
        Ok(number(
            &self.call("maintenance/status", json!({}))?["dbSizeInUse"],
        ))
    }

    pub fn revision(&self) -> Checked<u64> {
        Ok(number(
            &self.call("maintenance/status", json!({}))?["header"]["revision"],
        ))
    }

    /// Writes about a mebibyte under `ballast/`.
    pub fn add_ballast(&self, number: usize) -> Checked {
        let key = BASE64_STANDARD.encode(format!("ballast/{number}"));
        self.call(
            "kv/put",
            json!({"key": key, "value": "AAAA".repeat(350_000)}),
        )
        .map(drop)
    }

    /// Writes ballast until etcd refuses it for its quota. The values are small, so that few pages
    /// are left free.
    pub fn fill(&self) {
        for number in 0.. {
            let key = BASE64_STANDARD.encode(format!("ballast/{number}"));
            let written = self.call(
                "kv/put",
                json!({"key": key, "value": "AAAA".repeat(16_000)}),
            );
            if written.is_err_and(|error| error.contains("space exceeded")) {
                return;
            }
            assert!(number < 2000, "the quota was never reached");
        }
    }

    /// Asks for a snapshot, and reads only its first byte. It stays open for as long as the result
    /// lives.
    pub fn stall_snapshot(&self) -> impl Read + use<> {
        let mut stream = self.connect(2379).unwrap();
        let request = "POST /v3/maintenance/snapshot HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}";
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_exact(&mut [0]).unwrap();
        stream
    }

    /// Deletes the ballast and compacts, which leaves the file as large as it was.
    pub fn drop_ballast(&self) {
        let range = json!({"key": BASE64_STANDARD.encode("ballast/"), "range_end": BASE64_STANDARD.encode("ballast0")});
        let deleted =
            crate::eventually("a deletion", || self.call("kv/deleterange", range.clone()));
        self.call(
            "kv/compaction",
            json!({"revision": deleted["header"]["revision"]}),
        )
        .ok();
    }

    pub fn alarm(&self, action: &str, alarm: &str, member: u64) -> String {
        let request = json!({"action": action, "alarm": alarm, "memberID": member.to_string()});
        crate::eventually("an alarm call", || {
            self.call("maintenance/alarm", request.clone())
        })["alarms"]
            .to_string()
    }

    /// Enables a downgrade to this release, or cancels the one that is enabled.
    pub fn set_downgrade(&self, release: Option<&str>) {
        let request = match release {
            Some(release) => json!({"action": "ENABLE", "version": release}),
            None => json!({"action": "CANCEL"}),
        };
        crate::eventually("the downgrade's state has changed", || {
            // etcd 3.5 carries out this call and never answers it.
            let answer = self.call("maintenance/downgrade", request.clone());
            let peer_port = SocketAddr::new(self.address, 2380).to_string();
            let (_, enabled) = crate::https(
                &peer_port,
                (*self.tls).clone(),
                "GET /downgrade/enabled",
                "",
            )?;
            crate::ensure(enabled == release.is_some().to_string(), answer)
        });
    }

    pub fn add_learner(&self, peer_url: &str) -> Checked<u64> {
        Ok(number(
            &self.call(
                "cluster/member/add",
                json!({"peerURLs": [peer_url], "isLearner": true}),
            )?["member"]["ID"],
        ))
    }

    pub fn remove(&self, member: u64) -> Checked {
        self.call("cluster/member/remove", json!({"ID": member.to_string()}))
            .map(drop)
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The gateway writes 64-bit numbers as text, and leaves out a zero.
fn number(value: &Value) -> u64 {
    value.as_str().map_or(0, |text| text.parse().unwrap())
}
