//! The stock `age` and `zstd`, which read and write snapshots independently of quorumd.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Lab, run};

pub struct AgeKey {
    pub identity: PathBuf,
    pub recipient: String,
}

impl AgeKey {
    pub fn new(lab: &Lab) -> AgeKey {
        let identity = lab.file("identity", run(&mut Command::new("age-keygen")).succeeds());
        let recipient = run(Command::new("age-keygen").arg("-y").arg(&identity)).succeeds();
        AgeKey {
            identity,
            recipient: recipient.trim().to_owned(),
        }
    }

    /// Pipes a file through a line of shell, which has `$IDENTITY` and `$RECIPIENT`, into a new file.
    #[track_caller]
    pub fn pipe(&self, lab: &Lab, input: &Path, line: &str, name: &str) -> PathBuf {
        let output = lab.file(name, "");
        let script = format!(r#"set -o pipefail; cat "$0" | {line} >"$1""#);
        let mut bash = Command::new("bash");
        bash.args(["-ec", &script]).args([input, &output]);
        run(bash
            .env("IDENTITY", &self.identity)
            .env("RECIPIENT", &self.recipient))
        .succeeds();
        output
    }
}
