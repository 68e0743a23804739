//! A loopback proxy that lets etcd reach members that are not where they are registered.
//!
//! When every address changes at once there is no quorum to record the new ones. etcd's peer dialer
//! honours `HTTPS_PROXY`, so its connections to the old addresses come here and go on to the new
//! ones. TLS stays end to end.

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
/// The most bytes that are read of a request line and its headers.
const MAX_HEAD: u64 = 4096;
const SETUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after a connection that could not be taken.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A running relay. Dropping it closes the port and every tunnel.
pub struct Relay {
    pub port: u16,
    /// The members that the relay may reach. A change holds for new tunnels only.
    pub routes: watch::Sender<Vec<Route>>,
    _task: JoinSet<()>,
}

impl Relay {
    /// Starts to listen on loopback. Port 0 picks a free one.
    pub async fn open(port: u16, routes: Vec<Route>) -> io::Result<Relay> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let port = listener.local_addr()?.port();
        let routes = watch::Sender::new(routes);

        let mut task = JoinSet::new();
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

        // Tunnels that have ended do not count against the limit.
        while tunnels.try_join_next().is_some() {}

        match accepted {
            Ok((stream, _)) if tunnels.len() < MAX_TUNNELS => {
                tunnels.spawn(tunnel(stream, routes.clone()));
            }
            _ => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn tunnel(etcd: TcpStream, routes: watch::Receiver<Vec<Route>>) -> io::Result<()> {
    etcd.set_nodelay(true)?;
    let mut etcd = BufReader::new(etcd);
    let authority = timeout(SETUP_TIMEOUT, read_request(&mut etcd)).await??;

    let destination = destination_for(&authority, &routes.borrow());
    let Some(destination) = destination else {
        return etcd.write_all(b"HTTP/1.1 403 Not a member\r\n\r\n").await;
    };

    let mut member = timeout(SETUP_TIMEOUT, TcpStream::connect(destination)).await??;
    member.set_nodelay(true)?;
    etcd.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    copy_bidirectional(&mut etcd, &mut member).await?;
    Ok(())
}

/// The `host:port` at which the member that is registered at `authority` is now. `None` if no
/// member is registered there.
fn destination_for(authority: &str, routes: &[Route]) -> Option<String> {
    let route = routes
        .iter()
        .find(|route| route.registered.authority() == Some(authority))?;
    let port = route.registered.port()?;
    match route.moved_to {
        Some(address) => Some(SocketAddr::new(address, port).to_string()),
        None => Some(authority.to_owned()),
    }
}

/// The `host:port` of a `CONNECT` request. It is empty for any other request.
async fn read_request(stream: &mut BufReader<TcpStream>) -> io::Result<String> {
    let mut lines = stream.take(MAX_HEAD).lines();
    let request_line = lines.next_line().await?.unwrap_or_default();
    while let Some(header) = lines.next_line().await? {
        if header.is_empty() {
            break;
        }
    }

    let target = request_line.strip_prefix("CONNECT ").unwrap_or_default();
    let authority = target.split(' ').next().unwrap_or_default();
    Ok(authority.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Url;

    async fn connect(relay: &Relay, authority: &str) -> String {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, relay.port))
            .await
            .unwrap();
        let request = format!("CONNECT {authority} HTTP/1.1\r\nHost: x\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();

        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[tokio::test]
    async fn it_reaches_a_moved_member_and_nothing_else() {
        let member = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let now_at = member.local_addr().unwrap();
        tokio::spawn(async move {
            let (mut stream, _) = member.accept().await.unwrap();
            stream.write_all(b"member").await
        });
        let route = Route {
            registered: Url::new([127, 0, 0, 9].into(), now_at.port()),
            moved_to: Some(now_at.ip()),
        };
        let relay = Relay::open(0, vec![route]).await.unwrap();

        let refused = connect(&relay, &now_at.to_string()).await;
        assert!(refused.starts_with("HTTP/1.1 403"));

        let relayed = connect(&relay, &format!("127.0.0.9:{}", now_at.port())).await;
        assert!(relayed.ends_with("\r\n\r\nmember"));
    }
}
