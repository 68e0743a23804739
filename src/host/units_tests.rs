//! Tests from the text of a config and of a platform's network to the files that systemd reads.

use std::time::SystemTime;

use super::*;
use crate::{
    config::{self, Blueprint, Config, Problem, metadata},
    net::{Host, Nic, NicKind, merge},
};

/// A generated config, with more keys under `machine` and one more document for each line.
fn parse(machine: &str, documents: &str) -> Result<Config, Problem> {
    let blueprint = Blueprint {
        name: "test",
        peers: &[Host::Name("cp1".to_owned())],
        ..Default::default()
    };
    let text = config::generate(&blueprint, SystemTime::now())
        .unwrap()
        .machine_config;
    let documents: String = documents
        .lines()
        .map(|line| format!("---\n{{apiVersion: v1alpha1, {line}}}\n"))
        .collect();
    let text = text.replace("machine:\n", &format!("machine:\n{machine}\n")) + &documents;
    Config::parse(text.as_bytes())
}

/// eth0 to eth2, whose addresses fall as their names rise.
fn nics() -> Vec<Nic> {
    let nic = |number: u8| Nic {
        name: format!("eth{number}"),
        alternative_names: vec![format!("enp{number}s0")],
        macs: vec![format!("02:00:00:00:00:0{:x}", 12 - number)],
        driver: Some("igc".to_owned()),
        ..Nic::default()
    };
    (0..3).map(nic).collect()
}

/// What one machine is told.
#[derive(Default)]
struct Told<'a> {
    cmdline: &'a str,
    platform: &'a str,
    /// The items of `machine.network.interfaces`.
    interfaces: &'a str,
    documents: &'a str,
    nics: Option<Vec<Nic>>,
}

struct Rendered {
    files: BTreeMap<String, String>,
    warnings: String,
}

impl Told<'_> {
    fn render(self) -> Rendered {
        let machine = format!("  network: {{interfaces: [{}]}}", self.interfaces);
        let config = parse(&machine, self.documents).unwrap();
        let (platform, skipped) = metadata::network(self.platform.as_bytes());
        let (kernel, unread) = metadata::kernel_network(|key| {
            let words = self.cmdline.split(' ');
            words
                .filter_map(|word| word.strip_prefix(key)?.strip_prefix('='))
                .collect()
        });
        let merged = merge(
            &[&kernel, &platform, &config.network],
            &self.nics.unwrap_or_else(nics),
        );
        let problems = [config.warnings, skipped, unread].concat();
        let mut warnings = Vec::from_iter(problems.iter().map(Problem::to_string));
        warnings.extend(merged.warnings.clone());
        Rendered {
            files: render(&merged),
            warnings: warnings.join("\n"),
        }
    }
}

impl Rendered {
    /// Checks that a file has each line, and none of those that are marked with `!`.
    #[track_caller]
    fn has(&self, name: &str, lines: &str) -> &Rendered {
        let text = &self.files[&format!("network/10-quorumd-{name}")];
        for line in lines.split(' ') {
            let wanted = line.trim_start_matches('!');
            let is_there = text.lines().any(|found| found == wanted);
            assert_eq!(is_there, wanted == line, "{line} in\n{text}");
        }
        self
    }

    #[track_caller]
    fn is_quiet(&self) -> &Rendered {
        assert_eq!(self.warnings, "");
        self
    }

    #[track_caller]
    fn warns(&self, words: &str) -> &Rendered {
        assert!(self.warnings.contains(words), "{}", self.warnings);
        self
    }
}

const STATIC_ETH0: &str = "{version: 1, config: [{type: physical, name: eth0, subnets: \
    [{type: static, address: 10.0.1.11, netmask: 255.255.255.0, gateway: 10.0.1.1}]}]}";

#[test]
fn the_old_and_the_new_form_give_the_same_files() {
    let old = Told {
        interfaces: "{interface: bond0, mtu: 9000, addresses: [10.0.1.11/24], \
            bond: {mode: 802.3ad, lacpRate: fast, interfaces: [eth1], deviceSelectors: [{permanentAddr: '02:00:00:00:00:0A'}]}, \
            routes: [{network: 10.9.0.0/16, gateway: 10.0.1.1, metric: 5}], \
            vlans: [{vlanId: 7, addresses: ['fd00::7/64'], routes: [{gateway: 'fd00::1'}]}]}, \
            {interface: eth0, dhcp: true, dhcpOptions: {routeMetric: 50}}",
        ..Told::default()
    };
    let new = Told {
        documents: r#"kind: LinkAliasConfig, name: second, selector: {match: 'mac(link.permanent_addr) == "02:00:00:00:00:0a"'}
kind: BondConfig, name: bond0, bondMode: 802.3ad, lacpRate: fast, links: [eth1, second], mtu: 9000, addresses: [{address: 10.0.1.11/24}], routes: [{destination: 10.9.0.0/16, gateway: 10.0.1.1, metric: 5}]
kind: VLANConfig, name: bond0.7, vlanID: 7, parent: bond0, addresses: [{address: 'fd00::7/64'}], routes: [{gateway: 'fd00::1'}]
kind: DHCPv4Config, name: eth0, routeMetric: 50"#,
        ..Told::default()
    };
    let (old, new) = (old.render(), new.render());
    assert_eq!(old.is_quiet().files, new.is_quiet().files);

    let bond = "[Match]\nName=bond0\n[Link]\nMACAddress=02:00:00:00:00:0b\nMTUBytes=9000\n\
                [Network]\nDHCP=no\nVLAN=bond0.7\n[Address]\nAddress=10.0.1.11/24\n\
                [Route]\nDestination=10.9.0.0/16\nGateway=10.0.1.1\nGatewayOnLink=true\nMetric=5\n";
    assert_eq!(old.files["network/10-quorumd-bond0.network"], bond);
    old.has(
        "bond0.netdev",
        "MACAddress=02:00:00:00:00:0b Mode=802.3ad MIIMonitorSec=100ms",
    )
    .has("eth2.network", "DHCP=no Bond=bond0")
    .has("bond0.7.netdev", "Name=bond0.7 Kind=vlan Id=7");
    assert_eq!(old.files.len(), 7);
}

#[test]
fn text_from_a_config_cannot_add_a_line_or_leave_the_folder() {
    for hostile in [
        r#""eth0\n[Network]\nDHCP=yes""#,
        "'a b'",
        "../x",
        "'%m'",
        r"'a\'",
    ] {
        let forms = [
            format!("interface: {hostile}"),
            format!("deviceSelector: {{driver: {hostile}}}"),
            format!("interface: b, bond: {{mode: {hostile}}}"),
            format!("interface: e, routes: [{{gateway: 10.0.0.1, table: {hostile}}}]"),
        ];
        for form in forms {
            let machine = format!("  network: {{interfaces: [{{{form}}}]}}");
            let problem = parse(&machine, "").unwrap_err();
            assert!(problem.key.starts_with("machine.network"), "{form}");
        }
    }
}

#[test]
fn no_entry_takes_away_the_address_that_the_platform_gives() {
    let by_alias = "kind: LinkAliasConfig, name: a, selector: {match: '\"enp0s0\" in link.alt_names'}\n\
                    kind: LinkConfig, name: a, mtu: 1400";
    for (interfaces, documents) in [
        (
            "{deviceSelector: {physical: true}, vip: {ip: 10.0.1.9}}",
            "",
        ),
        ("{interface: eth0, dhcp: false, vip: {ip: 10.0.1.9}}", ""),
        ("{interface: enp0s0, dhcp: true}", ""),
        ("{interface: eth0, ignore: true}", ""),
        ("{interface: 'eth*', mtu: 1400}", ""),
        ("", "kind: DHCPv4Config, name: eth0"),
        ("", by_alias),
    ] {
        let told = Told {
            platform: STATIC_ETH0,
            interfaces,
            documents,
            ..Told::default()
        };
        let lines = "Address=10.0.1.11/24 Gateway=10.0.1.1 !Unmanaged=yes";
        told.render().is_quiet().has("eth0.network", lines);
    }
}

#[test]
fn entries_for_one_link_add_up_and_the_stronger_route_of_two_alike_counts() {
    let told = Told {
        cmdline: "ip=10.0.3.11::10.0.3.1:255.255.255.0::eth0:off:10.0.3.53",
        platform: STATIC_ETH0,
        interfaces: "{deviceSelector: {hardwareAddr: '*:0c'}, addresses: [10.0.2.11/24], mtu: 1400}, \
            {interface: eth0, routes: [{network: 0.0.0.0/0, gateway: 10.0.2.1}]}, \
            {interface: eth1, mtu: 9000}, {interface: eth2, ignore: true}",
        ..Told::default()
    };
    let rendered = told.render();
    rendered
        .is_quiet()
        .has(
            "eth0.network",
            "Address=10.0.1.11/24 Address=10.0.2.11/24 Address=10.0.3.11/24",
        )
        .has(
            "eth0.network",
            "MTUBytes=1400 DHCP=no Gateway=10.0.2.1 !Gateway=10.0.1.1",
        )
        .has("eth1.network", "MTUBytes=9000 DHCP=ipv4")
        .has("eth2.network", "Unmanaged=yes");
    assert_eq!(rendered.files[RESOLVER], "[Resolve]\nDNS=10.0.3.53\n");
}

#[test]
fn the_configs_resolvers_and_time_servers_replace_the_platforms() {
    let told = Told {
        platform: "config: [{type: nameserver, address: 10.0.0.9, search: [a.test]}]",
        documents: "kind: ResolverConfig, nameservers: [{address: 10.0.0.2}], searchDomains: {domains: [b.test]}\n\
                    kind: TimeSyncConfig, ntp: {servers: [ntp.example.org]}",
        ..Told::default()
    };
    let files = told.render().files;
    assert_eq!(
        files[RESOLVER],
        "[Resolve]\nDNS=10.0.0.2\nDomains=b.test\nDomains=a.test\n"
    );
    assert_eq!(files[TIME], "[Time]\nNTP=ntp.example.org\n");
}

#[test]
fn both_versions_of_cloud_inits_network_and_the_kernels_give_the_same_bond_and_vlan() {
    let first = "
version: 1
config:
- {type: vlan, name: bond0.7, vlan_link: bond0, vlan_id: 7, subnets: [{type: static, address: 10.0.1.11/24, routes: [{network: 0.0.0.0, netmask: 0.0.0.0, gateway: 10.0.1.1}]}]}
- {type: bond, name: bond0, bond_interfaces: [eno2, eno1], params: {bond_mode: 4, bond-lacp-rate: fast, bond-miimon: 50}}
- {type: physical, name: eno1, mac_address: 02:00:00:00:00:0C}
- {type: physical, name: eno2, mac_address: 02:00:00:00:00:0b}";
    let second = "
network:
  version: 2
  ethernets:
    lan0: {match: {macaddress: 02:00:00:00:00:0c}, dhcp4: no}
    lan1: {match: {name: 'enp1*', driver: [ice, igc]}, set-name: lan}
  bonds:
    bond0: {interfaces: [lan1, lan0], parameters: {mode: 802.3ad, lacp-rate: fast, mii-monitor-interval: 50ms}}
  vlans:
    bond0.7: {id: 7, link: bond0, addresses: [{10.0.1.11/24: {lifetime: 0}}], routes: [{to: default, via: 10.0.1.1}]}";
    let third = "bond=bond0:eth1,eth0:mode=802.3ad,lacp_rate=1,miimon=50 vlan=bond0.7:bond0 \
                 ip=10.0.1.11::10.0.1.1:24::bond0.7:none";
    for (platform, cmdline) in [(first, ""), (second, ""), ("", third)] {
        let told = Told {
            platform,
            cmdline,
            ..Told::default()
        };
        told.render()
            .is_quiet()
            .has("eth0.network", "Bond=bond0 DHCP=no")
            .has("eth1.network", "Bond=bond0 DHCP=no")
            .has("bond0.netdev", "MACAddress=02:00:00:00:00:0b Mode=802.3ad")
            .has("bond0.netdev", "LACPTransmitRate=fast MIIMonitorSec=50ms")
            .has("bond0.network", "VLAN=bond0.7 DHCP=no")
            .has("bond0.7.netdev", "Id=7")
            .has("bond0.7.network", "Address=10.0.1.11/24 Gateway=10.0.1.1");
    }
}

#[test]
fn a_platforms_item_that_is_skipped_is_named_and_spoils_no_other() {
    let first = "
config:
- {type: bridge, name: br0}
- {type: route, destination: 10.8.0.0/16, gateway: 10.0.1.2}
- {type: physical, name: eth1, mac_address: nonsense}
- {type: physical, name: eth0, subnets: [{type: static, address: 10.0.1.300}, {type: static, address: 10.0.1.11}]}";
    let second = "
version: 2
bridges: {br0: {interfaces: [eth2]}}
ethernets:
  eth1: {match: {macaddress: nonsense}}
  eth0:
    addresses: [10.0.1.300/24, 10.0.1.11/24]
    routes: [{to: 10.7.0.0/16, type: blackhole}, {to: 10.8.0.0/16, via: 10.0.1.2}]";
    for (platform, bridge) in [(first, "config[0].type"), (second, "bridges")] {
        let told = Told {
            platform,
            ..Told::default()
        };
        told.render()
            .warns(bridge)
            .warns("nonsense")
            .warns("10.0.1.300")
            .has(
                "eth0.network",
                "Address=10.0.1.11/24 Gateway=10.0.1.2 !Destination=10.7.0.0/16",
            );
    }
}

#[test]
fn a_numbered_alias_counts_by_address_and_an_ambiguous_one_serves_only_a_bond() {
    let told = |documents| Told {
        documents,
        ..Told::default()
    };
    told(
        r#"kind: LinkAliasConfig, name: net%d, selector: {match: 'link.driver == "igc"'}
kind: LinkAliasConfig, name: mgmt, selector: {match: 'glob("*:0b", mac(link.hardware_addr))'}
kind: LinkConfig, name: net0, mtu: 1400
kind: LinkConfig, name: net1, mtu: 1401
kind: LinkConfig, name: net2, mtu: 1402"#,
    )
    .render()
    .has("eth2.network", "MTUBytes=1400")
    .has("eth0.network", "MTUBytes=1401")
    .warns("not here: net2");

    let rendered = told(
        "kind: LinkAliasConfig, name: all, selector: {match: 'true'}
kind: LinkConfig, name: all, addresses: [{address: 10.0.1.11/24}]",
    )
    .render();
    assert!(rendered.warns("the alias all matches").files.is_empty());
    told(
        "kind: LinkAliasConfig, name: all, selector: {match: 'true'}
kind: BondConfig, name: bond0, links: [all], bondMode: active-backup, primary: eth1
kind: DHCPv4Config, name: bond0",
    )
    .render()
    .is_quiet()
    .has("eth0.network", "Bond=bond0 !PrimarySlave=true")
    .has("eth1.network", "Bond=bond0 PrimarySlave=true");
}

#[test]
fn a_bond_gets_no_option_for_which_the_kernel_would_refuse_it() {
    let arp = "arpInterval: 500, arpIpTargets: [10.0.1.1]";
    for (options, lines) in [
        (
            "bondMode: active-backup, arpInterval: 500".to_owned(),
            "MIIMonitorSec=100ms !ARPIntervalSec=500ms",
        ),
        (
            format!("bondMode: active-backup, miimon: 50, {arp}"),
            "MIIMonitorSec=50ms !ARPIntervalSec=500ms",
        ),
        (
            format!("bondMode: 802.3ad, missedMax: 2, {arp}"),
            "!ARPMissedMax=2 !ARPIntervalSec=500ms",
        ),
        (
            format!("bondMode: balance-xor, updelay: 200, {arp}"),
            "ARPIntervalSec=500ms !UpDelaySec=200ms !MIIMonitorSec=100ms",
        ),
        (
            "bondMode: active-backup, adActorSysPrio: 65535".to_owned(),
            "!AdActorSystemPriority=65535",
        ),
    ] {
        let told = Told {
            documents: &format!("kind: BondConfig, name: bond0, links: [eth0], {options}"),
            ..Told::default()
        };
        told.render().warns("do not fit").has("bond0.netdev", lines);
    }
}

#[test]
fn a_bond_that_would_carry_nothing_is_warned_of() {
    let platform = "{version: 2, bonds: {agg: {interfaces: [eth0], addresses: [10.0.1.11/24]}}}";
    let told = |interfaces| Told {
        platform,
        interfaces,
        ..Told::default()
    };
    told("{interface: agg, bond: {mode: 802.3ad}}")
        .render()
        .is_quiet()
        .has("eth0.network", "Bond=agg");
    told("{interface: bond0, bond: {interfaces: [eth0]}}, {interface: eth0, dhcp: true}")
        .render()
        .warns("agg has no members")
        .warns("bond0 has no address")
        .warns("does not get DHCP");

    let made_earlier = Nic {
        name: "agg".to_owned(),
        kind: NicKind::Bond {
            mode: "802.3ad".to_owned(),
        },
        ..Nic::default()
    };
    let nics = Some([nics(), vec![made_earlier]].concat());
    Told { nics, ..told("") }
        .render()
        .warns("made in mode 802.3ad");
}

#[test]
fn one_vlan_has_one_name_whoever_asks_for_it() {
    let interfaces = "{deviceSelector: {hardwareAddr: '*:0c'}, vlans: [{vlanId: 7, mtu: 1400}]}";
    let platform = "{version: 2, vlans: {storage: {id: 7, link: eth0, addresses: [10.0.1.11/24]}}}";
    let told = |nics| Told {
        platform,
        interfaces,
        nics,
        ..Told::default()
    };
    told(None)
        .render()
        .has("eth0.network", "VLAN=storage !VLAN=eth0.7")
        .has("storage.network", "Address=10.0.1.11/24 MTUBytes=1400");

    // It shares its parent's address, and is not selected by it.
    let made_earlier = Nic {
        name: "vlan0.7".to_owned(),
        kind: NicKind::Vlan {
            parent: "eth0".to_owned(),
            id: 7,
        },
        macs: nics()[0].macs.clone(),
        ..Nic::default()
    };
    let rendered = told(Some([nics(), vec![made_earlier]].concat())).render();
    rendered.has("vlan0.7.network", "Address=10.0.1.11/24 MTUBytes=1400");
    assert_eq!(rendered.is_quiet().files.len(), 3);

    let long_name = Told {
        interfaces: "{interface: enp129s0f0np0, vlans: [{vlanId: 25}]}",
        ..Told::default()
    };
    long_name.render().has("enp15c0f63.25.netdev", "Id=25");
}

#[test]
fn a_platforms_link_that_is_not_there_is_found_by_its_name_or_named() {
    let platform = "
config:
- {type: physical, name: eth1, mac_address: 02:00:00:00:00:0c, mtu: 1400}
- {type: physical, name: eth0, mac_address: 02:00:00:00:00:01, mtu: 1401}
- {type: physical, name: eth2, mac_address: 02:00:00:00:00:02, mtu: 1402}";
    let told = Told {
        platform,
        ..Told::default()
    };
    told.render()
        .has("eth0.network", "MTUBytes=1400")
        .has("eth2.network", "MTUBytes=1402")
        .warns("not here: MAC 02:00:00:00:00:01")
        .warns("go to eth2");
}

#[test]
fn a_dhcp_client_takes_its_identity_and_its_routes_from_the_config() {
    let told = Told {
        documents: "kind: DHCPv4Config, name: eth0, ignoreRoutes: true\n\
            kind: DHCPv6Config, name: eth0, clientIdentifier: duid, duidRaw: '00:03:00:01:AA:bb'",
        ..Told::default()
    };
    told.render()
        .is_quiet()
        .has(
            "eth0.network",
            "DHCP=yes ClientIdentifier=mac UseRoutes=false UseGateway=false",
        )
        .has("eth0.network", "DUIDType=3 DUIDRawData=00:01:aa:bb");
}
