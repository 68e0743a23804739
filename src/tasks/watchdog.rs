//! Tells systemd that the agent is ready, and that its loop still turns.

use std::{
    env,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    sync::Arc,
    time::Duration,
};

use crate::agent::Handle;

/// Returns at once if systemd is not listening.
pub async fn feed_watchdog(handle: Arc<Handle>) -> Option<()> {
    let name = env::var_os("NOTIFY_SOCKET")?;
    let address = name
        .as_bytes()
        .strip_prefix(b"@")
        .map_or_else(
            || SocketAddr::from_pathname(&name),
            SocketAddr::from_abstract_name,
        )
        .ok()?;
    let socket = UnixDatagram::unbound().ok()?;
    socket.send_to_addr(b"READY=1", &address).ok()?;
    socket.set_nonblocking(true).ok()?;
    let limit = Duration::from_micros(
        env::var("WATCHDOG_USEC")
            .ok()?
            .parse()
            .ok()
            .filter(|limit| *limit > 0)?,
    );
    loop {
        if handle.is_alive() {
            socket.send_to_addr(b"WATCHDOG=1", &address).ok();
        }
        tokio::time::sleep(limit / 4).await;
    }
}
