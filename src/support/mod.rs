//! The files of a support archive. None of them holds a key, a token or any of etcd's data.

mod machine;
mod network;

pub use machine::kernel_log;

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    sync::Arc,
};

use crate::{
    config::{Config, without_flag_secrets},
    etcd,
    model::ExtraArgs,
    paths::Paths,
    rpc::proto::quorumd::SupportFile,
    status::Status,
};

/// Of a longer file, only this many bytes at its end are kept.
const MAX_FILE: u64 = 2 << 20;

/// What a running agent adds to the archive.
pub struct AgentState {
    pub status: Arc<Status>,
    /// `None` while the agent has no config.
    pub config: Option<Arc<Config>>,
    /// The latest lines, oldest first, each with its line break.
    pub log: Vec<String>,
    /// The system's journal is included only if the agent owns the machine.
    pub owns_machine: bool,
}

/// Without an agent, the files hold what the disk and the kernel have.
pub async fn collect(paths: &Paths, agent: Option<AgentState>) -> Vec<SupportFile> {
    let config = current_config(paths, agent.as_ref());
    let flags = match &config {
        Ok(config) => config.extra_args.clone(),
        Err(_) => ExtraArgs::new(),
    };
    let kubernetes_logs = config
        .as_ref()
        .map(|config| kubernetes_logs(paths, config))
        .unwrap_or_default();
    let redacted_config = config.map(|config| config.redacted.clone());
    let state = tail(&paths.state_file()).and_then(|state| without_flag_values(&state));
    let etcd_log = tail(&paths.etcd_log()).map(|log| without_secrets(&log, &flags));

    let mut files = vec![
        support_file("config.yaml", redacted_config),
        support_file("state.json", state),
        support_file("etcd.log", etcd_log),
        support_file("system.txt", Ok(machine::system())),
        support_file("disk.txt", Ok(machine::disk_use(paths))),
    ];

    files.extend(kubernetes_logs);

    let listings = network::list().await;
    files.push(support_file("links.txt", listings.links));
    files.push(support_file("addresses.txt", listings.addresses));
    files.push(support_file("routes.txt", listings.routes));

    if let Some(agent) = agent {
        let status = serde_json::to_vec_pretty(&*agent.status).map_err(io::Error::other);
        files.push(support_file("status.json", status));
        files.push(support_file("quorumd.log", Ok(agent.log.concat())));
        if agent.owns_machine {
            files.push(support_file("journal.log", machine::journal().await));
        }
    }
    files
}

fn kubernetes_logs(paths: &Paths, config: &Config) -> Vec<SupportFile> {
    let programs = config
        .kubernetes
        .iter()
        .flat_map(|settings| &settings.programs);
    let logs = programs.map(|(program, settings)| {
        let log = tail(&paths.kubernetes_log(*program));
        let log =
            log.map(|log| without_flag_secrets(&String::from_utf8_lossy(&log), &settings.flags));
        support_file(&format!("{program}.log"), log)
    });
    logs.collect()
}

/// The agent's config if it has one, else the stored one.
fn current_config(paths: &Paths, agent: Option<&AgentState>) -> io::Result<Arc<Config>> {
    if let Some(agent) = agent
        && let Some(config) = &agent.config
    {
        return Ok(config.clone());
    }
    let stored = Config::read(&paths.stored_config()).map_err(io::Error::other)?;
    Ok(Arc::new(stored))
}

/// Content that could not be had becomes a file that says why.
fn support_file(name: &str, content: io::Result<impl Into<Vec<u8>>>) -> SupportFile {
    match content {
        Ok(content) => {
            let mut content: Vec<u8> = content.into();
            let excess = content.len().saturating_sub(MAX_FILE as usize);
            content.drain(..excess);
            SupportFile {
                name: name.to_owned(),
                content,
            }
        }
        Err(error) => SupportFile {
            name: format!("{name}.error"),
            content: error.to_string().into_bytes(),
        },
    }
}

/// etcd logs its arguments at each start, and those of an earlier start may be in no config any
/// more. So the flags that the log itself shows are removed as well as the configured ones.
fn without_secrets(log: &[u8], configured: &ExtraArgs) -> Vec<u8> {
    let log = without_flag_secrets(&String::from_utf8_lossy(log), configured);
    without_flag_secrets(&log, &etcd::logged_flags(&log)).into_bytes()
}

/// The state holds the kept setup's flags, and their values may be secrets. For that reason a state
/// that does not parse is not shown at all.
fn without_flag_values(state: &[u8]) -> io::Result<Vec<u8>> {
    let mut state: serde_json::Value = serde_json::from_slice(state)?;
    if let Some(serde_json::Value::Object(flags)) = state.pointer_mut("/rollout/kept/flags") {
        for values in flags.values_mut() {
            *values = "(removed)".into();
        }
    }
    Ok(serde_json::to_vec_pretty(&state)?)
}

/// The file's last `MAX_FILE` bytes.
fn tail(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(MAX_FILE);
    file.seek(SeekFrom::Start(start))?;

    let mut bytes = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_secrets_of_earlier_starts_are_taken_out_of_the_log() {
        let log = r#"{"msg":"Running: ","args":["etcd","--key-file=/run/server.key","--auth-token=jwt,\"0ld-secret"]}
{"msg":"starting an etcd server","auth-token":"jwt,\"0ld-secret","snapshot-count":100000}
{"msg":"Running: ","args":["etcd","--snapshot-count=100000"]}"#;
        let shown = String::from_utf8(without_secrets(log.as_bytes(), &ExtraArgs::new())).unwrap();
        assert_eq!(shown, log.replace(r#"jwt,\"0ld-secret"#, "(removed)"));
    }
}
