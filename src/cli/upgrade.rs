//! `quorumd upgrade`, and the commands that prepare for it: signing keys, `sign` and `convert`.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use super::{
    error::CliError,
    output::{complain, say},
    progress::JobLog,
};
use crate::{
    bundle::{self, Description, Source},
    disk::{self, At},
    fleet::{
        Fleet, JobError,
        upgrade::{self, Upgrade},
    },
    model::listed,
    pki::SigningKey,
    slots,
    text::shortened,
};

const UNCHANGED: &str = "This run has changed nothing.";

#[derive(clap::Args)]
pub struct Options {
    /// The signed bundle: a file, or an http:// or https:// URL that this machine can reach
    bundle: Source,
    /// Have every node check the bundle, show the order, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go on without a listed node that is no member and does not answer
    #[arg(long)]
    skip_absent: bool,
}

#[derive(clap::Args)]
pub struct SignOptions {
    /// The file that `make image` wrote. It is changed in place
    bundle: PathBuf,
    /// The private key, from `quorumd gen signing-key`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
}

#[derive(clap::Args)]
pub struct ConvertOptions {
    /// The whole disk, such as /dev/sda. None of its partitions may be mounted
    disk: PathBuf,
    /// quorumd-amd64.raw.zst, as `make image` wrote it
    #[arg(long, value_name = "FILE")]
    image: PathBuf,
}

pub async fn run(mut fleet: Fleet, options: &Options) -> Result<(), CliError> {
    let survey = fleet.survey().await;
    let rehearsed = upgrade::rehearse(&survey, &options.bundle).await;
    let image = rehearsed.map_err(|error| error.leaving(UNCHANGED))?;
    for absent in &survey.silent {
        let explained = absent.explained();
        if !options.skip_absent {
            let cause =
                format!("{explained}. It is no member, so --skip-absent goes on without it");
            return Err(JobError::Unreachable(cause).leaving(UNCHANGED).into());
        }
        complain(&format!(
            "warning: {explained}. It is no member, and is left out."
        ));
    }

    let queue = upgrade::queue(&survey, &image);
    say(&format!("The bundle holds {}.", described(&image)))?;
    if !queue.is_empty() {
        let names = listed(queue.iter().map(|node| node.name()));
        let order = if queue.len() > 1 {
            ", in that order"
        } else {
            ""
        };
        say(&format!("It goes to {names}{order}."))?;
    }
    if options.dry_run {
        return say("No node refuses it. Nothing was changed.");
    }

    let mut upgrade = Upgrade {
        fleet: &mut fleet,
        progress: &mut JobLog::new(),
        survey,
        source: &options.bundle,
        image: &image,
    };
    upgrade.run().await?;
    say("Every node runs this image.")
}

fn described(image: &Description) -> String {
    format!(
        "the image {} ({}, {}, etcd {})",
        image.id,
        shortened(&image.version, 64),
        shortened(&image.architecture, 16),
        image.etcd
    )
}

/// Prints only the public key, so that a script can take it.
pub fn generate_key(path: &Path) -> Result<(), CliError> {
    let text = SigningKey::generate()?;
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600);
    let mut file = options.open(path).at("create", path)?;
    let written = file.write_all(text.as_bytes());
    written.and_then(|()| file.sync_all()).at("write", path)?;
    disk::sync_parent(path)?;
    say(&SigningKey::parse(text.as_bytes())?.public().to_string())
}

pub async fn sign(options: &SignOptions) -> Result<(), CliError> {
    let path = options.key.clone();
    let text = fs::read(&path).at("read", &path)?;
    let key = SigningKey::parse(&text).map_err(|cause| CliError::SigningKey { path, cause })?;
    let manifest = bundle::sign(&options.bundle, &key).await?;
    say(&format!("Signed {}.", described(&manifest.image)))?;
    say(&format!("upgrades.trustedKeys needs {}", key.public()))
}

pub fn convert(options: &ConvertOptions) -> Result<(), CliError> {
    let converted = slots::convert(&options.disk, &options.image)?;
    say(&format!(
        "{} has two slots, and boots {}.",
        options.disk.display(),
        described(&converted.image)
    ))?;
    // A value may be a secret, such as a config's URL.
    let words = converted.arguments.split(' ');
    let names = words.filter_map(|word| word.split('=').next());
    say(&format!(
        "It keeps its state, and its kernel arguments: {}.",
        listed(names)
    ))
}
