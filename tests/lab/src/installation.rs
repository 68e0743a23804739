//! The etcd binary that hosts are given, and stand-ins for other builds of it.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use crate::{Lab, Node};

/// How a script around the real etcd 3.5 behaves.
#[derive(Clone, Copy, Debug)]
pub enum Build {
    Good,
    /// The build reports this version, and knows the flags of that release.
    Claims(&'static str),
    DiesAtOnce,
    /// The build serves, and dies this many seconds after each start.
    DiesAfter(u64),
    NeverServes,
}

/// One time that a script was started as a server.
#[derive(Debug)]
pub struct Launch {
    pub hostname: String,
    /// The time of the launch, since 1970.
    pub at: Duration,
}

/// One path that several hosts run etcd from. Its content is replaced as a package manager would do
/// it.
pub struct Installation {
    pub path: PathBuf,
    lab: Arc<Lab>,
    ledger: PathBuf,
}

impl Installation {
    /// What a build that dies says as it does.
    pub const PANIC: &str = "a bug in this build";
    /// The name of the good build that is installed at the start.
    pub const FIRST: &str = "first";

    pub fn on(nodes: &mut [Node]) -> Installation {
        let lab = nodes[0].lab.clone();
        let ledger = lab.file("launches", "");
        // The scripts run as etcd's own user, and must be able to write the ledger.
        fs::set_permissions(&ledger, Permissions::from_mode(0o666)).unwrap();
        let folder = ledger.with_extension("bin");
        fs::create_dir(&folder).unwrap();
        symlink(lab.tool("etcd-3.5/etcdutl"), folder.join("etcdutl")).unwrap();

        let installation = Installation {
            path: folder.join("etcd"),
            lab,
            ledger,
        };
        installation.install(Installation::FIRST, Build::Good);
        for node in nodes {
            node.etcd_binary = installation.path.clone();
        }
        installation
    }

    /// Installs a build. Its name is part of the script, so that builds with different names are
    /// different binaries.
    pub fn install(&self, name: &str, build: Build) {
        let real = self.lab.tool("etcd-3.5/etcd").display().to_string();
        let ledger = self.ledger.display();
        let (flags, version) = match build {
            Build::Claims(version) => (flags_of(version), format!("sed '1s/:.*/: {version}/'")),
            _ => ("", "cat".to_owned()),
        };
        let panic = format!(r#"echo "panic: {}" >&2"#, Installation::PANIC);
        let flaw = match build {
            Build::Good | Build::Claims(_) => String::new(),
            Build::DiesAtOnce => format!("{panic}; exit 2"),
            Build::DiesAfter(seconds) => {
                format!("sh -c 'sleep {seconds}; kill -0 $0 && {panic} && kill -9 $0' $$ &")
            }
            Build::NeverServes => "exec sleep 600".to_owned(),
        };
        let body = format!(
            r#"{flags}
case " $* " in *" --version "*)
  answer=$({real} "$@") || exit
  echo "$answer" | {version}
  exit
esac
export LAB_BUILD={name}
echo "$(uname -n) $(date +%s%N) build={name} $*" >>{ledger}
{flaw}
exec {real} "$@""#
        );
        fs::rename(self.lab.script("etcd", &body), &self.path).unwrap();
    }

    /// Installs a real binary, such as `etcd-3.4/etcd`. Its launches are not recorded.
    pub fn link(&self, tool: &str) {
        let draft = self.path.with_extension("new");
        symlink(self.lab.tool(tool), &draft).unwrap();
        fs::rename(draft, &self.path).unwrap();
    }

    /// The launches of the named build, oldest first.
    pub fn launches_of(&self, name: &str) -> Vec<Launch> {
        self.launches_with(&format!(" build={name} "))
    }

    /// The launches that had this text among their flags, oldest first.
    pub fn launches_with(&self, text: &str) -> Vec<Launch> {
        let ledger = fs::read_to_string(&self.ledger).unwrap();
        ledger
            .lines()
            .filter(|line| line.contains(text))
            .map(parse_launch)
            .collect()
    }
}

impl Node {
    /// Whether the node's etcd was started by the build of this name.
    pub fn runs_build(&self, name: &str) -> bool {
        self.etcd_proc("environ")
            .lines()
            .any(|line| line.strip_prefix("LAB_BUILD=") == Some(name))
    }
}

fn parse_launch(line: &str) -> Launch {
    let mut words = line.split(' ');
    let hostname = words.next().unwrap().to_owned();
    let nanoseconds = words.next().unwrap().parse().unwrap();
    Launch {
        hostname,
        at: Duration::from_nanos(nanoseconds),
    }
}

/// Shell that refuses a flag which 3.6 has dropped, and hides from the real etcd those which 3.6
/// has added.
fn flags_of(version: &str) -> &'static str {
    if version.starts_with("3.5.") {
        return "";
    }
    r#"for word; do
  shift
  case $word in
    --enable-v2*) echo 'flag provided but not defined: -enable-v2' >&2; exit 2 ;;
    --feature-gates=* | --watch-progress-notify-interval=*) ;;
    *) set -- "$@" "$word" ;;
  esac
done"#
}
