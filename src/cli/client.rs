//! Reaches agents: the local one through its socket, or others with a `talosconfig`.

use std::{env, io::ErrorKind, path::PathBuf, sync::Arc};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream::BoxStream};
use rustls::ClientConfig;
use tokio::net::UnixStream;
use tonic::Status;

use super::Failed;
use crate::{
    config::{Endpoint, Talosconfig},
    discovery,
    net::Host,
    paths::Paths,
    rpc::{AGENT_PORT, Channel, failure_of},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Remote nodes")]
pub struct Remote {
    /// Credentials, endpoints and default nodes [default with --nodes: $TALOSCONFIG, then ~/.talos/config]
    #[arg(long, global = true, value_name = "FILE")]
    talosconfig: Option<PathBuf>,
    /// The nodes to talk to, in place of the local agent [default: the talosconfig's nodes, else its endpoints]
    #[arg(long, short, global = true, value_name = "A,B", value_delimiter = ',', value_parser = super::parse_node)]
    nodes: Vec<Host>,
    /// Nodes that pass calls on to those that cannot be reached directly
    #[arg(long, short, global = true, value_name = "A,B", value_delimiter = ',', value_parser = parse_endpoint)]
    endpoints: Vec<Endpoint>,
}

fn parse_endpoint(text: &str) -> Result<Endpoint, &'static str> {
    Endpoint::parse_agent(text).ok_or("not a host, with or without a port")
}

/// An agent, and the way to it.
pub enum Destination {
    Local(Paths),
    Remote {
        node: Host,
        endpoints: Vec<Endpoint>,
        tls: Arc<ClientConfig>,
    },
}

impl Remote {
    /// At least one.
    pub fn destinations(self, paths: Paths) -> Result<Vec<Destination>, Failed> {
        if self.talosconfig.is_none() && self.nodes.is_empty() && self.endpoints.is_empty() {
            return Ok(vec![Destination::Local(paths)]);
        }
        let path = self
            .talosconfig
            .or_else(|| env::var_os("TALOSCONFIG").map(PathBuf::from));
        let path = path
            .or_else(|| Some(env::home_dir()?.join(".talos/config")))
            .ok_or("give --talosconfig")?;
        let file =
            Talosconfig::read(&path).map_err(|problem| format!("{}: {problem}", path.display()))?;
        let tls = file.identity.client(&file.trusted, "h2")?;
        let nodes = if self.nodes.is_empty() {
            file.nodes
        } else {
            self.nodes
        };
        let endpoints = if self.endpoints.is_empty() {
            file.endpoints
        } else {
            self.endpoints
        };
        let nodes = if nodes.is_empty() {
            endpoints.iter().map(|it| it.host.clone()).collect()
        } else {
            nodes
        };
        if nodes.is_empty() {
            return Err(format!("{} names no nodes; give --nodes", path.display()).into());
        }
        Ok(nodes
            .into_iter()
            .map(|node| Destination::Remote {
                node,
                endpoints: endpoints.clone(),
                tls: tls.clone(),
            })
            .collect())
    }

    /// For a command that changes something.
    pub async fn connect_to_one(self, paths: Paths) -> Result<Connection, Failed> {
        match &self.destinations(paths)?[..] {
            [only] => only.connect().await,
            _ => Err("this command acts on one node; name it with --nodes".into()),
        }
    }
}

pub struct Connection {
    channel: Channel,
    /// The node that the other end is to pass calls on to.
    node: Option<Host>,
}

impl Destination {
    pub fn name(&self) -> String {
        match self {
            Destination::Local(_) => "this node".to_owned(),
            Destination::Remote { node, .. } => node.to_string(),
        }
    }

    /// A remote node is tried itself first, and then through each endpoint.
    pub async fn connect(&self) -> Result<Connection, Failed> {
        let (node, endpoints, tls) = match self {
            Destination::Local(paths) => {
                return Ok(Connection {
                    channel: local(paths).await?,
                    node: None,
                });
            }
            Destination::Remote {
                node,
                endpoints,
                tls,
            } => (node, endpoints, tls),
        };
        let connect = async |host, port| {
            discovery::reach(host, port, |it| async move {
                Channel::connect(&it, tls, None).await
            })
            .await
        };
        let failure = match connect(node, AGENT_PORT).await {
            Ok(channel) => {
                return Ok(Connection {
                    channel,
                    node: None,
                });
            }
            Err(failure) => failure,
        };
        for endpoint in endpoints
            .iter()
            .filter(|it| (&it.host, it.port) != (node, AGENT_PORT))
        {
            if let Ok(channel) = connect(&endpoint.host, endpoint.port).await {
                return Ok(Connection {
                    channel,
                    node: Some(node.clone()),
                });
            }
        }
        Err(format!("cannot reach {node}: {failure}").into())
    }
}

async fn local(paths: &Paths) -> Result<Channel, Failed> {
    let connect = async {
        let (_directory, short) = paths.short_socket()?;
        UnixStream::connect(short).await
    };
    let socket = paths.socket();
    let stream = connect.await.map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            format!("no agent is running at {}", socket.display())
        }
        ErrorKind::PermissionDenied => {
            format!("only the agent's own user may use {}", socket.display())
        }
        _ => format!("cannot reach the agent at {}: {error}", socket.display()),
    })?;
    Ok(Channel::over(stream, "http://localhost").await?)
}

impl Connection {
    pub async fn call<Q, R>(&self, method: &'static str, request: Q) -> Result<R, Failed>
    where
        Q: prost::Message + 'static,
        R: prost::Message + Default + 'static,
    {
        self.channel
            .call(method, self.request(request)?)
            .await
            .map_err(|status| explained(status).message().into())
    }

    /// For a call with a stream in either direction.
    pub async fn exchange<R: prost::Message + Default + 'static>(
        &self,
        method: &'static str,
        requests: impl Stream<Item = impl prost::Message> + Send + 'static,
    ) -> Result<BoxStream<'static, Result<R, Status>>, Failed> {
        let requests = self.request(
            requests
                .map(|request| request.encode_to_vec().into())
                .boxed(),
        )?;
        let replies = self
            .channel
            .exchange(method, requests)
            .await
            .map_err(|it| explained(it).message().to_owned())?;
        let decode =
            |reply: Bytes| R::decode(reply).map_err(|error| Status::data_loss(error.to_string()));
        Ok(replies
            .map(move |reply| decode(reply.map_err(explained)?))
            .boxed())
    }

    fn request<T>(&self, message: T) -> Result<tonic::Request<T>, Failed> {
        let mut request = tonic::Request::new(message);
        if let Some(node) = &self.node {
            request
                .metadata_mut()
                .insert("node", node.to_string().parse()?);
        }
        Ok(request)
    }
}

fn explained(status: Status) -> Status {
    match std::error::Error::source(&status) {
        Some(_) => Status::unavailable(format!(
            "the connection to the agent broke: {}",
            failure_of(status).detail
        )),
        None => status,
    }
}
