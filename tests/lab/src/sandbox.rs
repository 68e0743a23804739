//! Runs the current program again in namespaces of its own. When it ends there, the kernel ends all
//! that it started.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode, ExitStatus},
    sync::Arc,
    thread,
};

use crate::{HUB, Lab, mount, run};

/// The variable that holds the lab's directory. It is set only inside the sandbox.
const INSIDE: &str = "QUORUMD_LAB_DIR";
const OUTER_PID: &str = "QUORUMD_LAB_PID";
const SHOWN_LINES: usize = 40;

/// The body of a `#[test]`, which must be called from the test's own thread.
pub fn test(quorumd: &str, body: impl FnOnce(&Arc<Lab>)) {
    if let Some(lab) = enter(Path::new(quorumd)) {
        body(&lab);
        return fs::write(lab.dir.join("passed"), "").unwrap();
    }
    let dir = new_dir();
    let name = thread::current().name().unwrap().to_owned();
    let ran = run(outside(dir.path(), 600).args(["--exact", &name, "--nocapture"]));
    // A name that matches no test also exits with success, but leaves no `passed` file.
    let has_passed = ran.ok && dir.path().join("passed").exists();
    assert!(
        has_passed,
        "{}\n{}{}",
        log_tails(dir.path()),
        ran.stdout,
        ran.stderr
    );
}

/// The body of a program whose first argument is the quorumd binary. It is stopped after `limit`
/// seconds.
pub fn program(limit: u64, body: impl FnOnce(&Arc<Lab>)) -> ExitCode {
    let quorumd = env::args()
        .nth(1)
        .expect("the first argument is the quorumd binary");
    if let Some(lab) = enter(&fs::canonicalize(quorumd).unwrap()) {
        body(&lab);
        return ExitCode::SUCCESS;
    }
    let dir = new_dir();
    let status = outside(dir.path(), limit)
        .args(env::args().skip(1))
        .status();
    if status.as_ref().is_ok_and(ExitStatus::success) {
        return ExitCode::SUCCESS;
    }
    eprintln!(
        "{}\nfailed ({status:?}); the nodes' files are in {}",
        log_tails(dir.path()),
        dir.path().display()
    );
    drop(dir.keep());
    ExitCode::FAILURE
}

/// The ID, as the rest of the machine knows it, of a process in the lab's network namespace.
pub fn outer_pid() -> String {
    env::var(OUTER_PID).unwrap()
}

fn new_dir() -> tempfile::TempDir {
    let dir = tempfile::Builder::new()
        .prefix("quorumd-lab-")
        .tempdir()
        .unwrap();
    fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
    dir
}

fn outside(dir: &Path, limit: u64) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--signal=KILL", &limit.to_string()]);
    command.args([
        "sh",
        "-c",
        &format!(r#"{OUTER_PID}=$$ exec "$@""#),
        "-",
        "unshare",
    ]);
    if !rustix::process::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    command.args([
        "--net",
        "--mount",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
    ]);
    // The shell is PID 1 in the new namespace, and reaps orphans.
    command
        .args(["sh", "-c", r#""$@"; exit $?"#, "-"])
        .arg(env::current_exe().unwrap());
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    command
        .env_clear()
        .env(INSIDE, dir)
        .env("PATH", path)
        .env("HOME", dir);
    command
}

fn enter(quorumd: &Path) -> Option<Arc<Lab>> {
    let dir = PathBuf::from(env::var_os(INSIDE)?);
    let is_alone = fs::read_to_string("/proc/net/route")
        .unwrap()
        .lines()
        .count()
        <= 1;
    let is_child_of_init = rustix::process::getppid().is_some_and(|parent| parent.is_init());
    assert!(is_alone, "{INSIDE} must not be set by hand");
    assert!(is_child_of_init, "{INSIDE} must not be set by hand");

    // Below a home directory, etcd's own user could not reach its binary.
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools");
    assert!(tools.is_dir(), "target/tools is missing: run `make tools`");
    fs::create_dir(dir.join("tools")).unwrap();
    run(Command::new("mount")
        .args(["--no-mtab", "--bind"])
        .arg(tools)
        .arg(dir.join("tools")))
    .succeeds();

    let resolv_conf = fs::canonicalize("/etc/resolv.conf").unwrap();
    mount("-t tmpfs tmpfs", Path::new("/run"));
    if resolv_conf.starts_with("/run") {
        fs::create_dir_all(resolv_conf.parent().unwrap())
            .and_then(|()| fs::write(&resolv_conf, ""))
            .unwrap();
    }
    fs::write("/run/resolv.conf", format!("nameserver {HUB}\n")).unwrap();
    mount("--bind /run/resolv.conf", &resolv_conf);
    Some(Lab::new(quorumd, dir))
}

fn log_tails(dir: &Path) -> String {
    let mut logs: Vec<PathBuf> = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    logs.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    logs.sort();
    let tail = |path: &PathBuf| {
        let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
        let lines: Vec<String> = text
            .lines()
            .map(|line| line.chars().take(300).collect())
            .collect();
        format!(
            "--- {}\n{}\n",
            path.display(),
            lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")
        )
    };
    logs.iter().map(tail).collect()
}
