//! The program's entry point: runs the command that the arguments name, and sets the exit code.

mod apply;
mod arguments;
mod backup_file;
mod config_file;
mod console;
mod error;
mod generate;
mod health;
mod kubeconfig;
mod logging;
mod manual;
mod output;
mod progress;
mod recover;
mod remote;
mod render;
mod rotate;
mod seat;
mod snapshot;
mod start;
mod status;
mod support;
mod upgrade;
mod values;
mod verify;

use std::{process::ExitCode, time::Duration};

use arguments::{Arguments, Command, Generated};
use clap::{CommandFactory, Parser};
use error::CliError;
use output::{complain, say};

use crate::paths::Paths;

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let prints_first = matches!(
        arguments.command,
        Command::Recover(_) | Command::Apply(_) | Command::RotateCa(_) | Command::Upgrade(_)
    );

    let Err(error) = run_to_end(arguments) else {
        return ExitCode::SUCCESS;
    };
    // A closed pipe means that the reader has seen enough. Some commands print before they act,
    // though, so there it may mean that nothing was done.
    if error.is_broken_pipe() && !prints_first {
        return ExitCode::SUCCESS;
    }
    complain(&format!("error: {error}"));
    ExitCode::FAILURE
}

fn run_to_end(arguments: Arguments) -> Result<(), CliError> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(CliError::Runtime)?;
    let result = runtime.block_on(dispatch(arguments));
    // Errands get a moment to end the programs that they run. One that hangs is left behind.
    runtime.shutdown_timeout(Duration::from_millis(500));
    result
}

async fn dispatch(arguments: Arguments) -> Result<(), CliError> {
    let paths = Paths::new(&arguments.root);
    let targets = || arguments.remote.targets(Paths::new(&arguments.root));

    match arguments.command {
        Command::Run(options) => start::run(paths, options).await,
        Command::Install { platform } => start::install(paths, platform).await,
        Command::Unlock => start::unlock(paths).await,
        Command::ServeSlots => start::serve_slots(&paths),
        Command::Console => console::run(paths).await,
        Command::Status(options) => status::run(&targets()?.destinations, &options).await,
        Command::Health(options) => health::run(targets()?.fleet(), &options).await,
        Command::Apply(options) => apply::run(targets()?.fleet(), &options).await,
        Command::RotateCa(options) => rotate::run(targets()?, &options).await,
        Command::Upgrade(options) => upgrade::run(targets()?.fleet(), &options).await,
        Command::Sign(options) => upgrade::sign(&options).await,
        Command::Convert(options) => upgrade::convert(&options),
        Command::Bootstrap => {
            let agent = targets()?.connect_to_one().await?;
            say(&agent.bootstrap().await?.message)
        }
        Command::Leave => {
            let agent = targets()?.connect_to_one().await?;
            say(&agent.leave().await?.message)
        }
        Command::Reboot => {
            let agent = targets()?.connect_to_one().await?;
            say(&agent.reboot().await?.message)
        }
        Command::Pause { length } => seat::pause(&targets()?.connect_to_one().await?, length).await,
        Command::Resume => seat::resume(&targets()?.destinations).await,
        Command::Rejoin => seat::rejoin(&targets()?.connect_to_one().await?).await,
        Command::Kubeconfig(options) => {
            kubeconfig::run(&targets()?.connect_to_any().await?, &options).await
        }
        Command::Snapshot(options) => snapshot::run(targets, &options).await,
        Command::Recover(options) => recover::run(&targets()?, &options).await,
        Command::Support(options) => support::run(&targets()?.destinations, &options).await,
        Command::Validate { file } => config_file::validate(&file),
        Command::Gen(generated) => dispatch_gen(generated),
    }
}

fn dispatch_gen(generated: Generated) -> Result<(), CliError> {
    match generated {
        Generated::Config(options) => generate::cluster_config(&options),
        Generated::Talosconfig(options) => generate::talosconfig(&options),
        Generated::ClientCert(options) => generate::client_certificate(&options),
        Generated::SigningKey { file } => upgrade::generate_key(&file),
        Generated::UserData { file, config_url } => generate::print_pointer(&file, &config_url),
        Generated::Manual { folder } => manual::write(Arguments::command(), &folder),
    }
}
