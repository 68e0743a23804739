//! Reads and writes the board, through this node's own etcd.

use std::net::Ipv4Addr;

use crate::{
    etcd::{KUBERNETES_KEY, admin},
    model::{
        CLIENT_PORT, Revision,
        kubernetes::{Board, Read},
    },
    pki::Credentials,
    rpc::{Channel, Target},
};

/// Keeps its connection for as long as that works.
#[derive(Default)]
pub struct BoardLink {
    channel: Option<Channel>,
}

impl BoardLink {
    pub async fn read(&mut self, credentials: &Credentials) -> Option<Read> {
        let channel = match self.channel.take() {
            Some(channel) => channel,
            None => {
                let target = Target {
                    socket: (Ipv4Addr::LOCALHOST, CLIENT_PORT).into(),
                    names: Vec::new(),
                };
                let connected = Channel::connect(&target, &credentials.etcd_client, None).await;
                connected.ok()?
            }
        };
        let keys = admin::Keys::read(&channel).await.ok()?;
        self.channel = Some(channel);

        // A value that cannot be read must not keep every node from its turn for ever.
        let (value, revision) = keys.get(KUBERNETES_KEY);
        let board = serde_json::from_str(value).unwrap_or_default();
        Some(Read { board, revision })
    }

    /// Returns whether it was written. The read that gave the revision has left the connection.
    pub async fn post(&self, board: &Board, revision: Revision) -> bool {
        let (Some(channel), Ok(value)) = (&self.channel, serde_json::to_vec(board)) else {
            return false;
        };
        let put = vec![admin::put(KUBERNETES_KEY, value)];
        let written = admin::if_unchanged(channel, KUBERNETES_KEY, revision, put).await;
        written.unwrap_or(false)
    }

    pub fn close(&mut self) {
        self.channel = None;
    }
}
