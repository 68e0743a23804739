//! Writes to one member over a connection that is kept alive.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{ClientConnection, StreamOwned};
use serde_json::json;

use crate::Gateway;

type Stream = BufReader<StreamOwned<ClientConnection, TcpStream>>;

pub struct Session {
    gateway: Gateway,
    stream: Option<Stream>,
}

impl Session {
    pub fn new(gateway: &Gateway) -> Session {
        Session {
            gateway: gateway.clone(),
            stream: None,
        }
    }

    /// After a failure, the next write opens a new connection.
    pub fn put(&mut self, key: &str) -> io::Result<()> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => BufReader::new(self.gateway.connect(2379)?),
        };
        let body = json!({"key": BASE64_STANDARD.encode(key)}).to_string();
        let request = format!(
            "POST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.get_mut().write_all(request.as_bytes())?;

        let head = read_paragraph(&mut stream)?;
        if !head.starts_with("HTTP/1.1 200") {
            return Err(io::Error::other(head));
        }
        match head
            .lines()
            .find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok())
        {
            Some(length) => stream.read_exact(&mut vec![0; length])?,
            // The reply is chunked. Its JSON has no empty line, so the first one ends it.
            None => drop(read_paragraph(&mut stream)?),
        }
        self.stream = Some(stream);
        Ok(())
    }
}

fn read_paragraph(stream: &mut Stream) -> io::Result<String> {
    let mut text = String::new();
    while !text.ends_with("\r\n\r\n") {
        if stream.read_line(&mut text)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(text)
}
