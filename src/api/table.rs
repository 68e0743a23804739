//! Every method, with its roles and its handler. A method that is not here cannot be called.

use std::sync::LazyLock;

use super::{
    access::{ADMIN, BACKUP, OPERATOR, READER},
    backup,
    method::{Method, Traffic, download, unary, upload},
    own,
    talos::{
        clock, config, etcd, events, health, kernel, kubeconfig, logs, machine, member, resources,
    },
    upgrade,
};
use crate::{
    pki::NODE_ROLE,
    rpc::proto::{
        cluster::ClusterService,
        cosi::resource::State,
        machine::MachineService as Talos,
        quorumd::{Agent, Peer},
        storage::StorageService,
        time::TimeService,
    },
};

const NODES: &[&str] = &[NODE_ROLE];
const ADMINS: &[&str] = &[ADMIN];
const OPERATORS: &[&str] = &[ADMIN, OPERATOR];
const READERS: &[&str] = &[ADMIN, OPERATOR, READER];
const BACKUPS: &[&str] = &[ADMIN, OPERATOR, BACKUP];
const ANY_ROLE: &[&str] = &[ADMIN, OPERATOR, READER, BACKUP];

static METHODS: LazyLock<Vec<Method>> = LazyLock::new(methods);

pub fn method_at(path: &str) -> Option<&'static Method> {
    METHODS.iter().find(|method| method.path == path)
}

fn methods() -> Vec<Method> {
    vec![
        unary(Peer::DESCRIBE, NODES, own::describe).with_traffic(Traffic::Peer),
        // quorumd's own commands.
        unary(Agent::STATUS, READERS, own::status),
        unary(Agent::BOOTSTRAP, ADMINS, own::bootstrap),
        unary(Agent::LEAVE, ADMINS, own::leave),
        unary(Agent::REBOOT, OPERATORS, own::reboot),
        unary(Agent::PAUSE, OPERATORS, own::pause),
        unary(Agent::RESUME, OPERATORS, own::resume),
        unary(Agent::REJOIN, ADMINS, own::rejoin),
        unary(Agent::FENCE, ADMINS, own::fence),
        download(Agent::CONFIGS, ADMINS, own::configs),
        download(Agent::SUPPORT, OPERATORS, own::support).on_disk(),
        download(Agent::SNAPSHOT, BACKUPS, backup::send).on_disk(),
        unary(Agent::LIST_SNAPSHOTS, BACKUPS, backup::list).on_disk(),
        upload(Agent::VERIFY_SNAPSHOT, ADMINS, backup::verify).on_disk(),
        unary(Agent::RECOVER, ADMINS, backup::recover).on_disk(),
        unary(Agent::CHECK_BUNDLE, ADMINS, upgrade::check).on_disk(),
        upload(Agent::WRITE_SLOT, ADMINS, upgrade::write).on_disk(),
        unary(Agent::BOOT_SLOT, ADMINS, upgrade::boot),
        // Talos's commands that the planner decides.
        unary(Talos::UPGRADE, ADMINS, upgrade::talos_upgrade).on_disk(),
        unary(Talos::ROLLBACK, ADMINS, upgrade::talos_rollback).on_disk(),
        unary(Talos::BOOTSTRAP, ADMINS, member::bootstrap),
        unary(Talos::ETCD_LEAVE_CLUSTER, ADMINS, member::leave),
        unary(Talos::ETCD_REMOVE_MEMBER_BY_ID, ADMINS, member::remove),
        unary(Talos::ETCD_FORFEIT_LEADERSHIP, ADMINS, member::forfeit),
        unary(Talos::ETCD_DEFRAGMENT, OPERATORS, member::defragment),
        unary(Talos::SERVICE_RESTART, OPERATORS, member::restart),
        // Talos's commands that go straight to etcd.
        unary(Talos::ETCD_MEMBER_LIST, ANY_ROLE, etcd::members),
        unary(Talos::ETCD_STATUS, ANY_ROLE, etcd::status),
        unary(Talos::ETCD_ALARM_LIST, ANY_ROLE, etcd::list_alarms),
        unary(Talos::ETCD_ALARM_DISARM, OPERATORS, etcd::disarm_alarms),
        unary(
            Talos::ETCD_DOWNGRADE_VALIDATE,
            ADMINS,
            etcd::validate_downgrade,
        ),
        unary(Talos::ETCD_DOWNGRADE_ENABLE, ADMINS, etcd::enable_downgrade),
        unary(Talos::ETCD_DOWNGRADE_CANCEL, ADMINS, etcd::cancel_downgrade),
        download(Talos::ETCD_SNAPSHOT, BACKUPS, etcd::snapshot),
        upload(Talos::ETCD_RECOVER, ADMINS, backup::receive).on_disk(),
        // Talos's commands for the node and its machine.
        unary(Talos::VERSION, READERS, machine::version).open_in_maintenance(),
        unary(StorageService::DISKS, READERS, machine::disks).open_in_maintenance(),
        unary(Talos::APPLY_CONFIGURATION, ADMINS, config::apply)
            .open_in_maintenance()
            .with_traffic(Traffic::Config),
        unary(
            Talos::GENERATE_CLIENT_CONFIGURATION,
            ADMINS,
            config::new_client,
        ),
        unary(Talos::SERVICE_LIST, READERS, events::services),
        download(Talos::EVENTS, READERS, events::follow),
        download(Talos::LOGS, READERS, logs::read),
        download(Talos::KUBECONFIG, ADMINS, kubeconfig::send),
        download(Talos::READ, ADMINS, machine::read),
        download(Talos::DMESG, READERS, kernel::log),
        unary(Talos::MEMORY, READERS, kernel::memory),
        unary(Talos::MOUNTS, READERS, kernel::mounts).on_disk(),
        unary(TimeService::TIME, READERS, clock::against_own_server),
        unary(TimeService::TIME_CHECK, READERS, clock::against_server),
        download(ClusterService::HEALTH_CHECK, READERS, health::check),
        // A resource with secrets also needs the admin's role.
        unary(State::GET, READERS, resources::get),
        download(State::LIST, READERS, resources::list),
        download(State::WATCH, READERS, resources::watch),
        unary(Talos::REBOOT, OPERATORS, machine::reboot),
        unary(Talos::SHUTDOWN, OPERATORS, machine::shut_down),
        unary(Talos::RESET, ADMINS, machine::reset),
    ]
}
