//! Links, addresses and routes, as netlink lists them.

use std::{fmt::Debug, io, net::IpAddr};

use futures_util::{Stream, TryStreamExt};
use netlink_packet_route::{
    address::AddressMessage,
    link::{LinkAttribute, LinkMessage},
    route::{RouteAttribute, RouteMessage},
};
use rtnetlink::RouteMessageBuilder;

const MAX_LINES: usize = 10_000;

pub async fn describe() -> [(&'static str, io::Result<String>); 3] {
    let names = ["links.txt", "addresses.txt", "routes.txt"];
    let (connection, handle, _) = match rtnetlink::new_connection() {
        Ok(connection) => connection,
        Err(error) => return names.map(|name| (name, Err(io::Error::other(error.to_string())))),
    };
    let mut task = tokio::task::JoinSet::new();
    task.spawn(connection);
    [
        (names[0], lines(handle.link().get().execute(), link).await),
        (
            names[1],
            lines(handle.address().get().execute(), address).await,
        ),
        (
            names[2],
            lines(
                handle
                    .route()
                    .get(RouteMessageBuilder::<IpAddr>::new().build())
                    .execute(),
                route,
            )
            .await,
        ),
    ]
}

async fn lines<T>(
    messages: impl Stream<Item = Result<T, rtnetlink::Error>>,
    line: fn(T) -> String,
) -> io::Result<String> {
    let lines =
        futures_util::StreamExt::take(messages, MAX_LINES).map_ok(|message| line(message) + "\n");
    lines.try_collect().await.map_err(io::Error::other)
}

fn words<T: Debug>(attributes: impl IntoIterator<Item = T>) -> String {
    attributes
        .into_iter()
        .map(|attribute| format!(" {attribute:?}"))
        .collect()
}

fn link(
    LinkMessage {
        header, attributes, ..
    }: LinkMessage,
) -> String {
    use LinkAttribute::*;
    let telling = attributes.iter().filter(|it| {
        matches!(
            it,
            IfName(_) | Mtu(_) | OperState(_) | Controller(_) | Address(_)
        )
    });
    format!("{}{} {:?}", header.index, words(telling), header.flags)
}

fn address(
    AddressMessage {
        header, attributes, ..
    }: AddressMessage,
) -> String {
    format!(
        "link {} /{} {:?}{}",
        header.index,
        header.prefix_len,
        header.scope,
        words(attributes)
    )
}

fn route(
    RouteMessage {
        header, attributes, ..
    }: RouteMessage,
) -> String {
    let telling = attributes
        .iter()
        .filter(|it| !matches!(it, RouteAttribute::CacheInfo(_)));
    format!(
        "{:?} /{} {:?} {:?}{}",
        header.kind,
        header.destination_prefix_length,
        header.scope,
        header.protocol,
        words(telling)
    )
}
