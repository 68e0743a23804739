//! `talosctl kubeconfig`, which `quorumd kubeconfig` shares.

use std::{io, time::SystemTime};

use flate2::{Compression, write::GzEncoder};
use tonic::Status;

use crate::{
    api::{
        messages::{Messages, only},
        method::Call,
    },
    kubernetes::admin_kubeconfig,
    rpc::proto::machine::{Data, Empty},
};

/// It needs no running API server.
pub async fn send(call: Call, _: Empty) -> Result<Messages<Data>, Status> {
    let config = call.node.view.required_config()?;
    let Some(settings) = &config.kubernetes else {
        return Err(Status::failed_precondition(
            "this node's config does not have kubernetes.enabled",
        ));
    };
    let cluster = config.cluster_name.as_deref().unwrap_or("kubernetes");
    let text = admin_kubeconfig(settings, cluster, SystemTime::now())
        .map_err(|error| Status::internal(error.to_string()))?;
    Ok(only(Data {
        bytes: pack(&text)?,
    }))
}

/// talosctl wants a gzipped tar with this one file.
fn pack(text: &str) -> io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_size(text.len() as u64);
    header.set_mode(0o600);
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    archive.append_data(&mut header, "kubeconfig", text.as_bytes())?;
    archive.into_inner()?.finish()
}
