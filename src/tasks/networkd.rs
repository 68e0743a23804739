//! Keeps systemd's network files in step with the config and the platform.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use crate::host::{MARK, RESOLVER, TIME, render, run};
use crate::{
    agent::Handle,
    disk::{self, At, DiskError},
    net::Network,
};

const RETRY: Duration = Duration::from_secs(5);

pub async fn follow_network(handle: Arc<Handle>) {
    let (mut configs, mut facts) = (handle.config.subscribe(), handle.facts.subscribe());
    // What the services were last told of. They are told once in any case, since the last agent may have died before it did.
    let mut told: Option<BTreeMap<String, String>> = None;
    loop {
        let config = configs
            .borrow_and_update()
            .as_ref()
            .map(|config| config.network.clone())
            .unwrap_or_default();
        let platform = facts.borrow_and_update().network();
        handle.note_problem(
            "network-config",
            platform
                .as_ref()
                .err()
                .map(|it| format!("the platform's network-config is skipped: {it}")),
        );
        let files = render(&config, &platform.unwrap_or_default());
        let result = match write(&handle, &files) {
            Ok(false) if told.is_none() && files.is_empty() => Ok(()),
            Ok(_) => tell(&config, &files, told.as_ref()).await,
            Err(error) => Err(error.to_string()),
        };
        told = if result.is_ok() { Some(files) } else { told };
        handle.note_problem(
            "network",
            result
                .as_ref()
                .err()
                .map(|cause| format!("the network is not set up: {cause}")),
        );
        tokio::select! {
            _ = configs.changed() => {}
            _ = facts.changed() => {}
            () = tokio::time::sleep(RETRY), if result.is_err() => {}
        }
    }
}

/// Returns whether anything changed. A file that is the same is not touched, since networkd would set its link up anew.
fn write(handle: &Handle, files: &BTreeMap<String, String>) -> Result<bool, DiskError> {
    let (root, mut has_changed) = (handle.paths.systemd(), false);
    for (name, content) in files {
        let path = root.join(name);
        if fs::read_to_string(&path).ok().as_ref() != Some(content) {
            disk::make_dir(path.parent().unwrap_or(&root), 0o755)?;
            disk::replace(&path, content.as_bytes(), 0o644, Default::default())?;
            has_changed = true;
        }
    }
    for path in disk::entries(&root.join("network"))?
        .into_iter()
        .chain([RESOLVER, TIME].map(|name| root.join(name)))
    {
        let name = path.strip_prefix(&root).unwrap_or(&path).to_string_lossy();
        if name.contains(MARK) && !files.contains_key(&*name) {
            has_changed |= disk::optional(fs::remove_file(&path))
                .at("delete", &path)?
                .is_some();
        }
    }
    Ok(has_changed)
}

async fn tell(
    config: &Network,
    files: &BTreeMap<String, String>,
    told: Option<&BTreeMap<String, String>>,
) -> Result<(), String> {
    let differs = |name| told.is_none_or(|told| told.get(name) != files.get(name));
    let systemctl = async |verb: &str, unit: &str| {
        run("systemctl", &["--no-block", verb, unit].map(AsRef::as_ref)).await
    };
    if told != Some(files) {
        run("networkctl", &["reload".as_ref()]).await?;
    }
    if differs(RESOLVER) {
        systemctl("try-restart", "systemd-resolved.service").await?;
    }
    if differs(TIME) {
        systemctl(
            if config.is_time_off {
                "stop"
            } else {
                "restart"
            },
            "systemd-timesyncd.service",
        )
        .await?;
    }
    Ok(())
}
