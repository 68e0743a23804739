//! Follows the node's addresses through an rtnetlink subscription.

use std::{collections::HashMap, io, net::IpAddr, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use netlink_packet_route::{
    address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope},
    link::{LinkAttribute, LinkFlags, LinkMessage},
};
use rtnetlink::{Handle, MulticastGroup};
use tokio::sync::watch;

use super::{Address, Flaw};
use crate::text::with_causes;

/// The pause before a dump that failed is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How often a dump is repeated because a change raced with it.
const MAX_REPEATS: usize = 8;

/// What an address needs to know of the link that it is on.
struct LinkState {
    name: String,
    is_up: bool,
}

/// Starts to follow the node's addresses, and returns once the first dump is in. The list is
/// sorted, and changes only when an address does.
pub async fn watch() -> io::Result<watch::Receiver<Vec<Address>>> {
    // Subscribed before the first dump, so no change falls in between.
    let groups = [
        MulticastGroup::Link,
        MulticastGroup::Ipv4Ifaddr,
        MulticastGroup::Ipv6Ifaddr,
    ];
    let (subscription, subscription_handle, mut events) =
        rtnetlink::new_multicast_connection(&groups)?;
    tokio::spawn(subscription);

    // Dumps have a socket of their own, where a burst of events cannot crowd out their replies.
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);

    let first = settled_dump(&handle, &mut events)
        .await
        .map_err(io::Error::other)?;
    let (sender, receiver) = watch::channel(first);
    tokio::spawn(async move {
        let _keeps_the_subscription_open = subscription_handle;
        follow(handle, events, sender).await;
    });
    Ok(receiver)
}

async fn follow(
    handle: Handle,
    mut events: impl Stream + Unpin,
    sender: watch::Sender<Vec<Address>>,
) {
    // An event only means "look again". The message that reports an overrun means the same.
    while events.next().await.is_some() {
        let addresses = loop {
            match settled_dump(&handle, &mut events).await {
                Ok(addresses) => break addresses,
                Err(error) => tracing::warn!(cause = with_causes(&error), "cannot list addresses"),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        sender.send_if_modified(|known| {
            let has_changed = *known != addresses;
            *known = addresses;
            has_changed
        });
    }
}

/// A dump that races with a change can miss an address that never went away, so it is repeated
/// until none does. Under endless churn, two dumps that agree will do. Events from during the last
/// dump stay queued.
async fn settled_dump(
    handle: &Handle,
    events: &mut (impl Stream + Unpin),
) -> Result<Vec<Address>, rtnetlink::Error> {
    drain(events);
    let mut addresses = dump(handle).await?;
    for _ in 0..MAX_REPEATS {
        if drain(events) == 0 {
            break;
        }
        let again = dump(handle).await?;
        if again == addresses {
            break;
        }
        addresses = again;
    }
    Ok(addresses)
}

/// Discards the events that are queued, and returns how many there were.
fn drain(events: &mut (impl Stream + Unpin)) -> usize {
    std::iter::from_fn(|| events.next().now_or_never().flatten()).count()
}

async fn dump(handle: &Handle) -> Result<Vec<Address>, rtnetlink::Error> {
    let links: HashMap<u32, LinkState> = handle
        .link()
        .get()
        .execute()
        .map_ok(|message| (message.header.index, read_link(message)))
        .try_collect()
        .await?;
    let messages: Vec<AddressMessage> = handle.address().get().execute().try_collect().await?;

    let mut addresses: Vec<Address> = messages
        .iter()
        .filter_map(|message| read_address(message, &links))
        .collect();
    addresses.sort();
    Ok(addresses)
}

fn read_link(message: LinkMessage) -> LinkState {
    let is_up = message
        .header
        .flags
        .contains(LinkFlags::Up | LinkFlags::LowerUp);
    let name = message
        .attributes
        .into_iter()
        .find_map(|attribute| match attribute {
            LinkAttribute::IfName(name) => Some(name),
            _ => None,
        });
    LinkState {
        name: name.unwrap_or_default(),
        is_up,
    }
}

fn read_address(message: &AddressMessage, links: &HashMap<u32, LinkState>) -> Option<Address> {
    let mut local = None;
    let mut remote = None;
    let mut flags = AddressFlags::from_bits_retain(message.header.flags.bits().into());
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(ip) => local = Some(*ip),
            AddressAttribute::Address(ip) => remote = Some(*ip),
            AddressAttribute::Flags(all) => flags = *all,
            _ => {}
        }
    }

    // On a point-to-point link, `Address` is the other end's.
    let ip = local.or(remote)?;
    let link = links.get(&message.header.index)?;
    Some(Address {
        ip,
        link: link.name.clone(),
        flaw: first_flaw(ip, link, flags, &message.header.scope),
    })
}

fn first_flaw(
    ip: IpAddr,
    link: &LinkState,
    flags: AddressFlags,
    scope: &AddressScope,
) -> Option<Flaw> {
    // The bit that means "temporary" for IPv6 means "secondary" for IPv4, which is no flaw.
    let is_temporary = ip.is_ipv6() && flags.contains(AddressFlags::Secondary);

    if !link.is_up {
        Some(Flaw::LinkDown)
    } else if flags.contains(AddressFlags::Dadfailed) {
        Some(Flaw::Duplicate)
    } else if flags.contains(AddressFlags::Tentative) {
        Some(Flaw::Tentative)
    } else if is_temporary {
        Some(Flaw::Temporary)
    } else if flags.contains(AddressFlags::Deprecated) {
        Some(Flaw::Deprecated)
    } else if matches!(scope, AddressScope::Link | AddressScope::Host) {
        Some(Flaw::LocalScope)
    } else {
        None
    }
}
