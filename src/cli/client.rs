//! Reaches an agent.

use std::io::ErrorKind;

use tokio::net::UnixStream;

use super::Failed;
use crate::{paths::Paths, rpc::Channel};

pub struct Connection(Channel);

impl Connection {
    pub async fn local(paths: &Paths) -> Result<Connection, Failed> {
        let connect = async {
            let (_directory, short) = paths.short_socket()?;
            UnixStream::connect(short).await
        };
        let socket = paths.socket();
        let stream = connect.await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                format!("no agent is running at {}", socket.display())
            }
            ErrorKind::PermissionDenied => format!("only the agent's own user may use {}", socket.display()),
            _ => format!("cannot reach the agent at {}: {error}", socket.display()),
        })?;
        Ok(Connection(Channel::over(stream, "http://localhost").await?))
    }

    pub async fn call<Q, R>(&self, method: &'static str, request: Q) -> Result<R, Failed>
    where
        Q: prost::Message + 'static,
        R: prost::Message + Default + 'static,
    {
        self.0.call(method, tonic::Request::new(request)).await.map_err(|status| {
            match std::error::Error::source(&status) {
                Some(_) => {
                    format!("the connection to the agent broke: {}", crate::rpc::failure_of(status).detail).into()
                }
                None => status.message().into(),
            }
        })
    }
}
