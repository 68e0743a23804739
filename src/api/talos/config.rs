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
    check_mode(request.mode, call.node.view.in_maintenance())?;

    // A config of 4 MiB takes long enough to hold up the loop.
    let text = request.data;
    let parse = spawn_blocking(move || Config::parse(&text).map(|config| (config, text)));
    let parsed = parse.await.map_err(|_| Stopping)?;
    let (config, text) = parsed.map_err(|problem| Status::invalid_argument(problem.to_string()))?;
    let warnings = config.warnings_for_any_machine();
    let warnings = warnings.iter().map(ToString::to_string).collect();

    let new = NewConfig {
        config,
        text,
        is_dry_run: request.dry_run,
        is_insecure: call.caller.is_anonymous(),
    };
    let applied = ApplyConfiguration {
        warnings,
        mode: ApplyMode::NoReboot.into(),
        mode_details: call.node.commands.apply(new).await??,
    };
    Ok(ApplyConfigurationResponse {
        messages: vec![applied],
    })
}

fn check_mode(mode: i32, in_maintenance: bool) -> Result<(), Status> {
    match ApplyMode::try_from(mode) {
        Ok(ApplyMode::Auto | ApplyMode::NoReboot) => Ok(()),
        Ok(ApplyMode::Reboot) if in_maintenance => Ok(()),
        Ok(mode) => Err(Status::invalid_argument(format!(
            "quorumd does not support the mode {}; use auto or no-reboot",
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
    let Some(config) = call.node.view.config() else {
        return Err(Status::failed_precondition("this node has no config"));
    };
    let ca = &config.machine_ca;
    let now = SystemTime::now();
    let ca_lifetime = ca.not_after.duration_since(now).unwrap_or_default();
    let lifetime = positive_lifetime(request.lifetime)?.min(ca_lifetime);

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

fn positive_lifetime(lifetime: Option<Time>) -> Result<Duration, Status> {
    let seconds = lifetime.unwrap_or_default().seconds;
    if seconds <= 0 {
        return Err(Status::invalid_argument("the lifetime must be positive"));
    }
    Ok(Duration::from_secs(seconds.unsigned_abs()))
}
