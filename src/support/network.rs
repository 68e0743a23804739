//! Links, addresses and routes, as netlink lists them.

use std::{fmt::Debug, io, net::IpAddr};

use futures_util::{Stream, StreamExt, TryStreamExt};
use netlink_packet_route::{
    address::AddressMessage,
    link::{LinkAttribute, LinkMessage},
    route::{RouteAttribute, RouteMessage},
};
use rtnetlink::RouteMessageBuilder;
use tokio::task::JoinSet;

const MAX_LINES: usize = 10_000;

/// Each listing has one line for each of netlink's messages.
pub struct Listings {
    pub links: io::Result<String>,
    pub addresses: io::Result<String>,
    pub routes: io::Result<String>,
}

pub async fn list() -> Listings {
    let (connection, handle, _) = match rtnetlink::new_connection() {
        Ok(connection) => connection,
        Err(error) => {
            return Listings {
                links: Err(io::Error::other(error.to_string())),
                addresses: Err(io::Error::other(error.to_string())),
                routes: Err(error),
            };
        }
    };
    // Dropping the set ends the connection's task.
    let mut tasks = JoinSet::new();
    tasks.spawn(connection);

    let every_route = RouteMessageBuilder::<IpAddr>::new().build();
    let links = lines(handle.link().get().execute(), link).await;
    let addresses = lines(handle.address().get().execute(), address).await;
    let routes = lines(handle.route().get(every_route).execute(), route).await;
    Listings {
        links,
        addresses,
        routes,
    }
}

async fn lines<T>(
    messages: impl Stream<Item = Result<T, rtnetlink::Error>>,
    line: fn(T) -> String,
) -> io::Result<String> {
    let lines = messages
        .take(MAX_LINES)
        .map_ok(|message| line(message) + "\n");
    lines.try_collect().await.map_err(io::Error::other)
}

/// Each attribute, with a space before it.
fn words<T: Debug>(attributes: impl IntoIterator<Item = T>) -> String {
    attributes
        .into_iter()
        .map(|attribute| format!(" {attribute:?}"))
        .collect()
}

fn link(message: LinkMessage) -> String {
    use LinkAttribute::{Address, Controller, IfName, Mtu, OperState};

    let header = &message.header;
    let useful = message.attributes.iter().filter(|attribute| {
        matches!(
            attribute,
            IfName(_) | Mtu(_) | OperState(_) | Controller(_) | Address(_)
        )
    });
    format!("{}{} {:?}", header.index, words(useful), header.flags)
}

fn address(message: AddressMessage) -> String {
    let header = &message.header;
    format!(
        "link {} /{} {:?}{}",
        header.index,
        header.prefix_len,
        header.scope,
        words(&message.attributes)
    )
}

fn route(message: RouteMessage) -> String {
    let header = &message.header;
    let useful = message
        .attributes
        .iter()
        .filter(|attribute| !matches!(attribute, RouteAttribute::CacheInfo(_)));
    format!(
        "{:?} /{} {:?} {:?}{}",
        header.kind,
        header.destination_prefix_length,
        header.scope,
        header.protocol,
        words(useful)
    )
}
