//! The man pages and shell completions, for packaging.

use std::path::Path;

use clap_complete::Shell;

use super::error::CliError;
use crate::disk;

pub fn write(mut command: clap::Command, folder: &Path) -> Result<(), CliError> {
    let man = folder.join("man");
    let completions = folder.join("completions");
    disk::make_dir(&man, 0o755)?;
    disk::make_dir(&completions, 0o755)?;

    clap_mangen::generate_to(command.clone(), &man).map_err(CliError::WriteManual)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, "quorumd", &completions)
            .map_err(CliError::WriteManual)?;
    }
    Ok(())
}
