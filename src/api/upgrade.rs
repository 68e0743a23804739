//! Bundles on their way into the idle slot, and the reboot into that slot.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use tonic::Status;

use super::{limits::unless_stalled, messages::Messages, method::Call, node::Node};
use crate::{
    bundle::{Bundle, BundleError, Head, Pieces, Source},
    model::{Operation, Token},
    random,
    rpc::proto::{
        machine::{Empty, Rollback, RollbackResponse, Upgrade, UpgradeRequest, UpgradeResponse},
        quorumd::{BootSlotRequest, BundleHead, BundlePiece, Outcome},
    },
    slots::{BootDisk, SlotError},
};

pub async fn check(call: Call, request: BundleHead) -> Result<Outcome, Status> {
    let head = Head {
        manifest: request.manifest,
        signature: request.signature,
    };
    let (_, message) = check_head(&call.node, &head).await?;
    Ok(Outcome { message })
}

pub async fn write(call: Call, upload: Messages<BundlePiece>) -> Result<Outcome, Status> {
    let pieces = unless_stalled(upload).map_ok(|piece| piece.bytes.into());
    let image = write_slot(&call.node, pieces.map_err(BundleError::Upload).boxed()).await?;
    let message = format!("the idle slot holds the image {image}");
    Ok(Outcome { message })
}

pub async fn boot(call: Call, request: BootSlotRequest) -> Result<Outcome, Status> {
    let message = boot_idle(&call.node, Token(request.image)).await?;
    Ok(Outcome { message })
}

/// Unlike Talos, this takes the cluster's turn whatever the flags say.
pub async fn talos_upgrade(call: Call, request: UpgradeRequest) -> Result<UpgradeResponse, Status> {
    let node = &call.node;
    let disk = boot_disk(node)?;
    if !request.image.contains("://") {
        return Err(Status::invalid_argument(
            "this node runs quorumd, and cannot install Talos's images. \
             Give --image the http:// or https:// URL of a bundle.",
        ));
    }
    let _upgrading = node.talos_upgrade.try_lock().or(Err(SlotError::Busy))?;

    let outbound = node.machine.cloud.outbound();
    let pieces = Source::Url(request.image).open(&outbound).await?;
    let image = write_slot(node, pieces).await?;
    disk.set_next_awaited(true);
    let booted = node.operate(Operation::BootIdle(image)).await;
    let ack = booted.map_err(|refusal| match request.force {
        true => {
            let message = format!("{} --force does not go past this.", refusal.message());
            Status::new(refusal.code(), message)
        }
        false => refusal,
    })?;
    let actor_id = random::token().to_string();
    Ok(UpgradeResponse {
        messages: vec![Upgrade { ack, actor_id }],
    })
}

/// The earlier image gets a trial too. During a trial, this ends that trial.
pub async fn talos_rollback(call: Call, _: Empty) -> Result<RollbackResponse, Status> {
    let node = &call.node;
    let disk = boot_disk(node)?;
    if disk.status().on_trial {
        node.operate(Operation::RejectImage).await?;
    } else {
        boot_idle(node, disk.previous()?).await?;
    }
    Ok(RollbackResponse {
        messages: vec![Rollback {}],
    })
}

fn boot_disk(node: &Node) -> Result<&Arc<BootDisk>, Status> {
    let disk = node.machine.boot_disk.as_ref();
    let disk = disk.map_err(|reason| Status::failed_precondition(reason.to_string()))?;
    node.machine.check_owned()?;
    Ok(disk)
}

/// Returns the image's ID, and the planner's consent.
async fn check_head(node: &Node, head: &Head) -> Result<(Token, String), Status> {
    let disk = boot_disk(node)?;
    let config = node.view.required_config()?;
    let manifest = disk.accept(head, &config.quorum.upgrades.trusted_keys)?;
    let image = manifest.image.image();
    let consent = node.operate(Operation::CheckImage(image)).await?;
    Ok((image.id, consent))
}

async fn write_slot(node: &Node, pieces: Pieces) -> Result<Token, Status> {
    let bundle = Bundle::read(pieces).await?;
    let (image, _) = check_head(node, &bundle.head).await?;
    let config = node.view.required_config()?;
    let keys = &config.quorum.upgrades.trusted_keys;
    boot_disk(node)?.write(bundle, keys).await?;
    tracing::info!(%image, "wrote the idle slot");
    Ok(image)
}

async fn boot_idle(node: &Node, image: Token) -> Result<String, Status> {
    boot_disk(node)?.set_next_awaited(false);
    node.operate(Operation::BootIdle(image)).await
}
