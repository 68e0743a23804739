//! Follows the node's addresses through an rtnetlink subscription.

use std::{collections::HashMap, io, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use netlink_packet_route::{
    address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope},
    link::{LinkAttribute, LinkFlags, LinkMessage},
};
use rtnetlink::{Handle, MulticastGroup};
use tokio::sync::watch;

use super::{Address, Flaw};
use crate::text::with_causes;

/// Returns once the first dump is in. The list is sorted, and changes only when an address does.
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

    let (sender, receiver) = watch::channel(
        settled_dump(&handle, &mut events)
            .await
            .map_err(io::Error::other)?,
    );
    tokio::spawn(async move {
        let _keeps_the_subscription_open = subscription_handle;
        // An event only means "look again", and so does the message that reports an overrun.
        while events.next().await.is_some() {
            let addresses = loop {
                match settled_dump(&handle, &mut events).await {
                    Ok(addresses) => break addresses,
                    Err(error) => {
                        tracing::warn!(cause = with_causes(&error), "cannot list addresses")
                    }
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            };
            sender
                .send_if_modified(|known| addresses != std::mem::replace(known, addresses.clone()));
        }
    });
    Ok(receiver)
}

/// A dump that races with a change can miss an address that never went away, so it is repeated until none does. Under
/// endless churn, two dumps that agree will do. Events from during the last dump stay queued.
async fn settled_dump(
    handle: &Handle,
    events: &mut (impl Stream + Unpin),
) -> Result<Vec<Address>, rtnetlink::Error> {
    let mut drain = || std::iter::from_fn(|| events.next().now_or_never().flatten()).count();
    drain();
    let mut addresses = dump(handle).await?;
    for _ in 0..8 {
        if drain() == 0 {
            break;
        }
        let earlier = std::mem::replace(&mut addresses, dump(handle).await?);
        if earlier == addresses {
            break;
        }
    }
    Ok(addresses)
}

async fn dump(handle: &Handle) -> Result<Vec<Address>, rtnetlink::Error> {
    let links: HashMap<u32, (String, bool)> = handle
        .link()
        .get()
        .execute()
        .map_ok(link)
        .try_collect()
        .await?;
    let messages = handle.address().get().execute();
    let mut addresses: Vec<Address> = messages
        .try_filter_map(|message| std::future::ready(Ok(address(&message, &links))))
        .try_collect()
        .await?;
    addresses.sort();
    Ok(addresses)
}

fn link(message: LinkMessage) -> (u32, (String, bool)) {
    let name = message
        .attributes
        .into_iter()
        .find_map(|attribute| match attribute {
            LinkAttribute::IfName(name) => Some(name),
            _ => None,
        });
    let is_up = message
        .header
        .flags
        .contains(LinkFlags::Up | LinkFlags::LowerUp);
    (message.header.index, (name.unwrap_or_default(), is_up))
}

fn address(message: &AddressMessage, links: &HashMap<u32, (String, bool)>) -> Option<Address> {
    let (mut local, mut remote) = (None, None);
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
    let (link, is_up) = links.get(&message.header.index).cloned()?;
    let flaws = [
        (!is_up, Flaw::LinkDown),
        (flags.contains(AddressFlags::Dadfailed), Flaw::Duplicate),
        (flags.contains(AddressFlags::Tentative), Flaw::Tentative),
        // The bit that means "temporary" for IPv6 means "secondary" for IPv4, which is no flaw.
        (
            ip.is_ipv6() && flags.contains(AddressFlags::Secondary),
            Flaw::Temporary,
        ),
        (flags.contains(AddressFlags::Deprecated), Flaw::Deprecated),
        (
            matches!(
                message.header.scope,
                AddressScope::Link | AddressScope::Host
            ),
            Flaw::LocalScope,
        ),
    ];
    Some(Address {
        ip,
        link,
        flaw: flaws
            .into_iter()
            .find_map(|(applies, flaw)| applies.then_some(flaw)),
    })
}
