//! An HTTP proxy that asks for a password.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::HUB;

pub struct Proxy {
    /// The `host:port` of each request that it has passed on.
    targets: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    pub const PASSWORD: &str = "pr0xy-Pa55w0rd";

    pub fn start() -> Proxy {
        let listener = TcpListener::bind((HUB, 3128)).unwrap();
        let targets = Arc::<Mutex<Vec<String>>>::default();
        let shared = targets.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let targets = shared.clone();
                thread::spawn(move || serve(client, &targets));
            }
        });
        Proxy { targets }
    }

    pub fn url() -> String {
        format!("http://lab:{}@{HUB}:3128", Proxy::PASSWORD)
    }

    pub fn targets(&self) -> Vec<String> {
        self.targets.lock().unwrap().clone()
    }
}

/// Serves one request. The lab's plain servers close the connection after each.
fn serve(mut client: TcpStream, targets: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut incoming = BufReader::new(client.try_clone()?);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && incoming.read_line(&mut head)? > 0 {}
    if !head.contains(&BASE64_STANDARD.encode(format!("lab:{}", Proxy::PASSWORD))) {
        return client.write_all(b"HTTP/1.1 407 Who is there\r\nContent-Length: 0\r\n\r\n");
    }

    let url = head.split(' ').nth(1).unwrap();
    let target = url.trim_start_matches("http://").split('/').next().unwrap();
    targets.lock().unwrap().push(target.to_owned());
    let mut server = TcpStream::connect(target)?;
    if head.starts_with("CONNECT ") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    } else {
        server.write_all(head.replacen(&format!("http://{target}"), "", 1).as_bytes())?;
    }

    let mut outgoing = server.try_clone()?;
    thread::spawn(move || io::copy(&mut incoming, &mut outgoing));
    io::copy(&mut server, &mut client)?;
    client.shutdown(Shutdown::Both)
}
