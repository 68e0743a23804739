//! The gRPC status for each way in which the agent can say no.

use tonic::Status;

use crate::{
    agent::channels::{ApplyError, Stopping},
    backup::BackupError,
    bundle::BundleError,
    plan::Answer,
    slots::SlotError,
    text::printable,
};

/// The planner's message if it did what was asked, and otherwise its refusal.
pub fn outcome(answer: Answer) -> Result<String, Status> {
    match answer {
        Answer::Done(message) => Ok(message),
        Answer::AlreadyExists(message) => Err(Status::already_exists(message)),
        Answer::NotFound(message) => Err(Status::not_found(message)),
        Answer::Refused(message) => Err(Status::failed_precondition(message)),
    }
}

impl From<Stopping> for Status {
    fn from(stopping: Stopping) -> Status {
        Status::unavailable(stopping.to_string())
    }
}

impl From<BackupError> for Status {
    fn from(error: BackupError) -> Status {
        match error {
            // Its source is left out, since it would pass for a failure of the caller's connection.
            BackupError::Call(status) => Status::new(status.code(), status.message()),
            BackupError::NoRoomToRestore(_) => Status::resource_exhausted(error.to_string()),
            other => Status::failed_precondition(other.to_string()),
        }
    }
}

impl From<SlotError> for Status {
    fn from(error: SlotError) -> Status {
        Status::failed_precondition(printable(&error.to_string()))
    }
}

impl From<BundleError> for Status {
    fn from(error: BundleError) -> Status {
        SlotError::from(error).into()
    }
}

impl From<ApplyError> for Status {
    fn from(error: ApplyError) -> Status {
        let message = error.to_string();
        match error {
            // InvalidArgument is the one error that the Terraform provider does not retry.
            ApplyError::Subnets(_)
            | ApplyError::Firewall(_)
            | ApplyError::Encryption(_)
            | ApplyError::Refused { .. }
            | ApplyError::VotersUnheard
            | ApplyError::Flags { .. }
            | ApplyError::Install(_) => Status::invalid_argument(printable(&message)),
            ApplyError::Closed => Status::permission_denied(message),
            ApplyError::ImageOnTrial
            | ApplyError::Disk(_)
            | ApplyError::DiskHangs
            | ApplyError::StoreHangs => Status::unavailable(message),
        }
    }
}
