//! The files of a support archive. None of them holds a key, a token or any of etcd's data.

mod network;

use std::{
    fmt::Write,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
};

use crate::{
    agent::Handle,
    config::{Config, without_flag_secrets},
    disk, etcd, host,
    model::{ExtraArgs, readable_size},
    paths::Paths,
    rpc::proto::quorumd::SupportFile,
};

/// Of each file, the end.
const MAX_FILE: u64 = 2 << 20;
const MAX_LISTED: usize = 2000;

/// Without an agent, it gives what the disk and the kernel have. A part that fails becomes a file that says why.
pub async fn collect(paths: &Paths, agent: Option<&Handle>) -> Vec<SupportFile> {
    let config = match agent.and_then(|agent| agent.config.borrow().clone()) {
        Some(config) => Ok(config),
        None => Config::read(&paths.stored_config())
            .map(Arc::new)
            .map_err(|error| io::Error::other(error.to_string())),
    };
    let flags = config
        .as_ref()
        .map(|config| config.extra_args.clone())
        .unwrap_or_default();
    let mut files: Vec<(&str, io::Result<Vec<u8>>)> = vec![
        (
            "config.yaml",
            config.map(|config| config.redacted.clone().into_bytes()),
        ),
        (
            "state.json",
            tail(&paths.state_file()).and_then(|state| without_flag_values(&state)),
        ),
        (
            "etcd.log",
            tail(&paths.etcd_log()).map(|log| without_secrets(&log, &flags)),
        ),
        ("system.txt", Ok(system().into())),
        ("disk.txt", Ok(disk_use(paths).into())),
    ];
    files.extend(
        network::describe()
            .await
            .map(|(name, text)| (name, text.map(String::into_bytes))),
    );
    if let Some(agent) = agent {
        files.push((
            "status.json",
            serde_json::to_vec_pretty(&**agent.status.borrow()).map_err(io::Error::other),
        ));
        files.push((
            "quorumd.log",
            Ok(agent
                .log
                .items()
                .into_iter()
                .flat_map(|(_, line)| line.into_bytes())
                .collect()),
        ));
    }
    if agent.is_some_and(|agent| agent.owns_machine) {
        files.push(("journal.log", journal().await));
    }
    let file = |(name, content): (&str, io::Result<Vec<u8>>)| match content {
        Ok(mut content) => {
            content.drain(..content.len().saturating_sub(MAX_FILE as usize));
            SupportFile {
                name: name.to_owned(),
                content,
            }
        }
        Err(error) => SupportFile {
            name: format!("{name}.error"),
            content: error.to_string().into(),
        },
    };
    files.into_iter().map(file).collect()
}

/// etcd logs its arguments at each start, and those of an earlier start may be in no config any more.
fn without_secrets(log: &[u8], configured: &ExtraArgs) -> Vec<u8> {
    let log = without_flag_secrets(&String::from_utf8_lossy(log), configured);
    without_flag_secrets(&log, &etcd::logged_flags(&log)).into_bytes()
}

/// The state holds the kept setup's flags, and their values may be secrets. A damaged one is not shown for that reason.
fn without_flag_values(state: &[u8]) -> io::Result<Vec<u8>> {
    let mut state: serde_json::Value = serde_json::from_slice(state)?;
    if let Some(flags) = state
        .pointer_mut("/rollout/kept/flags")
        .and_then(|flags| flags.as_object_mut())
    {
        flags
            .values_mut()
            .for_each(|values| *values = "(removed)".into());
    }
    Ok(serde_json::to_vec_pretty(&state)?)
}

/// Earlier boots too, but for the lines that quote the kernel's command line.
async fn journal() -> io::Result<Vec<u8>> {
    let arguments = [
        "--merge",
        "--no-pager",
        "--lines=10000",
        "--output=short-iso-precise",
    ]
    .map(AsRef::as_ref);
    let text = host::run("journalctl", &arguments)
        .await
        .map_err(io::Error::other)?;
    let is_safe = |line: &&str| {
        !["talos.config", "quorumd.config", "ommand line"]
            .iter()
            .any(|it| line.contains(it))
    };
    Ok(String::from_utf8_lossy(&text)
        .split_inclusive('\n')
        .filter(is_safe)
        .collect::<String>()
        .into())
}

fn tail(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(MAX_FILE),
    ))?;
    file.take(MAX_FILE).read_to_end(&mut bytes).map(|_| bytes)
}

/// The kernel's command line is left out, since a config's URL on it may carry a token.
fn system() -> String {
    let read = |path: &str| {
        format!(
            "# {path}\n{}\n",
            fs::read_to_string(path).unwrap_or_else(|error| error.to_string())
        )
    };
    let files = [
        "/proc/version",
        "/proc/uptime",
        "/proc/loadavg",
        "/proc/meminfo",
        "/etc/resolv.conf",
    ]
    .map(read);
    format!(
        "quorumd {}\n\n{}",
        env!("CARGO_PKG_VERSION"),
        files.concat()
    )
}

fn disk_use(paths: &Paths) -> String {
    let mut text = String::new();
    for root in [
        paths.etcd_data(),
        paths.state(),
        paths.etcd_log().with_file_name(""),
        paths.run(),
    ] {
        let size = disk::file_system(&root).map_or(0, |it| it.f_blocks.saturating_mul(it.f_frsize));
        _ = writeln!(
            text,
            "# {}: {} free of {}",
            root.display(),
            readable_size(disk::free_bytes(&root)),
            readable_size(size)
        );
        let mut pending = vec![root];
        for _ in 0..MAX_LISTED {
            let Some(path) = pending.pop() else { break };
            let Ok(file) = fs::symlink_metadata(&path) else {
                continue;
            };
            _ = writeln!(
                text,
                "{:o} {}:{} {:>12} {}",
                file.mode(),
                file.uid(),
                file.gid(),
                file.len(),
                path.display()
            );
            if file.is_dir() {
                pending.extend(disk::entries(&path).unwrap_or_default().into_iter().rev());
            }
        }
    }
    text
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
