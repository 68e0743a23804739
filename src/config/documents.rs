//! Sorts the documents of a config by kind, so that their order does not matter.

use std::cell::RefCell;

use super::{
    field::{Field, near_miss},
    problem::{Problem, shown},
    yaml::Node,
};

const USED_KINDS: [&str; 16] = [
    "QuorumConfig",
    "ExtensionServiceConfig",
    "HostnameConfig",
    "KubeAPIServerCAConfig",
    "KubeClusterConfig",
    "KubeNetworkConfig",
    "Layer2VIPConfig",
    "HCloudVIPConfig",
    "LinkConfig",
    "LinkAliasConfig",
    "VLANConfig",
    "BondConfig",
    "DHCPv4Config",
    "DHCPv6Config",
    "ResolverConfig",
    "TimeSyncConfig",
];

pub struct Documents<'a> {
    /// The document with `machine` and `cluster`.
    pub main: Field<'a>,
    kinds: Vec<(&'a str, Field<'a>)>,
}

impl<'a> Documents<'a> {
    pub fn sort(
        nodes: &'a [Node],
        warnings: &'a RefCell<Vec<Problem>>,
    ) -> Result<Documents<'a>, Problem> {
        let (mut main, mut kinds) = (None, Vec::new());
        for document in nodes
            .iter()
            .map(|node| Field::document(node, warnings))
            .filter(Field::is_present)
        {
            let kind = document.get("kind")?;
            let is_main =
                document.get("machine")?.is_present() || document.get("cluster")?.is_present();
            match kind.text()? {
                Some(name) if is_main => {
                    let cause = format!(
                        "{} needs a document of its own: put a --- line before it",
                        shown(name)
                    );
                    return Err(kind.problem(cause));
                }
                Some(name) => {
                    if let Some(meant) = near_miss(name, &USED_KINDS).filter(|meant| *meant != name)
                    {
                        kind.warn(format!("{} is skipped; did you mean {meant}?", shown(name)));
                    }
                    kinds.push((name, document));
                }
                None if !is_main => {
                    return Err(
                        document.problem("this document has no kind, and no machine section")
                    );
                }
                None if main.is_some() => {
                    return Err(document.problem("a second document has machine or cluster"));
                }
                None => main = Some(document),
            }
        }
        let missing = || {
            Problem::general(
                "no document has the machine and cluster sections of a Talos machine config",
            )
        };
        Ok(Documents {
            main: main.ok_or_else(missing)?,
            kinds,
        })
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Field<'a>> {
        self.kinds
            .iter()
            .filter(move |(name, _)| *name == kind)
            .map(|(_, document)| document)
    }

    pub fn single(&self, kind: &str) -> Result<Option<&Field<'a>>, Problem> {
        match self.all(kind).nth(1) {
            Some(second) => Err(second.problem(format!("a second {kind} document"))),
            None => Ok(self.all(kind).next()),
        }
    }
}
