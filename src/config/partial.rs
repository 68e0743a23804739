//! A config that only sets up the network, so that the real one can be sent.

use std::cell::RefCell;

use super::{
    as_text,
    documents::Documents,
    keys, network,
    problem::{Problem, Remarks, shown},
    yaml,
};
use crate::net::Network;

/// With one of these, it was meant to be a whole config.
const OWN_KINDS: [&str; 2] = ["QuorumConfig", "ExtensionServiceConfig"];

pub struct PartialConfig {
    pub network: Network,
    pub warnings: Vec<Problem>,
}

impl PartialConfig {
    /// `None` unless the text has a document for the network, and no main one.
    pub fn parse(bytes: &[u8]) -> Result<Option<PartialConfig>, Problem> {
        let nodes = yaml::parse(as_text(bytes)?, 0)?;
        let remarks = RefCell::<Remarks>::default();
        let documents = Documents::sort(&nodes, &remarks)?;
        let has_any_of = |kinds: &[&str]| {
            documents
                .kinds()
                .iter()
                .any(|(kind, _)| kinds.contains(kind))
        };
        if documents.main.is_present() || has_any_of(&OWN_KINDS) || !has_any_of(&network::KINDS) {
            return Ok(None);
        }

        keys::check(&documents, false);
        for (kind, document) in documents.kinds() {
            if !network::KINDS.contains(kind) {
                document.warn(format!("{} counts only in a whole config", shown(kind)));
            }
        }
        let absent = &documents.main;
        let network = network::read(&documents, absent, absent)?;
        let remarks = remarks.take();
        if let Some(refusal) = remarks.refusals.first() {
            return Err(refusal.clone());
        }
        let warnings = remarks.into_warnings();
        Ok(Some(PartialConfig { network, warnings }))
    }
}
