//! Tests from the text of a config to the files that systemd reads.

use std::time::SystemTime;

use super::*;
use crate::{
    config::{self, Blueprint, Config, Problem, metadata},
    net::Host,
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

const OLD_FORM: &str = "
  time: {servers: [ntp.example.org]}
  network:
    nameservers: [10.0.0.2]
    searchDomains: [example.org]
    interfaces:
      - interface: bond0
        bond: {mode: 802.3ad, lacpRate: fast, interfaces: [eth1], deviceSelectors: [{permanentAddr: '02:00:00:00:00:0A'}]}
        mtu: 9000
        addresses: [10.0.1.11/24]
        routes: [{network: 10.9.0.0/16, gateway: 10.0.1.1, metric: 5}]
        vlans: [{vlanId: 7, addresses: ['fd00::7/64'], routes: [{gateway: 'fd00::1'}]}]
      - {interface: eth0, dhcp: true, dhcpOptions: {routeMetric: 50}}";

const NEW_FORM: &str = r#"kind: TimeSyncConfig, ntp: {servers: [ntp.example.org]}
kind: ResolverConfig, nameservers: [{address: 10.0.0.2}], searchDomains: {domains: [example.org]}
kind: LinkAliasConfig, name: second, selector: {match: 'mac(link.permanent_addr) == "02:00:00:00:00:0a"'}
kind: BondConfig, name: bond0, bondMode: 802.3ad, lacpRate: fast, links: [eth1, second], mtu: 9000, addresses: [{address: 10.0.1.11/24}], routes: [{destination: 10.9.0.0/16, gateway: 10.0.1.1, metric: 5}]
kind: VLANConfig, name: bond0.7, vlanID: 7, parent: bond0, addresses: [{address: 'fd00::7/64'}], routes: [{gateway: 'fd00::1'}]
kind: DHCPv4Config, name: eth0, routeMetric: 50"#;

#[test]
fn the_old_and_the_new_form_give_the_same_files() {
    let old = parse(OLD_FORM, "").unwrap();
    let new = parse("", NEW_FORM).unwrap();
    assert_eq!(old.warnings, []);
    assert_eq!(new.warnings, []);
    assert_eq!(old.network, new.network);

    let files = render(&old.network, &Network::default());
    let bond = "[Match]\nName=bond0\n[Link]\nMTUBytes=9000\n[Network]\nDHCP=no\nVLAN=bond0.7\n[Address]\nAddress=10.0.1.11/24\n\
                [Route]\nDestination=10.9.0.0/16\nGateway=10.0.1.1\nGatewayOnLink=true\nMetric=5\n";
    assert_eq!(files["network/10-quorumd-000.network"], bond);
    assert!(files["network/10-quorumd-004.network"].ends_with(
        "PermanentMACAddress=02:00:00:00:00:0a\n[Link]\n[Network]\nDHCP=no\nBond=bond0\n"
    ));
    assert_eq!(
        files["network/10-quorumd-bond0.7.netdev"],
        "[NetDev]\nName=bond0.7\nKind=vlan\n[VLAN]\nId=7\n"
    );
    assert_eq!(
        files[RESOLVER],
        "[Resolve]\nDNS=10.0.0.2\nDomains=example.org\n"
    );
    assert_eq!(files[TIME], "[Time]\nNTP=ntp.example.org\n");
    assert_eq!(files.len(), 9);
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
fn a_platforms_network_yields_to_the_config() {
    let text = "version: 1\nconfig:\n- {type: nameserver, address: [10.0.0.9]}\n- type: physical\n  name: eth0\n  \
                subnets: [{type: static, address: 10.0.0.5, netmask: 255.255.255.0, gateway: 10.0.0.1}]";
    let platform = metadata::network(text.as_bytes()).unwrap();
    let config = parse(OLD_FORM, "").unwrap().network;
    let files = render(&config, &platform);
    assert!(
        files["network/20-quorumd-000.network"]
            .contains("Address=10.0.0.5/24\n[Route]\nGateway=10.0.0.1\n")
    );
    assert!(!files[RESOLVER].contains("10.0.0.9"));
    assert!(render(&Network::default(), &platform)[RESOLVER].contains("10.0.0.9"));

    let only_mtu = parse("", "kind: LinkConfig, name: eth0, mtu: 1400")
        .unwrap()
        .network;
    assert!(
        render(&only_mtu, &platform)["network/10-quorumd-000.network"]
            .contains("MTUBytes=1400\n[Network]\nDHCP=no\n[Address]\nAddress=10.0.0.5/24")
    );
    assert!(
        render(&only_mtu, &Network::default())["network/10-quorumd-000.network"]
            .contains("DHCP=ipv4")
    );

    let problem = metadata::network(b"version: 2").unwrap_err();
    assert!(problem.cause.contains("only version"));
}
