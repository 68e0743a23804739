//! Tells systemd that the agent is ready, and that its loop still runs.

use std::{
    env, io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    time::Duration,
};

use crate::agent::channels::Liveness;

/// Returns at once if systemd is not listening, or keeps no watchdog.
pub async fn feed(liveness: Liveness) {
    let Some(systemd) = notify_address() else {
        return;
    };
    let Ok(socket) = announce_ready(&systemd) else {
        return;
    };
    let Some(limit) = watchdog_limit() else {
        return;
    };
    loop {
        if liveness.is_alive() {
            socket.send_to_addr(b"WATCHDOG=1", &systemd).ok();
        }
        tokio::time::sleep(limit / 4).await;
    }
}

fn notify_address() -> Option<SocketAddr> {
    let name = env::var_os("NOTIFY_SOCKET")?;
    match name.as_bytes().strip_prefix(b"@") {
        Some(abstract_name) => SocketAddr::from_abstract_name(abstract_name).ok(),
        None => SocketAddr::from_pathname(&name).ok(),
    }
}

/// Only this first message may block, since systemd waits for it.
fn announce_ready(systemd: &SocketAddr) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    socket.send_to_addr(b"READY=1", systemd)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn watchdog_limit() -> Option<Duration> {
    let microseconds: u64 = env::var("WATCHDOG_USEC").ok()?.parse().ok()?;
    (microseconds > 0).then(|| Duration::from_micros(microseconds))
}
