//! The API of an agent that runs inside the test, on the lab's own addresses. That lets a test call
//! any method with any certificate, and stand in for the machine's power switch.

use std::{
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use lab::{Ca, HUB, Lab, Pair};
use prost::Message;
use tokio::net::{TcpStream, UnixStream};
use tonic::Code;

use super::{access::Caller, messages::Encoded, table::method_at};
use crate::{
    agent::{Power, PowerSwitch},
    daemon::{self, Options},
    paths::{BOOT_ID, Paths},
    rpc::{
        AGENT_PORT, Channel, Target,
        proto::{
            machine::{ApplyConfigurationRequest, ApplyMode, ReadRequest},
            storage::DisksResponse,
        },
    },
};

#[path = "revocation_tests.rs"]
mod revocation;

/// The agent's other address. A call for it that arrives at the first one is forwarded.
const ELSEWHERE: &str = "198.51.100.254";
const VERSION: &str = "/machine.MachineService/Version";

static SWITCHED: Mutex<Vec<Power>> = Mutex::new(Vec::new());

/// A power switch that only notes what it was asked.
fn record(power: Power) -> io::Result<()> {
    SWITCHED.lock().unwrap().push(power);
    Ok(())
}

/// Runs the client beside an agent. The agent starts again, with a new boot ID, whenever it has
/// taken its machine down.
fn with_agent(
    lab: &Lab,
    config: Option<&Path>,
    power_switch: Option<PowerSwitch>,
    client: impl Future<Output = ()>,
) {
    let boot_id = lab.file("boot-id", "0");
    lab::mount(&format!("--bind {}", boot_id.display()), Path::new(BOOT_ID));
    let agent = async {
        for boot in 1.. {
            let options = Options {
                paths: Paths::new(&lab.dir.join("root")),
                config: config.map(Path::to_owned),
                etcd: lab.tool("etcd-3.5/etcd"),
                kubernetes: None,
                log: Default::default(),
                power_switch,
                platform: Default::default(),
                manages_network: false,
                manages_firewall: false,
            };
            daemon::run(options).await.unwrap();
            fs::write(&boot_id, boot.to_string()).unwrap();
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        tokio::select! {
            () = agent => {}
            () = client => {}
        }
    });
}

/// Runs the client beside an agent that never gets an address, so that no call changes anything.
fn with_idle_agent(lab: &Lab, client: impl Future<Output = ()>) {
    let text = lab.config_text("advertisedSubnets: [192.0.2.0/24]", "");
    let config: PathBuf = lab.file("config.yaml", text);
    with_agent(lab, Some(&config), None, client);
}

async fn listening() {
    while TcpStream::connect((HUB, AGENT_PORT)).await.is_err() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// `None` if the handshake is refused.
async fn connect(lab: &Lab, identity: Option<&Pair>) -> Option<Channel> {
    listening().await;
    let mut tls = lab.machine_ca.client(identity);
    tls.alpn_protocols = vec![b"h2".into()];
    let target = Target {
        socket: SocketAddr::new(HUB.parse().unwrap(), AGENT_PORT),
        names: Vec::new(),
    };
    Channel::connect(&target, &Arc::new(tls), None).await.ok()
}

async fn connect_as(lab: &Lab, role: &str) -> Channel {
    let identity = lab.machine_ca.issue_for_role(role);
    connect(lab, Some(&identity)).await.unwrap()
}

async fn call(
    channel: &Channel,
    method: &str,
    request: Vec<u8>,
    metadata: &[(&'static str, &str)],
) -> Result<Encoded, Code> {
    let mut request = tonic::Request::new(stream::iter([Bytes::from(request)]).boxed());
    for (key, value) in metadata {
        request.metadata_mut().append(*key, value.parse().unwrap());
    }
    match channel.exchange(method.to_owned().leak(), request).await {
        Ok(reply) => Ok(reply.boxed()),
        Err(status) => Err(status.code()),
    }
}

/// Why the call failed, if it did.
async fn failure(channel: &Channel, method: &str, request: Vec<u8>) -> Option<Code> {
    call(channel, method, request, &[]).await.err()
}

/// Every method that `proto/` says the agent serves.
fn declared_methods() -> Vec<String> {
    let files = [
        include_str!("../../proto/quorumd.proto"),
        include_str!("../../proto/talos_machine.proto"),
        include_str!("../../proto/talos_storage.proto"),
        include_str!("../../proto/talos_time.proto"),
        include_str!("../../proto/talos_cluster.proto"),
        include_str!("../../proto/talos_resource.proto"),
    ];
    let mut package = "";
    let mut service = "";
    let mut methods = Vec::new();
    for line in files.iter().flat_map(|file| file.lines()) {
        match Vec::from_iter(line.trim().split([' ', ';', '(']))[..] {
            ["package", name, ..] => package = name,
            ["service", name, ..] => service = name,
            ["rpc", name, ..] => methods.push(format!("/{package}.{service}/{name}")),
            _ => {}
        }
    }
    methods
}

fn name_of(method: &str) -> &str {
    method.rsplit('/').next().unwrap()
}

/// The roles that may call a method, written apart from the table that is under test.
fn expected_roles(method: &str) -> &'static [&'static str] {
    match name_of(method) {
        "Describe" => &["quorumd:node"],
        "EtcdAlarmDisarm" | "EtcdDefragment" | "ServiceRestart" | "Reboot" | "Shutdown"
        | "Support" | "Pause" | "Resume" => &["os:admin", "os:operator"],
        "EtcdSnapshot" | "Snapshot" | "ListSnapshots" => {
            &["os:admin", "os:operator", "os:etcd:backup"]
        }
        "Status" | "Version" | "ServiceList" | "Logs" | "Events" | "Disks" | "Dmesg" | "Memory"
        | "Mounts" | "Time" | "TimeCheck" | "HealthCheck" | "Get" | "List" | "Watch" => {
            &["os:admin", "os:operator", "os:reader"]
        }
        "EtcdMemberList" | "EtcdStatus" | "EtcdAlarmList" => {
            &["os:admin", "os:operator", "os:reader", "os:etcd:backup"]
        }
        _ => &["os:admin"],
    }
}

/// Whether the call gets past the check of its roles.
async fn is_let_in(channel: &Channel, method: &str, metadata: &[(&'static str, &str)]) -> bool {
    let mut request = Vec::new();
    if name_of(method) == "Read" {
        // Any other path is denied to every role.
        let path = BOOT_ID.to_owned();
        request = ReadRequest { path }.encode_to_vec();
    }
    let code = call(channel, method, request, metadata).await.err();
    assert!(
        !matches!(code, Some(Code::Unimplemented | Code::Internal)),
        "{method}: {code:?}"
    );
    code != Some(Code::PermissionDenied)
}

async fn check_access(channel: &Channel, role: &str, method: &str) {
    let roles = expected_roles(method);
    assert_eq!(
        is_let_in(channel, method, &[]).await,
        roles.contains(&role),
        "{role} calls {method}"
    );
    assert_eq!(
        is_let_in(channel, method, &[("node", ELSEWHERE)]).await,
        roles.contains(&role),
        "{role} forwards {method}"
    );

    // Only a node is believed about roles, and even a node cannot pass on a node's own role.
    let claims = [
        ("talos-role", "os:admin"),
        ("talos-role", "quorumd:node"),
        ("proxyfrom", "x"),
    ];
    let acts_as = match role {
        "quorumd:node" => "os:admin",
        other => other,
    };
    assert_eq!(
        is_let_in(channel, method, &claims).await,
        roles.contains(&acts_as),
        "{role} claims admin for {method}"
    );
}

#[test]
fn every_method_takes_its_roles_and_no_others() {
    let roles = [
        "os:admin",
        "os:operator",
        "os:reader",
        "os:etcd:backup",
        "quorumd:node",
        "os:impersonator",
        "",
    ];
    lab::test("", |lab| {
        with_idle_agent(lab, async {
            let strangers = [
                None,
                Some(Ca::new("talos", &rcgen::PKCS_ED25519).issue_for_role("os:admin")),
                Some(lab.etcd_ca.issue_for_role("quorumd:node")),
            ];
            for stranger in strangers {
                let channel = connect(lab, stranger.as_ref()).await;
                assert!(channel.is_none(), "a stranger gets as far as a call");
            }

            assert_eq!(declared_methods().len(), 56);
            for role in roles {
                let channel = connect_as(lab, role).await;
                for method in declared_methods() {
                    check_access(&channel, role, &method).await;
                }
            }
        })
    });
}

/// The names of the methods that take a caller without a certificate.
fn open_methods(in_maintenance: bool) -> Vec<String> {
    let anonymous = Caller {
        roles: None,
        ..Caller::local()
    };
    let mut open = Vec::new();
    for path in declared_methods() {
        let method = method_at(&path).unwrap();
        if method.check_access(&anonymous, in_maintenance).is_ok() {
            open.push(name_of(&path).to_owned());
        }
    }
    open
}

#[test]
fn three_methods_are_open_in_maintenance_mode_and_none_after_it() {
    assert_eq!(
        open_methods(true),
        ["Version", "ApplyConfiguration", "Disks"]
    );
    assert!(open_methods(false).is_empty());

    lab::test("", |lab| {
        with_agent(lab, None, Some(record), async {
            listening().await;
            // No client here accepts a self-signed certificate, so the call goes through the local
            // socket.
            let socket = lab.dir.join("root/run/quorumd/agent.sock");
            let socket = UnixStream::connect(socket).await.unwrap();
            let channel = Channel::over(socket, "http://localhost").await.unwrap();

            let reply = call(&channel, "/storage.StorageService/Disks", Vec::new(), &[]).await;
            let reply = reply.unwrap().next().await.unwrap().unwrap();
            for disk in &DisksResponse::decode(reply).unwrap().messages[0].disks {
                assert!(disk.device_name.starts_with("/dev/"));
            }
        })
    });
}

async fn check_huge_requests_are_refused(admin: &Channel) {
    assert_eq!(
        failure(admin, VERSION, vec![0; 65 << 10]).await,
        Some(Code::InvalidArgument)
    );
    let huge = ApplyConfigurationRequest {
        data: vec![b'#'; 5 << 20],
        mode: ApplyMode::Auto.into(),
        ..Default::default()
    };
    let apply = "/machine.MachineService/ApplyConfiguration";
    assert_eq!(
        failure(admin, apply, huge.encode_to_vec()).await,
        Some(Code::InvalidArgument)
    );
}

/// Takes up every call that operators may have, with streams that nobody reads.
async fn open_unread_streams(lab: &Lab) -> Vec<Encoded> {
    let mut unread = Vec::new();
    for _ in 0..8 {
        let channel = connect_as(lab, "os:admin").await;
        for _ in 0..32 {
            let events = call(&channel, "/machine.MachineService/Events", Vec::new(), &[]).await;
            unread.push(events.unwrap());
        }
    }
    unread
}

#[test]
fn idle_and_stuck_clients_and_huge_requests_starve_nobody() {
    lab::test("", |lab| {
        with_idle_agent(lab, async {
            listening().await;
            let mut idle = Vec::new();
            for _ in 0..300 {
                idle.push(TcpStream::connect((HUB, AGENT_PORT)).await.unwrap());
            }
            let admin = connect_as(lab, "os:admin").await;
            assert_eq!(failure(&admin, VERSION, Vec::new()).await, None);
            check_huge_requests_are_refused(&admin).await;

            let unread = open_unread_streams(lab).await;
            assert_eq!(
                failure(&admin, VERSION, Vec::new()).await,
                Some(Code::ResourceExhausted)
            );
            let node = connect_as(lab, "quorumd:node").await;
            let describe = "/quorumd.v1.Peer/Describe";
            assert_eq!(failure(&node, describe, Vec::new()).await, None);

            drop(unread);
            while failure(&admin, VERSION, Vec::new()).await.is_some() {}
        })
    });
}

/// Takes the machine down in each way, from maintenance mode back to maintenance mode.
fn operate_machine(lab: &Lab) {
    let config = lab.config(&lab::founding(&[254]));
    let state = lab.dir.join("root/var/lib/quorumd");
    let etcd = lab::Gateway::new(HUB.parse().unwrap(), &lab.etcd_ca);
    let talosctl = |words: &str| {
        let mut command = lab.talosctl("os:admin");
        lab::run(command.args(["-e", HUB, "-n", HUB]).args(words.split(' ')))
    };
    let cluster_id = || {
        let ids = lab::eventually("etcd serves", || {
            etcd.put("probe", "").and_then(|()| etcd.ids())
        });
        ids[0]
    };
    let wait_for_switch = |count| {
        lab::eventually("the switch", || {
            lab::ensure(SWITCHED.lock().unwrap().len() == count, ())
        })
    };
    let configure = || {
        let apply = format!("apply-config --insecure -f {}", config.display());
        lab::eventually("maintenance mode", || lab::ensure(talosctl(&apply).ok, ()));
    };

    configure();
    let first = cluster_id();
    for (count, command) in [(1, "reboot"), (2, "shutdown")] {
        talosctl(command).succeeds();
        wait_for_switch(count);
        assert_eq!(cluster_id(), first);
    }

    talosctl("reset --wait=false").fails_with("the last voter cannot leave");
    talosctl("reset --wait=false --graceful=false --user-disks-to-wipe /dev/none")
        .fails_with("no disk");
    talosctl("reset --graceful=false --reboot --system-labels-to-wipe EPHEMERAL --wait=false")
        .succeeds();
    wait_for_switch(3);
    assert_ne!(cluster_id(), first);

    fs::create_dir(state.join("snapshots")).unwrap();
    fs::write(state.join("snapshots/old.db"), "").unwrap();
    talosctl("reset --graceful=false").succeeds();
    wait_for_switch(4);
    assert!(!state.join("config.yaml").exists());
    assert!(!state.join("../etcd/member").exists());

    configure();
    assert_eq!(
        *SWITCHED.lock().unwrap(),
        [Power::Reboot, Power::Off, Power::Reboot, Power::Off]
    );
}

#[test]
fn talosctl_sees_a_reboot_a_shutdown_and_a_reset_through() {
    lab::test("", |lab| {
        // A bridge has no carrier until something is plugged into it.
        let _neighbour = lab.nodes([1]);
        let operators_lab = lab.clone();
        with_agent(lab, None, Some(record), async {
            let operator = tokio::task::spawn_blocking(move || operate_machine(&operators_lab));
            operator.await.unwrap()
        });
    });
}
