//! The command line. Doc comments on clap's types are the help text, here and in each command.

use std::{path::PathBuf, time::Duration};

use clap::{Parser, Subcommand};

use super::{
    apply, generate, health, kubeconfig, recover, remote::Remote, rotate, snapshot, start, status,
    support, upgrade,
};
use crate::platform;

/// Forms and heals an etcd cluster from one identical machine config.
#[derive(Parser)]
#[command(name = "quorumd", version)]
pub struct Arguments {
    /// The directory below which all state and the local socket live
    #[arg(long, global = true, value_name = "DIR", default_value = "/")]
    pub root: PathBuf,
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub remote: Remote,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the agent in the foreground. SIGTERM stops it and etcd; SIGHUP reads the config again
    Run(start::RunOptions),
    /// On a node that booted over the network: get the config, and make the state partition on
    /// the disk that its config names
    Install {
        #[command(flatten)]
        platform: platform::Flags,
    },
    /// At the image's boot: unlock the state partition, or encrypt it if the agent has asked for that
    Unlock,
    /// In the image: read and write the boot disk for the agent, which connects to the socket on
    /// standard input
    ServeSlots,
    /// Show the node's state on a screen or a serial line, for ever
    Console,
    /// Show the node's phase, and what it waits for
    Status(status::Options),
    /// Show every node of the cluster, and whether all is well
    Health(health::Options),
    /// Give every node a config, one member at a time, and take it back if it fails
    Apply(apply::Options),
    /// Replace a CA on every node
    RotateCa(rotate::Options),
    /// Move every node to the image in a bundle, one at a time, and stop at one that falls back
    Upgrade(upgrade::Options),
    /// Sign a bundle, so that nodes that trust the key take it
    Sign(upgrade::SignOptions),
    /// In a rescue system: give a disk of layout 1 its two slots, and keep its state
    Convert(upgrade::ConvertOptions),
    /// Found a cluster of one, and return when it serves
    Bootstrap,
    /// Leave the cluster, delete this member's data, and stay out until a reset or `rejoin`
    Leave,
    /// Let a retired node set its data aside, and join or stand by
    Rejoin,
    /// Stop this member, if the others are a quorum, and keep its seat across power-offs
    Pause {
        /// For how long, such as 2h
        #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
        length: Duration,
    },
    /// End a pause, or call off a rollback that was cut short
    Resume,
    /// Reboot the machine once every other voter is healthy and no other change is under way
    Reboot,
    /// Save a kubeconfig for an administrator of Kubernetes
    Kubeconfig(kubeconfig::Options),
    /// Save a verified snapshot, or list, download and verify stored ones
    Snapshot(snapshot::Options),
    /// Make a new cluster from this node's data or from a snapshot, after quorum is lost for good or
    /// to roll the cluster back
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
pub enum Generated {
    /// Write controlplane.yaml and talosconfig for a new cluster that founds itself
    Config(generate::Options),
    /// Write a new talosconfig for the administrator of an existing cluster
    Talosconfig(generate::AdminOptions),
    /// Write ca.crt, client.crt and client.key for an etcd client on another machine
    ClientCert(generate::ClientOptions),
    /// Write a private key for signing bundles, and print its public key for upgrades.trustedKeys
    SigningKey { file: PathBuf },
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
