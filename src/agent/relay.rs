//! A loopback proxy that lets etcd reach members that are not where they are registered.
//!
//! When every address changes at once there is no quorum to record the new ones. etcd's peer dialer honours
//! `HTTPS_PROXY`, so its connections to the old addresses come here and go on to the new ones. TLS stays end to end.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::plan::Route;

const MAX_TUNNELS: usize = 256;
const MAX_HEAD: u64 = 4096;
const SETUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it closes the port and every tunnel.
pub struct Relay {
    pub port: u16,
    pub routes: watch::Sender<Vec<Route>>,
    _task: JoinSet<()>,
}

impl Relay {
    /// Port 0 picks a free one.
    pub async fn open(port: u16, routes: Vec<Route>) -> io::Result<Relay> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let (port, routes, mut task) = (
            listener.local_addr()?.port(),
            watch::Sender::new(routes),
            JoinSet::new(),
        );
        task.spawn(accept(listener, routes.subscribe()));
        Ok(Relay {
            port,
            routes,
            _task: task,
        })
    }
}

async fn accept(listener: TcpListener, routes: watch::Receiver<Vec<Route>>) {
    let mut tunnels = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while tunnels.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) if tunnels.len() < MAX_TUNNELS => {
                drop(tunnels.spawn(tunnel(stream, routes.clone())))
            }
            _ => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn tunnel(etcd: TcpStream, routes: watch::Receiver<Vec<Route>>) -> io::Result<()> {
    etcd.set_nodelay(true)?;
    let mut etcd = BufReader::new(etcd);
    let authority = timeout(SETUP_TIMEOUT, read_request(&mut etcd)).await??;
    let route = routes
        .borrow()
        .iter()
        .find(|route| route.registered.authority() == Some(&authority))
        .cloned();
    let Some((port, route)) = route.and_then(|route| Some((route.registered.port()?, route)))
    else {
        return etcd.write_all(b"HTTP/1.1 403 Not a member\r\n\r\n").await;
    };
    let destination = route.moved_to.map_or(authority, |address| {
        SocketAddr::new(address, port).to_string()
    });
    let mut member = timeout(SETUP_TIMEOUT, TcpStream::connect(destination)).await??;
    member.set_nodelay(true)?;
    etcd.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    copy_bidirectional(&mut etcd, &mut member).await.map(drop)
}

/// The `host:port` of a `CONNECT` request.
async fn read_request(stream: &mut BufReader<TcpStream>) -> io::Result<String> {
    let mut lines = stream.take(MAX_HEAD).lines();
    let first = lines.next_line().await?.unwrap_or_default();
    while lines
        .next_line()
        .await?
        .is_some_and(|header| !header.is_empty())
    {}
    Ok(first
        .strip_prefix("CONNECT ")
        .and_then(|rest| rest.split(' ').next())
        .unwrap_or_default()
        .to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Url;

    async fn connect(relay: &Relay, authority: &str) -> String {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, relay.port))
            .await
            .unwrap();
        stream
            .write_all(format!("CONNECT {authority} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[tokio::test]
    async fn it_reaches_a_moved_member_and_nothing_else() {
        let member = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let now_at = member.local_addr().unwrap();
        tokio::spawn(async move { member.accept().await.unwrap().0.write_all(b"member").await });
        let registered = Url::new([127, 0, 0, 9].into(), now_at.port());
        let relay = Relay::open(
            0,
            vec![Route {
                registered,
                moved_to: Some(now_at.ip()),
            }],
        )
        .await
        .unwrap();

        assert!(
            connect(&relay, &now_at.to_string())
                .await
                .starts_with("HTTP/1.1 403")
        );
        assert!(
            connect(&relay, &format!("127.0.0.9:{}", now_at.port()))
                .await
                .ends_with("\r\n\r\nmember")
        );
    }
}
