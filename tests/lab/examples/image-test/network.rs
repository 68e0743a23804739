//! Real networkd, on the files that the agent merges from a platform's network and a config's.

use lab::{Guest, Hardware, Image, Lab, ensure};
use std::sync::Arc;

/// The cluster is on VLAN 7, where the lab itself has no address.
const SETTINGS: &str = r#"size: 3
bootstrap: auto
discovery: {static: [10.78.0.11, 10.78.0.12, 10.78.0.13]}
---
kind: LinkAliasConfig
name: public
selector: {match: 'glob("02:00:00:00:01:*", mac(link.permanent_addr)) && link.driver == "virtio_net"'}
---
{kind: LinkConfig, name: public, mtu: 1400, addresses: [{address: 192.0.2.1/32}]}
---
{kind: DHCPv4Config, name: public}
---
{kind: LinkConfig, name: storage, mtu: 1300}
"#;

/// Guests 11 and 12 get the bond from the two versions of cloud-init's network, and guest 13 from
/// its config. Each lists its last NIC first.
const VERSION_1: &str = "version: 1
config:
- {type: physical, name: wan, mac_address: '02:00:00:00:01:0b', subnets: [{type: static, address: 203.0.113.11/24}]}
- {type: physical, name: a, mac_address: '02:00:00:00:02:0b'}
- {type: physical, name: b, mac_address: '02:00:00:00:03:0b'}
- {type: bond, name: bond0, bond_interfaces: [b, a], params: {bond-mode: active-backup}}
- type: vlan
  name: storage
  vlan_link: bond0
  vlan_id: 7
  subnets:
  - {type: static, address: 10.78.0.11/24, routes: [{network: 10.79.0.0, netmask: 255.255.0.0, gateway: 10.78.0.254}]}
";
const VERSION_2: &str = "version: 2
ethernets:
  wan: {match: {macaddress: '02:00:00:00:01:0c'}, addresses: [203.0.113.12/24]}
  a: {match: {macaddress: '02:00:00:00:02:0c'}}
  b: {match: {macaddress: '02:00:00:00:03:0c'}}
bonds:
  bond0: {interfaces: [b, a], parameters: {mode: active-backup}}
vlans:
  storage: {id: 7, link: bond0, addresses: [10.78.0.12/24], routes: [{to: 10.79.0.0/16, via: 10.78.0.254}]}
";
const IN_CONFIG: &str = "machine:
  network:
    interfaces:
      - deviceSelector: {hardwareAddr: '02:00:00:00:01:0d', busPath: '0000:00:*', pciID: '1AF4:*'}
        addresses: [203.0.113.13/24]
      - interface: bond0
        bond: {mode: active-backup, deviceSelectors: [{hardwareAddr: '*:03:0d'}, {hardwareAddr: '*:02:0d'}]}
";
const VLAN_IN_CONFIG: &str = "---
kind: VLANConfig
name: storage
parent: bond0
vlanID: 7
addresses: [{address: 10.78.0.13/24}]
routes: [{destination: 10.79.0.0/16, gateway: 10.78.0.254}]
";

pub fn forms_on_a_vlan(lab: &Arc<Lab>, image: &Image) {
    let config = lab.config_text("advertisedSubnets: [10.78.0.0/24]", SETTINGS);
    let with_bond = config.replace("machine:\n", IN_CONFIG) + VLAN_IN_CONFIG;
    let told = [
        (11, &config, VERSION_1),
        (12, &config, VERSION_2),
        (13, &with_bond, ""),
    ];
    let guests = told.map(|(number, config, network)| {
        let mut guest = image.guest(number, Hardware::VIRTIO);
        guest.give_private_nic(2);
        guest.give_private_nic(3);
        guest.give_cidata(config.as_bytes(), network, false);
        guest.give_shell();
        guest.start();
        guest
    });

    for guest in &guests {
        guest.shows("voter, healthy");
        has_every_entry(guest);
    }
    let members = guests[0].shell("cat /run/quorumd/endpoints");
    assert_eq!(members.matches("https://10.78.0.1").count(), 3, "{members}");
}

fn has_every_entry(guest: &Guest) {
    let number = guest.number;
    let sysfs = "cd /sys/class/net; cat eth0/mtu storage/mtu bond0/address bond0/bonding/mode; \
                 wc -w < bond0/bonding/slaves";
    assert_eq!(
        guest.shell(sysfs),
        format!("1400\n1300\n02:00:00:00:03:{number:02x}\nactive-backup 1\n2")
    );

    // One address each from the platform or the old form, from a document, and from DHCP.
    let addresses = ["203.0.113.", "192.0.2.1", "198.51.100."];
    guest.until("the public NIC has three addresses", || {
        let state = guest.shell("networkctl status eth0 --lines=0");
        ensure(addresses.iter().all(|start| state.contains(start)), &state)
    });
    let routes = guest.shell("cat /proc/net/route");
    assert!(routes.contains("storage\t00004F0A\tFE004E0A"), "{routes}");

    // networkd gives the file and the line of a setting that it does not understand.
    let complaints = "journalctl -q -u systemd-networkd | grep -E 'quorumd[^ ]*:[0-9]+:'";
    assert_eq!(guest.shell(complaints), "");
    let status = guest.shell("quorumd status");
    assert!(
        !status.contains("not here") && !status.contains("skipped"),
        "{status}"
    );
}
