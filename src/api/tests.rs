//! The API of an agent that runs inside the test, on the lab's own addresses. That lets a test call any method with any
//! certificate, and stand in for the machine's power switch.

use std::{fs, net::SocketAddr, path::Path, sync::Arc, sync::Mutex, time::Duration};

use bytes::Bytes;
use futures_util::StreamExt;
use lab::{Ca, HUB, Lab, Pair};
use prost::Message;
use tonic::Code;

use crate::{
    agent::Power,
    daemon::{self, Options},
    paths::{BOOT_ID, Paths},
    rpc::{
        AGENT_PORT, Channel, Target,
        proto::{
            machine::{ApplyMode, ApplyRequest, Name, Replies},
            storage::DiskList,
        },
    },
};

/// The agent's other address. A call for it that arrives at the first one is forwarded.
const ELSEWHERE: &str = "198.51.100.254";

static SWITCHED: Mutex<Vec<Power>> = Mutex::new(Vec::new());

/// Runs the client beside an agent that starts again, with a new boot ID, whenever it has taken its machine down.
fn with_agent(
    lab: &Lab,
    config: Option<&Path>,
    owns_machine: bool,
    client: impl Future<Output = ()>,
) {
    let boot_id = lab.file("boot-id", "0");
    lab::mount(&format!("--bind {}", boot_id.display()), Path::new(BOOT_ID));
    let agent = async {
        for boot in 1.. {
            let record: fn(Power) -> std::io::Result<()> = |power| {
                SWITCHED.lock().unwrap().push(power);
                Ok(())
            };
            let (paths, etcd, config) = (
                Paths::new(&lab.dir.join("root")),
                lab.tool("etcd-3.5/etcd"),
                config.map(Path::to_owned),
            );
            daemon::run(Options {
                paths,
                config,
                etcd,
                log: Default::default(),
                power_switch: owns_machine.then_some(record),
                platform: Default::default(),
                manages_network: false,
                installs: false,
            })
            .await
            .unwrap();
            fs::write(&boot_id, boot.to_string()).unwrap();
        }
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(async {
            tokio::select! {
                () = agent => {}
                () = client => {}
            }
        });
}

async fn listening() {
    while tokio::net::TcpStream::connect((HUB, AGENT_PORT))
        .await
        .is_err()
    {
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

async fn call(
    channel: &Channel,
    method: &str,
    request: Vec<u8>,
    metadata: &[(&'static str, &str)],
) -> Result<super::Messages, Code> {
    let mut request = tonic::Request::new(Bytes::from(request));
    for (key, value) in metadata {
        request.metadata_mut().append(*key, value.parse().unwrap());
    }
    channel
        .stream(method.to_owned().leak(), request)
        .await
        .map(StreamExt::boxed)
        .map_err(|status| status.code())
}

/// Every method that `proto/` says the agent serves.
fn declared_methods() -> Vec<String> {
    let files = [
        include_str!("../../proto/quorumd.proto"),
        include_str!("../../proto/talos_machine.proto"),
        include_str!("../../proto/talos_storage.proto"),
    ];
    let (mut package, mut service, mut methods) = ("", "", Vec::new());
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

/// A node that never gets an address, so that no call changes anything.
fn idle_config(lab: &Lab) -> std::path::PathBuf {
    lab.file(
        "config.yaml",
        lab.config_text("advertisedSubnets: [192.0.2.0/24]", ""),
    )
}

#[test]
fn every_method_takes_its_roles_and_no_others() {
    // Admin, operator, reader, backup, node. A method that is not named here is the admin's alone.
    let table = [
        ("n", "Describe"),
        (
            "ao",
            "EtcdAlarmDisarm EtcdDefragment ServiceRestart Reboot Shutdown Support",
        ),
        ("aob", "EtcdSnapshot Snapshot ListSnapshots"),
        ("aor", "Status Version ServiceList Logs Events Disks"),
        ("aorb", "EtcdMemberList EtcdStatus EtcdAlarmList"),
    ];
    let roles = [
        ('a', "os:admin"),
        ('o', "os:operator"),
        ('r', "os:reader"),
        ('b', "os:etcd:backup"),
        ('n', "quorumd:node"),
        ('-', "os:impersonator"),
        ('-', ""),
    ];
    lab::test("", |lab| {
        with_agent(lab, Some(&idle_config(lab)), false, async {
            let strangers = [
                None,
                Some(Ca::new("talos", &rcgen::PKCS_ED25519).issue_for_role("os:admin")),
                Some(lab.etcd_ca.issue_for_role("quorumd:node")),
            ];
            for stranger in strangers {
                assert!(
                    connect(lab, stranger.as_ref()).await.is_none(),
                    "it gets as far as a call"
                );
            }
            assert_eq!(declared_methods().len(), 35);
            for (letter, role) in roles {
                let channel = connect(lab, Some(&lab.machine_ca.issue_for_role(role)))
                    .await
                    .unwrap();
                for method in declared_methods() {
                    let name = method.rsplit('/').next().unwrap();
                    let letters = table
                        .iter()
                        .find(|(_, names)| names.split(' ').any(|it| it == name))
                        .map_or("a", |row| row.0);
                    let request = if name == "Read" {
                        Name {
                            name: BOOT_ID.to_owned(),
                        }
                        .encode_to_vec()
                    } else {
                        Vec::new()
                    };
                    let passes = async |metadata: &[(&'static str, &str)]| {
                        let code = call(&channel, &method, request.clone(), metadata)
                            .await
                            .err();
                        assert!(
                            !matches!(code, Some(Code::Unimplemented | Code::Internal)),
                            "{method}: {code:?}"
                        );
                        code != Some(Code::PermissionDenied)
                    };
                    assert_eq!(
                        passes(&[]).await,
                        letters.contains(letter),
                        "{role} calls {method}"
                    );
                    assert_eq!(
                        passes(&[("node", ELSEWHERE)]).await,
                        letters.contains(letter),
                        "{role} forwards {method}"
                    );
                    // Only a node is believed about roles, and even it cannot pass on a node's own.
                    let claimed = passes(&[
                        ("talos-role", "os:admin"),
                        ("talos-role", "quorumd:node"),
                        ("proxyfrom", "x"),
                    ])
                    .await;
                    assert_eq!(
                        claimed,
                        letters.contains(if letter == 'n' { 'a' } else { letter }),
                        "{role} claims admin for {method}"
                    );
                }
            }
        })
    });
}

#[test]
fn three_methods_are_open_in_maintenance_mode_and_none_after_it() {
    lab::test("", |lab| {
        with_agent(lab, None, true, async {
            listening().await;
            let anonymous = super::access::Caller {
                roles: None,
                reached: None,
            };
            let open = |in_maintenance| {
                let may_call = |path: &String| {
                    anonymous
                        .may_call(super::access::Method::at(path).unwrap(), in_maintenance)
                        .is_ok()
                };
                Vec::from_iter(
                    declared_methods()
                        .into_iter()
                        .filter(may_call)
                        .map(|path| path.rsplit('/').next().unwrap().to_owned()),
                )
            };
            assert_eq!(open(true), ["Version", "ApplyConfiguration", "Disks"]);
            assert!(open(false).is_empty());

            // No client here accepts a self-signed certificate, so the call goes through the local socket.
            let socket =
                tokio::net::UnixStream::connect(lab.dir.join("root/run/quorumd/agent.sock"))
                    .await
                    .unwrap();
            let channel = Channel::over(socket, "http://localhost").await.unwrap();
            let mut reply = call(&channel, "/storage.StorageService/Disks", Vec::new(), &[])
                .await
                .unwrap();
            let item = Replies::decode(reply.next().await.unwrap().unwrap())
                .unwrap()
                .messages
                .remove(0);
            assert!(
                DiskList::decode(&item[..])
                    .unwrap()
                    .disks
                    .iter()
                    .all(|disk| disk.device_name.starts_with("/dev/"))
            );
        })
    });
}

#[test]
fn idle_and_stuck_clients_and_huge_requests_starve_nobody() {
    lab::test("", |lab| {
        with_agent(lab, Some(&idle_config(lab)), false, async {
            const VERSION: &str = "/machine.MachineService/Version";
            listening().await;
            let mut idle = Vec::new();
            for _ in 0..300 {
                idle.push(
                    tokio::net::TcpStream::connect((HUB, AGENT_PORT))
                        .await
                        .unwrap(),
                );
            }
            let identity = lab.machine_ca.issue_for_role("os:admin");
            let admin = connect(lab, Some(&identity)).await.unwrap();
            assert!(call(&admin, VERSION, Vec::new(), &[]).await.is_ok());
            assert_eq!(
                call(&admin, VERSION, vec![0; 65 << 10], &[]).await.err(),
                Some(Code::InvalidArgument)
            );
            let huge = ApplyRequest {
                data: vec![b'#'; 5 << 20],
                mode: ApplyMode::Auto.into(),
                dry_run: false,
            }
            .encode_to_vec();
            assert_eq!(
                call(
                    &admin,
                    "/machine.MachineService/ApplyConfiguration",
                    huge,
                    &[]
                )
                .await
                .err(),
                Some(Code::InvalidArgument)
            );

            let mut unread = Vec::new();
            for _ in 0..8 {
                let channel = connect(lab, Some(&identity)).await.unwrap();
                for _ in 0..32 {
                    unread.push(
                        call(&channel, "/machine.MachineService/Events", Vec::new(), &[])
                            .await
                            .unwrap(),
                    );
                }
            }
            assert_eq!(
                call(&admin, VERSION, Vec::new(), &[]).await.err(),
                Some(Code::ResourceExhausted)
            );
            let node = connect(lab, Some(&lab.machine_ca.issue_for_role("quorumd:node")))
                .await
                .unwrap();
            assert!(
                call(&node, "/quorumd.v1.Peer/Describe", Vec::new(), &[])
                    .await
                    .is_ok()
            );
            drop(unread);
            while call(&admin, VERSION, Vec::new(), &[]).await.is_err() {}
        })
    });
}

#[test]
fn talosctl_sees_a_reboot_a_shutdown_and_a_reset_through() {
    lab::test("", |lab| {
        let (config, state) = (
            lab.config(&lab::founding(&[254])),
            lab.dir.join("root/var/lib/quorumd"),
        );
        // A bridge has no carrier until something is plugged into it.
        let (own, _neighbour) = (lab.clone(), lab.nodes([1]));
        let operate = move || {
            let talosctl = |words: &str| {
                lab::run(
                    own.talosctl("os:admin")
                        .args(["-e", HUB, "-n", HUB])
                        .args(words.split(' ')),
                )
            };
            let etcd = lab::Gateway::new(HUB.parse().unwrap(), &own.etcd_ca);
            let cluster = || {
                lab::eventually("etcd serves", || {
                    etcd.put("probe", "").and_then(|()| etcd.ids())
                })[0]
            };
            let switched = |count| {
                lab::eventually("the switch", || {
                    lab::ensure(SWITCHED.lock().unwrap().len() == count, ())
                })
            };
            let configure = || {
                let apply =
                    || talosctl(&format!("apply-config --insecure -f {}", config.display()));
                lab::eventually("maintenance mode", || lab::ensure(apply().ok, ()));
            };
            configure();
            let first = cluster();
            for (count, command) in [(1, "reboot"), (2, "shutdown")] {
                talosctl(command).succeeds();
                switched(count);
                assert_eq!(cluster(), first);
            }

            talosctl("reset --wait=false").fails_with("the last voter cannot leave");
            talosctl("reset --wait=false --graceful=false --user-disks-to-wipe /dev/none")
                .fails_with("no disk");
            talosctl(
                "reset --graceful=false --reboot --system-labels-to-wipe EPHEMERAL --wait=false",
            )
            .succeeds();
            switched(3);
            assert_ne!(cluster(), first);
            fs::create_dir(state.join("snapshots"))
                .and_then(|()| fs::write(state.join("snapshots/old.db"), ""))
                .unwrap();
            talosctl("reset --graceful=false").succeeds();
            switched(4);
            assert!(!state.join("config.yaml").exists() && !state.join("../etcd/member").exists());
            configure();
            assert_eq!(
                *SWITCHED.lock().unwrap(),
                [Power::Reboot, Power::Off, Power::Reboot, Power::Off]
            );
        };
        with_agent(lab, None, true, async {
            tokio::task::spawn_blocking(operate).await.unwrap()
        });
    });
}
