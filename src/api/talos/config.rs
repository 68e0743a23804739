//! `talosctl apply-config` and `talosctl config new`.

use std::time::{Duration, SystemTime};

use tonic::Status;

use crate::{
    agent::{ApplyError, Handle, NewConfig},
    api::{
        access::{ADMIN, Caller, GRANTABLE, OPERATOR},
        stopping,
    },
    config::{self, Config},
    pki::Leaf,
    rpc::proto::machine::{
        Applied, ApplyMode, ApplyRequest, ClientConfiguration, ClientConfigurationRequest,
    },
    text::printable,
};

pub async fn apply(
    handle: &Handle,
    caller: &Caller,
    request: ApplyRequest,
) -> Result<Applied, Status> {
    // InvalidArgument is the one error that the Terraform provider does not retry.
    match ApplyMode::try_from(request.mode).map_err(|_| Status::invalid_argument("unknown mode"))? {
        ApplyMode::Auto | ApplyMode::NoReboot => {}
        ApplyMode::Reboot if handle.in_maintenance() => {}
        mode => {
            let name = mode.as_str_name().to_lowercase();
            return Err(Status::invalid_argument(format!(
                "quorumd does not support the mode {name}; use auto or no-reboot"
            )));
        }
    }
    let parsed = tokio::task::spawn_blocking(move || {
        Config::parse(&request.data).map(|config| (config, request.data))
    })
    .await;
    let (config, text) = parsed
        .map_err(|_| stopping())?
        .map_err(|problem| Status::invalid_argument(problem.to_string()))?;
    let warnings = config.warnings.iter().map(ToString::to_string).collect();

    let new = NewConfig {
        config,
        text,
        is_dry_run: request.dry_run,
        is_insecure: caller.roles.is_none(),
    };
    let details = handle
        .apply(new)
        .await
        .ok_or_else(stopping)?
        .map_err(|error| match error {
            ApplyError::CutsOff(_) | ApplyError::Flags(_) | ApplyError::Install(_) => {
                Status::invalid_argument(printable(&error.to_string()))
            }
            ApplyError::Closed => Status::permission_denied(error.to_string()),
            ApplyError::Disk(_) => Status::unavailable(error.to_string()),
        })?;
    Ok(Applied {
        warnings,
        mode: ApplyMode::NoReboot.into(),
        details,
    })
}

pub fn new_client(
    handle: &Handle,
    request: ClientConfigurationRequest,
) -> Result<ClientConfiguration, Status> {
    let mut roles: Vec<&str> = GRANTABLE
        .into_iter()
        .filter(|role| request.roles.iter().any(|it| it == role))
        .collect();
    if roles.is_empty()
        || request
            .roles
            .iter()
            .any(|role| !roles.contains(&role.as_str()))
    {
        return Err(Status::invalid_argument(format!(
            "the roles are {}",
            GRANTABLE.join(", ")
        )));
    }
    // Each of these two includes all that follow it, so at most two roles remain.
    if [ADMIN, OPERATOR].contains(&roles[0]) {
        roles.truncate(1);
    }
    let config = handle
        .config
        .borrow()
        .clone()
        .ok_or_else(|| Status::failed_precondition("this node has no config"))?;
    let (ca, now) = (&config.machine_ca, SystemTime::now());
    let seconds = request
        .lifetime
        .and_then(|it| u64::try_from(it.seconds).ok())
        .filter(|seconds| *seconds > 0);
    let lifetime = Duration::from_secs(
        seconds.ok_or_else(|| Status::invalid_argument("the lifetime must be positive"))?,
    );
    let lifetime = lifetime.min(ca.not_after.duration_since(now).unwrap_or_default());

    let pair = ca
        .issue_with_new_key(&Leaf::client(&roles, lifetime), now)
        .map_err(|it| Status::internal(it.to_string()))?;
    let context = format!(
        "{}@{}",
        roles[0].trim_start_matches("os:"),
        handle.status.borrow().name
    );
    let talosconfig = config::talosconfig(&context, &[], &ca.trusted_pem(), &pair).into();
    Ok(ClientConfiguration {
        ca: ca.trusted_pem().into(),
        crt: pair.certificate.into(),
        key: pair.key.into(),
        talosconfig,
    })
}
