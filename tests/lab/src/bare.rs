//! etcd with no agent, as kubeadm or a person would run it.

use std::process::Command;

use crate::{Ca, Node, Pair};

pub struct Bare {
    pub initial_cluster: String,
    pub state: &'static str,
    pub trusts: Ca,
    /// By default, a certificate that names only the host's own address.
    pub identity: Option<Pair>,
}

impl Bare {
    pub fn founding<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Bare {
        let nodes: Vec<&Node> = nodes.into_iter().collect();
        let entries: Vec<String> = nodes
            .iter()
            .map(|node| format!("{}={}", node.hostname, node.url(2380)))
            .collect();
        Bare {
            initial_cluster: entries.join(","),
            state: "new",
            trusts: nodes[0].lab.etcd_ca.clone(),
            identity: None,
        }
    }

    /// Starts each host's etcd, and waits until they are one cluster. Returns its ID.
    pub fn cluster(nodes: &mut [Node]) -> u64 {
        let bare = Bare::founding(&*nodes);
        nodes.iter_mut().for_each(|node| bare.start(node));
        crate::settle(&*nodes)
    }

    pub fn start(&self, node: &mut Node) {
        node.spawn(&mut self.command(node));
    }

    pub fn command(&self, node: &Node) -> Command {
        let own = || {
            node.lab
                .etcd_ca
                .issue(&[&node.address().to_string()], |_| {})
        };
        let Pair { crt, key } = self.identity.clone().unwrap_or_else(own);
        let files = [
            ("cert-file", &crt),
            ("key-file", &key),
            ("trusted-ca-file", &self.trusts.0.crt),
        ];
        let mut command = node.command(&node.etcd_binary);
        for (flag, path) in
            files.map(|(flag, content)| (flag, node.lab.file(flag, content).display().to_string()))
        {
            command.args([format!("--{flag}={path}"), format!("--peer-{flag}={path}")]);
        }
        let peer = node.url(2380);
        let client = node.url(2379);
        command
            .args(["--client-cert-auth", "--peer-client-cert-auth"])
            .args([
                format!("--name={}", node.hostname),
                format!("--data-dir={}/var/lib/etcd", node.root.display()),
                format!("--initial-cluster={}", self.initial_cluster),
                format!("--initial-cluster-state={}", self.state),
                format!("--listen-peer-urls={peer}"),
                format!("--initial-advertise-peer-urls={peer}"),
                format!("--listen-client-urls={client}"),
                format!("--advertise-client-urls={client}"),
            ]);
        command
    }
}
