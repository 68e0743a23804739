//! Passes a call on to the nodes that it names, as Talos does.
//!
//! With `node`, the reply is that node's own. With `nodes`, each item is stamped with the node that it came from, and a
//! node that fails becomes an item that says so.

use std::{collections::HashSet, sync::Arc};

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    future::{join_all, ready},
    stream,
};
use prost::Message;
use tonic::{Status, metadata::MetadataMap};

use super::{
    Input, Messages,
    access::{Caller, FORWARDED_ROLES, GRANTABLE, Method},
    decode,
    router::{count_call, serve_here},
    single,
};
use crate::{
    agent::Handle,
    discovery,
    net::Host,
    pki::NODE_ROLE,
    rpc::{
        AGENT_PORT, Channel,
        proto::machine::{Replies, Stamp, stamp},
    },
};

const MAX_NODES: usize = 64;
/// Marks a call that has been forwarded once, which is as far as any goes.
const FORWARDED: &str = "proxyfrom";

pub async fn dispatch(
    handle: Arc<Handle>,
    caller: Caller,
    method: Method,
    metadata: &MetadataMap,
    request: Input,
) -> Result<Messages, Status> {
    let named = |key| {
        Vec::from_iter(
            metadata
                .get_all(key)
                .iter()
                .map(|it| it.to_str().unwrap_or_default().to_owned()),
        )
    };
    let call = Call {
        handle,
        caller,
        method,
        request,
    };
    let stays = metadata.contains_key(FORWARDED)
        || call.caller.roles.is_none()
        || method == Method::Describe;
    match (&named("node")[..], named("nodes")) {
        _ if stays => call.here().await,
        ([], nodes) if nodes.is_empty() => call.here().await,
        ([node], _) => call.on(node.clone()).await,
        ([], nodes) if method.is_talos() && nodes.len() <= MAX_NODES => {
            Ok(call.on_each(nodes).await)
        }
        _ => Err(Status::invalid_argument(format!(
            "give one node, or for a Talos method up to {MAX_NODES} nodes"
        ))),
    }
}

#[derive(Clone)]
struct Call {
    handle: Arc<Handle>,
    caller: Caller,
    method: Method,
    request: Input,
}

impl Call {
    async fn here(self) -> Result<Messages, Status> {
        serve_here(self.handle, &self.caller, self.method, self.request).await
    }

    async fn on(self, node: String) -> Result<Messages, Status> {
        let invalid =
            || Status::invalid_argument("a node is an IP address or a DNS name, without a port");
        let host = Host::parse_node(&node).ok_or_else(invalid)?;
        if self
            .caller
            .reached
            .is_some_and(|reached| host == Host::Address(reached))
        {
            return self.here().await;
        }
        let call = count_call()?;
        let unavailable =
            |cause: String| Status::unavailable(format!("cannot reach {host}: {cause}"));
        let credentials = self.handle.credentials.borrow().clone();
        let credentials = credentials
            .ok_or_else(|| unavailable("this node has no certificate yet".to_owned()))?;
        let tls = &credentials.node_client;
        let connect = |target| async move { Channel::connect(&target, tls, Some(NODE_ROLE)).await };
        let channel = discovery::reach(&host, AGENT_PORT, connect)
            .await
            .map_err(|it| unavailable(it.to_string()))?;

        // An upload that breaks off just ends. Whoever reads the snapshot finds it cut short.
        let messages = self
            .request
            .into_messages()?
            .take_while(|it| ready(it.is_ok()))
            .filter_map(|it| ready(it.ok()));
        let mut request = tonic::Request::new(messages.boxed());
        request.metadata_mut().insert(
            FORWARDED,
            tonic::metadata::MetadataValue::from_static("quorumd"),
        );
        let held = |role: &&str| self.caller.roles.iter().flatten().any(|it| it == role);
        for role in GRANTABLE.into_iter().filter(held) {
            request.metadata_mut().append(
                FORWARDED_ROLES,
                tonic::metadata::MetadataValue::from_static(role),
            );
        }
        Ok(channel
            .exchange(self.method.path(), request)
            .await?
            .inspect(move |_| _ = &call)
            .boxed())
    }

    async fn on_each(self, nodes: Vec<String>) -> Messages {
        let (is_stream, mut seen) = (self.method.is_stream(), HashSet::new());
        let answers = nodes
            .into_iter()
            .filter(move |node| seen.insert(node.clone()))
            .map(|node| {
                let messages = self.clone().on(node.clone()).into_stream().try_flatten();
                let items = messages.and_then(move |message| async move {
                    let items = if is_stream {
                        vec![message.into()]
                    } else {
                        decode::<Replies>(message)?.messages
                    };
                    Ok(stream::iter(items).map(Ok))
                });
                items
                    .try_flatten()
                    .map(move |item| stamped(item, &node))
                    .boxed()
            });
        if is_stream {
            return stream::select_all(answers)
                .map(|item| Ok(item.into()))
                .boxed();
        }
        single(Replies {
            messages: join_all(answers.map(StreamExt::collect::<Vec<_>>))
                .await
                .concat(),
        })
    }
}

fn stamped(item: Result<Vec<u8>, Status>, node: &str) -> Vec<u8> {
    let mut metadata = stamp::Metadata {
        hostname: node.to_owned(),
        ..Default::default()
    };
    if let Err(status) = &item {
        metadata.error = format!(
            "rpc error: code = {:?} desc = {}",
            status.code(),
            status.message()
        );
        metadata.status = Some(stamp::Failure {
            code: status.code().into(),
            message: status.message().to_owned(),
        });
    }
    [
        item.unwrap_or_default(),
        Stamp {
            metadata: Some(metadata),
        }
        .encode_to_vec(),
    ]
    .concat()
}
