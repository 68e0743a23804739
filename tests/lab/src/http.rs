//! One HTTP/1.0 request, whose reply is not chunked.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::Checked;

fn connect(socket: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&socket, Duration::from_secs(1))?;
    stream
        .set_read_timeout(Some(Duration::from_secs(60)))
        .map(|()| stream)
}

/// `request` is the method and the path. Gives the status and the body.
pub fn http(socket: &str, request: &str, body: &str) -> Checked<(u16, String)> {
    http_with(socket, request, &json_headers(socket, body), body)
}

fn json_headers(host: &str, body: &str) -> String {
    format!(
        "Host: {host}\r\nAccept: application/json\r\n{}",
        if body.is_empty() {
            ""
        } else {
            "Content-Type: application/json\r\n"
        }
    )
}

/// Like `http`, with exactly these header lines and `Content-Length`.
pub fn http_with(socket: &str, request: &str, headers: &str, body: &str) -> Checked<(u16, String)> {
    connect(socket.parse().unwrap())
        .and_then(|stream| exchange(stream, request, headers, body))
        .map_err(|error| format!("{request}: {error}"))
}

pub fn https(socket: &str, tls: ClientConfig, request: &str, body: &str) -> Checked<(u16, String)> {
    let headers = json_headers(socket, body);
    let socket = socket.parse::<SocketAddr>().unwrap();
    let tls = ClientConnection::new(Arc::new(tls), socket.ip().into()).unwrap();
    let reply = connect(socket)
        .and_then(|stream| exchange(StreamOwned::new(tls, stream), request, &headers, body));
    reply.map_err(|error| format!("{request}: {error}"))
}

fn exchange(
    mut stream: impl Read + Write,
    request: &str,
    headers: &str,
    body: &str,
) -> io::Result<(u16, String)> {
    stream.write_all(
        format!(
            "{request} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .as_bytes(),
    )?;
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    let mut body = Vec::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head)? > 0 {}
    let not_http = || io::Error::other(format!("not HTTP: {head}"));
    if !head.ends_with("\r\n\r\n") {
        return Err(not_http());
    }
    let status = head
        .get(9..12)
        .and_then(|code| code.parse().ok())
        .ok_or_else(not_http)?;

    // SeaweedFS sometimes leaves the connection open after its reply.
    let length = head
        .to_lowercase()
        .lines()
        .find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
    stream
        .take(length.unwrap_or(u64::MAX))
        .read_to_end(&mut body)?;
    Ok((status, String::from_utf8_lossy(&body).into_owned()))
}
