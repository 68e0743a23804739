//! `talosctl apply-config` and `talosctl config new`.

use std::time::{Duration, SystemTime};

use tokio::task::spawn_blocking;
use tonic::Status;

use crate::{
    agent::channels::{NewConfig, Stopping},
    api::{
        access::{ADMIN, GRANTABLE, OPERATOR},
        method::Call,
    },
    config::{self, Config},
    pki::Leaf,
    rpc::proto::machine::{
        ApplyConfiguration, ApplyConfigurationRequest, ApplyConfigurationResponse, ApplyMode,
        GenerateClientConfiguration, GenerateClientConfigurationRequest,
        GenerateClientConfigurationResponse, Time,
    },
};

// InvalidArgument is the one error that the Terraform provider does not retry.
pub async fn apply(
    call: Call,
    request: ApplyConfigurationRequest,
) -> Result<ApplyConfigurationResponse, Status> {
    let try_for = try_length(&request, call.node.view.in_maintenance())?;

    // A config of 4 MiB takes long enough to hold up the loop.
    let text = request.data;
    let parse = spawn_blocking(move || Config::parse(&text));
    let parsed = parse.await.map_err(|_| Stopping)?;
    let config = parsed.map_err(|problem| Status::invalid_argument(problem.to_string()))?;
    let warnings = config.warnings_for_any_machine();
    let warnings = warnings.iter().map(ToString::to_string).collect();

    let new = NewConfig {
        config,
        is_dry_run: request.dry_run,
        try_for,
        is_insecure: call.caller.is_anonymous(),
        caller: call.caller.source,
    };
    let mode = match try_for {
        Some(_) => ApplyMode::Try,
        None => ApplyMode::NoReboot,
    };
    let applied = ApplyConfiguration {
        warnings,
        mode: mode.into(),
        mode_details: call.node.commands.apply(new).await??,
    };
    Ok(ApplyConfigurationResponse {
        messages: vec![applied],
    })
}

/// For how long the config is to be tried. `None` for a mode that stores it.
fn try_length(
    request: &ApplyConfigurationRequest,
    in_maintenance: bool,
) -> Result<Option<Duration>, Status> {
    const DEFAULT: Duration = Duration::from_secs(60);

    match ApplyMode::try_from(request.mode) {
        Ok(ApplyMode::Auto | ApplyMode::NoReboot) => Ok(None),
        Ok(ApplyMode::Reboot) if in_maintenance => Ok(None),
        Ok(ApplyMode::Try) if in_maintenance => Err(Status::invalid_argument(
            "this node has no config to go back to, so it cannot try one; use the mode auto",
        )),
        Ok(ApplyMode::Try) => match request.try_mode_timeout {
            Some(timeout) => positive(timeout, "the timeout").map(Some),
            None => Ok(Some(DEFAULT)),
        },
        Ok(mode) => Err(Status::invalid_argument(format!(
            "quorumd does not support the mode {}; use auto, no-reboot or try",
            mode.as_str_name().to_lowercase()
        ))),
        Err(_) => Err(Status::invalid_argument("unknown mode")),
    }
}

pub async fn new_client(
    call: Call,
    request: GenerateClientConfigurationRequest,
) -> Result<GenerateClientConfigurationResponse, Status> {
    let roles = roles_to_grant(&request.roles)?;
    let config = call.node.view.required_config()?;
    let ca = &config.machine_ca;
    let now = SystemTime::now();
    let ca_lifetime = ca.not_after.duration_since(now).unwrap_or_default();
    let lifetime = positive(request.lifetime.unwrap_or_default(), "the lifetime")?.min(ca_lifetime);

    let pair = ca
        .issue_with_new_key(&Leaf::client(&roles, lifetime), now)
        .map_err(|error| Status::internal(error.to_string()))?;
    let role = roles[0].trim_start_matches("os:");
    let context = format!("{role}@{}", call.node.view.status().name);
    let talosconfig = config::talosconfig(&context, &[], &ca.trusted_pem(), &pair);

    let generated = GenerateClientConfiguration {
        ca: ca.trusted_pem().into(),
        crt: pair.certificate.into(),
        key: pair.key.into(),
        talosconfig: talosconfig.into(),
    };
    Ok(GenerateClientConfigurationResponse {
        messages: vec![generated],
    })
}

/// One or two roles, the strongest first.
fn roles_to_grant(wanted: &[String]) -> Result<Vec<&'static str>, Status> {
    let are_known = wanted.iter().all(|role| GRANTABLE.contains(&role.as_str()));
    if wanted.is_empty() || !are_known {
        return Err(Status::invalid_argument(format!(
            "the roles are {}",
            GRANTABLE.join(", ")
        )));
    }
    let mut roles = GRANTABLE.to_vec();
    roles.retain(|role| wanted.iter().any(|name| name == role));
    // The admin's role and the operator's each include all the roles that follow.
    if [ADMIN, OPERATOR].contains(&roles[0]) {
        roles.truncate(1);
    }
    Ok(roles)
}

fn positive(duration: Time, what: &str) -> Result<Duration, Status> {
    if duration.seconds <= 0 {
        return Err(Status::invalid_argument(format!(
            "{what} must be positive, and at least 1s"
        )));
    }
    Ok(Duration::from_secs(duration.seconds.unsigned_abs()))
}
