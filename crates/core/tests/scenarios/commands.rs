//! The commands of a scenario. Each is a phrase, followed by the nodes that it applies to, if any.

use std::time::Duration;

use proof::{
    etcd, setups,
    world::{Ailment, Bloat, Flaw, Slot},
};
use quorumd_core::model::{Data, MemberId, NodeId, Operation, Origin, Recovery, Setup, Token};

use crate::{
    circumstances::{Circumstances, ConfigState, DiscoveryState, Replication},
    cluster::{Cluster, FIRST_CA},
    error::ScenarioError,
    script,
};

/// Time enough for empty nodes to found a cluster, and to store the setup that it serves on.
const FOUNDING_TIME: Duration = Duration::from_secs(30);
const OTHER_CA: Token = Token(2);
const SMALL_DATABASE: u64 = 1 << 20;

pub fn run(cluster: &mut Cluster, text: &str) -> Result<(), ScenarioError> {
    let words = script::words(text);
    if let ["ask", name, "to", request @ ..] = words.as_slice() {
        return ask(cluster, name, request);
    }

    let is_name = |word: &&&str| script::node_number(word).is_some();
    let name_count = words.iter().rev().take_while(is_name).count();
    let (phrase, names) = words.split_at(words.len() - name_count);
    if names.is_empty() {
        return change_world(cluster, phrase);
    }
    if phrase == ["cluster"] {
        return found(cluster, names);
    }

    for name in names {
        if phrase == ["add"] {
            cluster.add(name)?;
        } else {
            let host = cluster.host_of(name)?;
            change_machine(cluster, phrase, host)?;
        }
    }
    Ok(())
}

fn found(cluster: &mut Cluster, names: &[&str]) -> Result<(), ScenarioError> {
    cluster.policy.size = Some(names.len());
    for name in names {
        cluster.add(name)?;
    }

    cluster.wait(FOUNDING_TIME)?;
    if !cluster.is_healthy() {
        return Err(ScenarioError::NoCluster);
    }
    Ok(())
}

/// An operator's command to one agent.
fn ask(cluster: &mut Cluster, name: &str, request: &[&str]) -> Result<(), ScenarioError> {
    let from_snapshot = Recovery {
        from_snapshot: true,
        ..Recovery::default()
    };
    let operation = match request {
        ["bootstrap"] => Operation::Bootstrap,
        ["leave"] => Operation::Leave,
        ["restart", "etcd"] => Operation::Restart,
        ["remove", other] => Operation::Remove(member_at(cluster, cluster.host_of(other)?)?),
        ["recover"] => Operation::Recover(Recovery::default()),
        ["recover", "from", "the", "snapshot"] => Operation::Recover(from_snapshot),
        ["roll", "back"] => Operation::Recover(Recovery {
            replaces_running: true,
            ..from_snapshot
        }),
        ["fence", "for", restorer] => {
            Operation::Fence(cluster.world.hosts[cluster.host_of(restorer)?].stored.node)
        }
        ["pause", "for", length] => Operation::Pause(script::duration(length)?),
        ["resume"] => Operation::Resume,
        ["rejoin"] => Operation::Rejoin,
        ["reboot"] => Operation::Reboot,
        ["reject", "the", "image"] => Operation::RejectImage,
        ["boot", "the", "idle", "slot"] => {
            let disk = cluster.world.hosts[cluster.host_of(name)?].disk;
            Operation::BootIdle(disk.map_or(Token(0), |disk| disk.idle.image.id))
        }
        _ => return Err(ScenarioError::UnknownCommand),
    };

    let token = Token(cluster.next_id());
    let host = cluster.host_of(name)?;
    let Some(agent) = &mut cluster.nodes[host].agent else {
        return Err(ScenarioError::NoAgent(name.to_owned()));
    };
    agent.ask(operation, token);
    Ok(())
}

/// The commands that name no node.
fn change_world(cluster: &mut Cluster, phrase: &[&str]) -> Result<(), ScenarioError> {
    match phrase {
        ["wait", time] => cluster.wait(script::duration(time)?)?,
        ["set", "size", size] => {
            cluster.policy.size = Some(parse_size(size)?);
            for node in &mut cluster.nodes {
                node.circumstances.size = None;
            }
        }
        ["set", "replaceAfter", "never"] => cluster.policy.replace_after = None,
        ["set", "bootstrap", "manual"] => cluster.policy.auto_bootstrap = false,
        ["name", "the", "neighbour"] => cluster.neighbour.name = Some("theirs"),
        ["fill", "up", "the", "neighbour"] => cluster.neighbour.voters = 3,
        ["store", "a", "snapshot"] => cluster.has_snapshot = true,
        ["enable", "a", "downgrade"] => cluster.is_downgrading = true,
        ["cancel", "the", "downgrade"] => cluster.is_downgrading = false,
        ["enable", "authentication"] => etcd_cluster(cluster)?.denies_agents = true,
        ["disable", "authentication"] => etcd_cluster(cluster)?.denies_agents = false,
        ["fill", "the", "database"] => {
            cluster.world.database_bytes = Setup::default().quota();
            etcd_cluster(cluster)?.roster.no_space = true;
        }
        ["raise", "the", "NOSPACE", "alarm"] => etcd_cluster(cluster)?.roster.no_space = true,
        ["shrink", "the", "database"] => cluster.world.database_bytes = SMALL_DATABASE,
        ["disarm", "the", "CORRUPT", "alarm"] => etcd_cluster(cluster)?.roster.corrupt.clear(),
        _ => return Err(ScenarioError::UnknownCommand),
    }
    Ok(())
}

/// The commands about a node's power, processes, data and address. Others go to [`change_health`].
fn change_machine(
    cluster: &mut Cluster,
    phrase: &[&str],
    host: usize,
) -> Result<(), ScenarioError> {
    match phrase {
        ["power", "off"] => {
            cluster.world.hosts[host].lose_power();
            cluster.nodes[host].agent = None;
        }
        ["power", "on"] | ["start", "the", "agent", "on"] => cluster.start_agent(host),
        ["stop", "the", "agent", "on"] => cluster.nodes[host].agent = None,
        ["kill", "etcd", "on"] => cluster.world.hosts[host].exit(),
        ["wipe"] => {
            let node = NodeId(cluster.next_id());
            cluster.world.hosts[host] = cluster.world.hosts[host].wiped(node);
            cluster.start_agent(host);
        }
        ["copy", "the", "disk", "of", original, "to"] => {
            let original = cluster.world.hosts[cluster.host_of(original)?].clone();
            cluster.world.hosts[host].stored = original.stored;
            cluster.world.hosts[host].data = original.data;
        }
        ["put", "unreadable", "data", "on"] => {
            let cause = "/var/lib/etcd/member/wal/0.wal is not a WAL segment that can be read";
            cluster.world.hosts[host].data = Data::Unreadable(cause.to_owned());
        }
        ["damage", "the", "state", "of"] => {
            let node = NodeId(cluster.next_id());
            cluster.world.hosts[host].damage_state(node);
            cluster.start_agent(host);
        }
        ["freeze", "the", "member", "list", "of"] => cluster.world.freeze_member_list(host),
        ["register", "by", "name"] => cluster.world.register_by_name(host),
        ["hide", hidden, "from"] => {
            let hidden = cluster.host_of(hidden)?;
            cluster.nodes[host].circumstances.hidden |= 1 << hidden;
        }
        ["raise", "the", "CORRUPT", "alarm", "for"] => {
            let member = member_at(cluster, host)?;
            etcd_cluster(cluster)?.roster.corrupt.push(member);
        }
        ["take", "the", "address", "from"] => cluster.world.hosts[host].has_address = false,
        ["give", "the", "address", address, "to"] => {
            cluster.world.hosts[host].number = parse_address(address)?;
            cluster.world.hosts[host].has_address = true;
        }
        _ => return change_health(cluster, phrase, host),
    }
    Ok(())
}

/// The commands that leave a member neither alive nor dead. Others go to [`change_setup`].
fn change_health(cluster: &mut Cluster, phrase: &[&str], host: usize) -> Result<(), ScenarioError> {
    let own = &mut cluster.world.hosts[host];
    match phrase {
        ["ruin", "the", "database", "of"] => {
            own.exit();
            own.ailment = Some(Ailment::RuinedData);
        }
        ["delete", "the", "WAL", "of"] => {
            own.exit();
            own.replace_data(Data::Partial);
        }
        ["roll", "back", "the", "disk", "of"] => own.ailment = Some(Ailment::RolledBack),
        ["freeze", "etcd", "on"] => own.ailment = Some(Ailment::Frozen),
        ["deafen", "etcd", "on"] => own.ailment = Some(Ailment::Deaf),
        ["starve", "etcd", "of", "memory", "on"] => own.ailment = Some(Ailment::Crashing),
        ["open", "a", "snapshot", "on"] => own.bloat = Some(Bloat::HeldByAgent),
        ["open", "a", "direct", "snapshot", "on"] => own.bloat = Some(Bloat::HeldByClient),
        ["close", "the", "snapshot", "on"] => own.bloat = Some(Bloat::Released),
        ["repair"] => own.ailment = None,
        _ => return change_setup(cluster, phrase, host),
    }
    Ok(())
}

/// The commands about a node's etcd binary, flags and CA. Others go to [`change_circumstances`].
fn change_setup(cluster: &mut Cluster, phrase: &[&str], host: usize) -> Result<(), ScenarioError> {
    let wanted = &mut cluster.world.hosts[host].wanted;
    let circumstances = &mut cluster.nodes[host].circumstances;
    match phrase {
        ["install", "etcd", version, "on"] => {
            *wanted = setups::with_version(wanted, script::version(version)?);
            circumstances.lacks_etcd = false;
        }
        ["write", "image", id, flaw @ .., "to"] => {
            let slot = parse_image(id, flaw, wanted)?;
            cluster.world.hosts[host].write_idle_slot(slot);
        }
        ["uninstall", "etcd", "from"] => circumstances.lacks_etcd = true,
        ["set", "the", "flag", flag, "on"] => {
            let (name, value) = script::flag(flag)?;
            *wanted = setups::with_flag(wanted, name, value);
        }
        ["clear", "the", "flags", "on"] => wanted.flags.clear(),
        ["expire", "the", "etcd", "CA", "of"] => circumstances.has_ca_expired = true,
        ["replace", "the", "etcd", "CA", "of"] => {
            wanted.trust = vec![OTHER_CA];
            circumstances.has_ca_expired = false;
        }
        ["restore", "the", "etcd", "CA", "of"] => wanted.trust = vec![FIRST_CA],
        _ => return change_circumstances(circumstances, phrase),
    }
    Ok(())
}

fn change_circumstances(node: &mut Circumstances, phrase: &[&str]) -> Result<(), ScenarioError> {
    match phrase {
        ["set", "the", "name", name, "on"] => node.cluster_name = Some((*name).to_owned()),
        ["list", "the", "neighbour", "on"] => node.lead_to_neighbour = Some(Origin::Listed),
        ["let", "the", "neighbour", "call"] => node.lead_to_neighbour = Some(Origin::Caller),
        ["unlist", "the", "neighbour", "on"] => node.lead_to_neighbour = None,
        ["drop", "large", "packets", "of"] => node.loses_large_packets = true,
        ["cut", "off"] => node.is_cut_off = true,
        ["reconnect"] => node.is_cut_off = false,
        ["slow", "replication", "to"] => node.replication = Replication::Slow,
        ["stall", "replication", "to"] => node.replication = Replication::Stalled,
        ["resume", "replication", "to"] => node.replication = Replication::Instant,
        ["keep", "etcd", "busy", "on"] => node.is_etcd_busy = true,
        ["let", "etcd", "rest", "on"] => node.is_etcd_busy = false,
        ["fill", "the", "disk", "of"] => node.is_disk_full = true,
        ["free", "the", "disk", "of"] => node.is_disk_full = false,
        ["stall", "discovery", "on"] => node.discovery = DiscoveryState::Pending,
        ["break", "discovery", "on"] => node.discovery = DiscoveryState::Fails,
        ["mend", "discovery", "on"] => node.discovery = DiscoveryState::Answers,
        ["take", "the", "config", "from"] => node.config = ConfigState::Missing,
        ["break", "the", "config", "source", "of"] => node.config = ConfigState::SourceFails,
        ["give", "the", "config", "to"] => node.config = ConfigState::Present,
        ["set", "size", size, "on"] => node.size = Some(parse_size(size)?),
        ["install", "a", "later", "quorumd", "on"] => node.has_later_release = true,
        _ => return Err(ScenarioError::UnknownCommand),
    }
    Ok(())
}

fn etcd_cluster(cluster: &mut Cluster) -> Result<&mut etcd::Cluster, ScenarioError> {
    let id = cluster.roster().ok_or(ScenarioError::NoCluster)?.cluster;
    Ok(cluster.world.cluster_mut(id))
}

/// The member that is registered at a node's address, whether or not the node still has its data.
fn member_at(cluster: &Cluster, host: usize) -> Result<MemberId, ScenarioError> {
    let roster = cluster.roster().ok_or(ScenarioError::NoCluster)?;
    let address = cluster.world.hosts[host].address();
    roster
        .members
        .iter()
        .find(|member| member.is_registered_at(&[address]))
        .map(|member| member.id)
        .ok_or_else(|| ScenarioError::NoMember(cluster.nodes[host].name.clone()))
}

fn parse_image(id: &str, words: &[&str], wanted: &Setup) -> Result<Slot, ScenarioError> {
    let (version, flaw) = match words {
        [] => (wanted.version, None),
        ["with", "etcd", version] => (Some(script::version(version)?), None),
        ["that", "does", "not", "boot"] => (wanted.version, Some(Flaw::DoesNotBoot)),
        ["whose", "etcd", "hangs"] => (wanted.version, Some(Flaw::EtcdHangs)),
        ["whose", "Kubernetes", "dies"] => (wanted.version, Some(Flaw::KubernetesDies)),
        ["whose", "etcd", "dies"] => (wanted.version, Some(Flaw::EtcdDies)),
        _ => return Err(ScenarioError::UnknownCommand),
    };
    Ok(Slot::new(parse_size(id)? as u64, version, flaw))
}

fn parse_size(word: &str) -> Result<usize, ScenarioError> {
    word.parse()
        .map_err(|_| ScenarioError::bad_value(word, "a number"))
}

/// The last byte of the address, which is all that the world keeps.
fn parse_address(word: &str) -> Result<u8, ScenarioError> {
    word.strip_prefix("10.0.0.")
        .and_then(|byte| byte.parse().ok())
        .ok_or_else(|| ScenarioError::bad_value(word, "an address in 10.0.0.0/24"))
}
