//! Which agents a command talks to: the local one, or those that flags and a `talosconfig` name.

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::ClientConfig;

use super::{error::CliError, values};
use crate::{
    config::{Endpoint, Talosconfig},
    fleet::{Connection, Destination, Fleet},
    net::Host,
    paths::Paths,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Remote nodes")]
pub struct Remote {
    /// Credentials, endpoints and default nodes [default, with another of these flags or on a
    /// machine that is no node: $TALOSCONFIG, then ~/.talos/config]
    #[arg(long, global = true, value_name = "FILE")]
    talosconfig: Option<PathBuf>,
    /// The talosconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The nodes to talk to, in place of the local agent [default: the talosconfig's nodes, else
    /// its endpoints]
    #[arg(long, short, global = true, value_name = "A,B")]
    #[arg(value_delimiter = ',', value_parser = values::node)]
    nodes: Vec<Host>,
    /// Nodes that pass calls on to those that cannot be reached directly
    #[arg(long, short, global = true, value_name = "A,B")]
    #[arg(value_delimiter = ',', value_parser = values::endpoint)]
    endpoints: Vec<Endpoint>,
}

/// At least one agent.
pub struct Targets {
    pub destinations: Vec<Destination>,
    /// They were given as nodes, and not just as endpoints.
    are_named: bool,
    pub talosconfig: Option<(PathBuf, Talosconfig)>,
}

impl Remote {
    pub fn targets(self, paths: Paths) -> Result<Targets, CliError> {
        let Some(path) = self.talosconfig_path(&paths)? else {
            return Ok(Targets {
                destinations: vec![Destination::Local(paths)],
                are_named: true,
                talosconfig: None,
            });
        };
        let file = match Talosconfig::read(&path, self.context.as_deref()) {
            Ok(file) => file,
            Err(problem) => return Err(CliError::Config { path, problem }),
        };
        let tls = file.identity.client(&file.trusted, "h2")?;

        let endpoints = given_or(self.endpoints, &file.endpoints);
        let named = given_or(self.nodes, &file.nodes);
        let are_named = !named.is_empty();
        let nodes = given_or(
            named.into_iter().map(Endpoint::of_agent).collect(),
            &endpoints,
        );
        if nodes.is_empty() {
            return Err(CliError::NoNodes(path));
        }
        let destinations = nodes.into_iter().map(|node| Destination::Remote {
            node,
            endpoints: endpoints.clone(),
            tls: tls.clone(),
        });
        Ok(Targets {
            destinations: destinations.collect(),
            are_named,
            talosconfig: Some((path, file)),
        })
    }

    /// `None` for the local agent.
    fn talosconfig_path(&self, paths: &Paths) -> Result<Option<PathBuf>, CliError> {
        if self.talosconfig.is_some() {
            return Ok(self.talosconfig.clone());
        }
        if self.context.is_some() || !self.nodes.is_empty() || !self.endpoints.is_empty() {
            return default_talosconfig()
                .map(Some)
                .ok_or(CliError::NoTalosconfig);
        }
        // On a node, a bare command is meant for that node even while its agent is down.
        let is_node = paths.state() != Paths::new(Path::new("/")).state()
            || paths.state().exists()
            || paths.run().exists();
        if is_node {
            return Ok(None);
        }
        Ok(default_talosconfig().filter(|path| path.exists()))
    }
}

impl Targets {
    /// For a command that changes something, which must not act on several nodes at once.
    pub async fn connect_to_one(&self) -> Result<Connection, CliError> {
        let [only] = self.destinations.as_slice() else {
            return Err(CliError::SeveralNodes);
        };
        Ok(only.connect().await?)
    }

    /// For a question that any node can answer. The error is the first node's.
    pub async fn connect_to_any(&self) -> Result<Connection, CliError> {
        let mut first_error = None;
        for destination in &self.destinations {
            match destination.connect().await {
                Ok(connection) => return Ok(connection),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.map_or(CliError::SeveralNodes, CliError::from))
    }

    pub fn fleet(&self) -> Fleet {
        Fleet::new(self.destinations.clone(), self.are_named)
    }

    pub fn use_credentials(&mut self, new: &Arc<ClientConfig>) {
        for destination in &mut self.destinations {
            if let Destination::Remote { tls, .. } = destination {
                *tls = new.clone();
            }
        }
    }
}

fn given_or<T: Clone>(given: Vec<T>, default: &[T]) -> Vec<T> {
    if given.is_empty() {
        default.to_vec()
    } else {
        given
    }
}

fn default_talosconfig() -> Option<PathBuf> {
    match env::var_os("TALOSCONFIG") {
        Some(path) => Some(PathBuf::from(path)),
        None => Some(env::home_dir()?.join(".talos/config")),
    }
}
