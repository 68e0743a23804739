//! The commands, and how they print.

mod client;
mod console;
mod generate;
mod logging;
mod manual;
mod progress;
mod recover;
mod render;
mod snapshot;
mod status;
mod support;

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use client::Remote;

use crate::{
    agent,
    config::Config,
    daemon,
    net::Host,
    paths::Paths,
    platform,
    rpc::proto::quorumd::{
        BOOTSTRAP, BootstrapRequest, LEAVE, LeaveRequest, Outcome, REBOOT, RebootRequest,
    },
    text::printable,
};

/// What the user is told when a command fails. Nothing else is done with it.
type Failed = Box<dyn std::error::Error>;

/// Forms and heals an etcd cluster from one identical machine config.
#[derive(Parser)]
#[command(name = "quorumd", version)]
struct Arguments {
    /// The directory below which all state and the local socket live
    #[arg(long, global = true, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent in the foreground. SIGTERM stops it and etcd; SIGHUP reads the config again
    Run {
        /// The machine config [default: the stored one, else the platform's, else maintenance mode]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The etcd binary
        #[arg(long, value_name = "PATH", default_value = "etcd")]
        etcd: PathBuf,
        /// Let operators reboot, shut down and reset this machine through the API
        #[arg(long)]
        owns_machine: bool,
        /// Write the config's network and time settings as files for networkd, resolved and timesyncd
        #[arg(long)]
        networkd: bool,
        #[command(flatten)]
        platform: platform::Flags,
    },
    /// On a node that booted over the network: get the config, and make the state partition on machine.install.disk
    Install {
        #[command(flatten)]
        platform: platform::Flags,
    },
    /// Show the node's state on a screen or a serial line, for ever
    Console,
    /// Show the node's phase, and what it waits for
    Status(status::Options),
    /// Found a cluster of one, and return when it serves
    Bootstrap,
    /// Leave the cluster, delete this member's data, and stay out until reset
    Leave,
    /// Reboot the machine once every other voter is healthy and no other change is under way
    Reboot,
    /// Save a verified snapshot, or list and download stored ones
    Snapshot(snapshot::Options),
    /// After quorum is lost for good: make a new cluster from this node's data, or from a snapshot
    Recover(recover::Options),
    /// Save an archive for a bug report, without secrets
    Support(support::Options),
    /// Check a machine config, and change nothing
    Validate { file: PathBuf },
    /// Generate files
    #[command(subcommand)]
    Gen(Generated),
}

#[derive(Subcommand)]
enum Generated {
    /// Write controlplane.yaml and talosconfig for a new cluster that founds itself
    Config(generate::Options),
    /// Write a new talosconfig for the administrator of an existing cluster
    Talosconfig(generate::AdminOptions),
    /// Write ca.crt, client.crt and client.key for an etcd client on another machine
    ClientCert(generate::ClientOptions),
    /// Print user data that points to a config, with that config's SHA-256
    UserData {
        /// The config, exactly as it will be served
        file: PathBuf,
        /// Where nodes fetch it: https://... or s3://BUCKET/KEY
        #[arg(long, value_name = "URL")]
        config_url: String,
    },
    /// Write the man pages and the shell completions
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let is_recovery = matches!(arguments.command, Command::Recover(_));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    match runtime.map_err(Failed::from).and_then(|runtime| {
        let result = runtime.block_on(execute(arguments));
        runtime.shutdown_background();
        result
    }) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading has seen enough. But a recovery prints before it acts.
        Err(error)
            if !is_recovery
                && error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            complain(&format!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

async fn execute(
    Arguments {
        root,
        command,
        remote,
    }: Arguments,
) -> Result<(), Failed> {
    let paths = Paths::new(&root);
    let outcome: Outcome = match command {
        Command::Run {
            config,
            etcd,
            owns_machine,
            networkd,
            platform,
        } => {
            let (log, power_switch) = (
                logging::start(),
                owns_machine.then_some(agent::ask_systemd as _),
            );
            let options = daemon::Options {
                paths,
                config,
                etcd,
                log,
                power_switch,
                platform,
                manages_network: networkd,
                installs: false,
            };
            return run_agent(options).await;
        }
        Command::Install { platform } => {
            let (log, etcd) = (logging::start(), PathBuf::new());
            let options = daemon::Options {
                paths,
                config: None,
                etcd,
                log,
                power_switch: None,
                platform,
                manages_network: false,
                installs: true,
            };
            return run_agent(options).await;
        }
        Command::Console => return console::run(paths).await,
        Command::Gen(Generated::UserData { file, config_url }) => {
            return generate::print_pointer(&file, &config_url);
        }
        Command::Gen(Generated::Manual { folder }) => {
            return manual::write(Arguments::command(), &folder);
        }
        Command::Status(options) => {
            return status::run(&remote.destinations(paths)?, &options).await;
        }
        Command::Validate { file } => return validate(&file),
        Command::Gen(Generated::Config(options)) => return generate::run(&options),
        Command::Gen(Generated::Talosconfig(options)) => return generate::admin(&options),
        Command::Gen(Generated::ClientCert(options)) => return generate::client(&options),
        Command::Snapshot(options) => {
            return snapshot::run(&remote.connect_to_one(paths).await?, options).await;
        }
        Command::Recover(options) => {
            return recover::run(&remote.connect_to_one(paths).await?, options).await;
        }
        Command::Support(options) => {
            return support::run(&remote.destinations(paths)?, &options).await;
        }
        Command::Bootstrap => {
            remote
                .connect_to_one(paths)
                .await?
                .call(BOOTSTRAP, BootstrapRequest {})
                .await?
        }
        Command::Leave => {
            remote
                .connect_to_one(paths)
                .await?
                .call(LEAVE, LeaveRequest {})
                .await?
        }
        Command::Reboot => {
            remote
                .connect_to_one(paths)
                .await?
                .call(REBOOT, RebootRequest {})
                .await?
        }
    };
    Ok(say(&outcome.message)?)
}

async fn run_agent(options: daemon::Options) -> Result<(), Failed> {
    let failure = options.paths.last_failure();
    std::fs::remove_file(&failure).ok();
    // Where the folder does not exist, nothing shows a console either.
    Ok(daemon::run(options).await.inspect_err(|error| {
        _ = std::fs::write(&failure, format!("the agent has failed: {error}"))
    })?)
}

fn read_config(file: &Path) -> Result<Config, String> {
    Config::read(file).map_err(|problem| format!("{}: {problem}", file.display()))
}

fn validate(file: &Path) -> Result<(), Failed> {
    let config = read_config(file)?;
    for warning in &config.warnings {
        complain(&format!("warning: {}: {warning}", file.display()));
    }
    Ok(say(&format!("{} is valid", file.display()))?)
}

fn parse_node(text: &str) -> Result<Host, &'static str> {
    Host::parse_node(text.trim()).ok_or("not a node's IP address or DNS name (give no port)")
}

fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
}

fn complain(line: &str) {
    // There is nowhere left to report a failure of this.
    writeln!(io::stderr(), "{}", printable(line)).ok();
}
