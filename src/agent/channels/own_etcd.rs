//! Connections to this node's etcd, for work that runs beside the loop.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use tokio::sync::watch;

use crate::{
    model::CLIENT_PORT,
    pki::Credentials,
    rpc::{Channel, Target},
    status::Status,
};

/// Where this node's own etcd is asked.
pub const OWN_ETCD: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(Clone)]
pub struct OwnEtcd {
    credentials: watch::Receiver<Option<Arc<Credentials>>>,
    status: watch::Receiver<Arc<Status>>,
}

impl OwnEtcd {
    pub(super) fn new(
        credentials: watch::Receiver<Option<Arc<Credentials>>>,
        status: watch::Receiver<Arc<Status>>,
    ) -> OwnEtcd {
        OwnEtcd {
            credentials,
            status,
        }
    }

    /// A new connection, so that a long call holds up no probe.
    pub async fn connect(&self) -> Result<Channel, tonic::Status> {
        let Some(credentials) = self.credentials.borrow().clone() else {
            return Err(self.unavailable(""));
        };
        let target = Target {
            socket: (OWN_ETCD, CLIENT_PORT).into(),
            names: Vec::new(),
        };
        Channel::connect(&target, &credentials.etcd_client, None)
            .await
            .map_err(|failure| self.unavailable(&failure.to_string()))
    }

    /// The node's blocker, if it has one, says more than the connection's own failure.
    fn unavailable(&self, failure: &str) -> tonic::Status {
        let status = self.status.borrow();
        let cause = match &status.blocker {
            Some(blocker) => &blocker.message,
            None => failure,
        };
        tonic::Status::unavailable(format!("etcd does not serve on this node: {cause}"))
    }
}
