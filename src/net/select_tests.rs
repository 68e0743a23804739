//! Tests of the choice of addresses: examples, and a comparison with Talos's own procedure.

use proptest::{collection::vec, prelude::*};

use super::*;

fn rules(advertised: &[&str], listen: &[&str]) -> AddressRules {
    let parse = |list: &[&str]| {
        list.iter()
            .map(|text| SubnetRule::parse(text).unwrap())
            .collect()
    };
    AddressRules {
        advertised: parse(advertised),
        listen: parse(listen),
        ..AddressRules::default()
    }
}

fn ips(list: &[&str]) -> Vec<IpAddr> {
    list.iter().map(|text| text.parse().unwrap()).collect()
}

fn held(list: &[&str]) -> Vec<Address> {
    ips(list)
        .into_iter()
        .map(|ip| Address {
            ip,
            link: "eth0".to_owned(),
            flaw: None,
        })
        .collect()
}

#[test]
fn behind_nat_the_outside_is_advertised_and_kept_and_the_inside_is_listened_on() {
    let mut rules = rules(&["10.0.1.0/24"], &["10.0.1.0/24"]);
    let [inside, outside] = ips(&["10.0.1.9", "203.0.113.7"])[..] else {
        unreachable!()
    };
    rules.external.insert(inside, outside);
    let node = held(&["10.0.1.3", "10.0.1.9"]);
    for registered in [inside, outside] {
        let placement = rules.select(&node, &[registered], &[]).unwrap();
        assert_eq!(placement.advertised, [outside]);
        assert_eq!(placement.listen, ips(&["10.0.1.3", "10.0.1.9"]));
    }
}

#[test]
fn subnet_lists_apply_in_order_with_one_address_for_each_entry() {
    let node = held(&[
        "127.0.0.1",
        "fd00::1",
        "192.0.2.1",
        "10.0.1.9",
        "10.0.1.3",
        "10.0.2.1",
        "169.254.0.1",
        "fe80::1",
    ]);
    let cases: [(&[&str], &[&str]); 7] = [
        (&[], &["10.0.1.3"]),
        (&["10.0.1.77/24"], &["10.0.1.3"]),
        (
            &["fd00::/8", "10.0.2.0/24", "172.16.0.0/12"],
            &["fd00::1", "10.0.2.1"],
        ),
        (&["10.0.0.0/8", "10.0.1.0/24"], &["10.0.1.3"]),
        (&["10.0.0.0/8", "!10.0.1.0/24"], &["10.0.2.1"]),
        (
            &["10.0.0.0/8", "!10.0.1.0/24", "10.0.1.9"],
            &["10.0.2.1", "10.0.1.9"],
        ),
        (&["!10.0.1.0/24", "10.0.0.0/8"], &["10.0.1.3"]),
    ];
    for (list, expected) in cases {
        assert_eq!(
            rules(list, &[]).select(&node, &[], &[]).unwrap().advertised,
            ips(expected),
            "{list:?}"
        );
    }
}

#[test]
fn listening_covers_every_match_at_start_and_grows_only_for_a_new_entry() {
    let rules = rules(&["10.0.1.0/24"], &["10.0.1.0/24", "10.0.2.0/24"]);
    let listen = |node: &[&str], listening: &[&str]| {
        rules
            .select(&held(node), &[], &ips(listening))
            .unwrap()
            .listen
    };
    assert_eq!(
        listen(&["10.0.1.3", "10.0.1.9"], &[]),
        ips(&["10.0.1.3", "10.0.1.9"])
    );
    assert_eq!(
        listen(&["10.0.1.3", "10.0.1.9"], &["10.0.1.3"]),
        ips(&["10.0.1.3"])
    );
    assert_eq!(
        listen(&["10.0.1.3", "10.0.2.1"], &["10.0.1.3"]),
        ips(&["10.0.1.3", "10.0.2.1"])
    );
}

#[test]
fn pod_addresses_are_not_the_nodes_and_a_long_explanation_is_cut() {
    let rules = AddressRules {
        kubernetes: vec!["10.244.0.0/16".parse().unwrap()],
        ..AddressRules::default()
    };
    let pods = (1..=20).map(|host| Address {
        ip: [10, 244, 0, host].into(),
        link: "cni0".to_owned(),
        flaw: None,
    });
    let message = rules
        .select(&pods.collect::<Vec<_>>(), &[], &[])
        .unwrap_err()
        .message;
    assert!(message.contains("10.244.0.1 on cni0 is in the pod or service subnet"));
    assert!(message.ends_with("and 4 more"));
}

fn any_ip() -> impl Strategy<Value = IpAddr> {
    (0..3u8, 0..8u8).prop_map(|(net, host)| IpAddr::from([10, 0, net, host]))
}

fn any_rules() -> impl Strategy<Value = Vec<SubnetRule>> {
    let rule = (
        any_ip(),
        prop::sample::select(vec![8, 24, 30, 32]),
        prop::bool::weighted(0.3),
    );
    vec(
        rule.prop_map(|(ip, prefix, excludes)| SubnetRule {
            subnet: IpNet::new(ip, prefix).unwrap(),
            excludes,
        }),
        1..5,
    )
}

fn any_addresses() -> impl Strategy<Value = Vec<Address>> {
    let flaw = prop::option::weighted(
        0.2,
        prop::sample::select(vec![Flaw::LinkDown, Flaw::Tentative, Flaw::Temporary]),
    );
    vec(
        (any_ip(), flaw).prop_map(|(ip, flaw)| Address {
            ip,
            link: String::new(),
            flaw,
        }),
        0..8,
    )
}

/// Talos's own procedure: build up one list, entry by entry.
fn talos_matches(rules: &[SubnetRule], node: &[Address], vip: IpAddr) -> Vec<IpAddr> {
    let usable: Vec<IpAddr> = node
        .iter()
        .filter(|address| address.flaw.is_none() && address.ip != vip)
        .map(|address| address.ip)
        .collect();

    let mut matches: Vec<IpAddr> = Vec::new();
    for rule in rules {
        if rule.excludes {
            matches.retain(|ip| !rule.subnet.contains(ip));
        } else {
            matches.extend(usable.iter().copied().filter(|ip| rule.subnet.contains(ip)));
        }
    }
    matches
}

proptest! {
    #![proptest_config(crate::random::seeded(1000))]

    #[test]
    fn only_what_talos_would_match_is_advertised_and_it_is_kept(
        advertised in any_rules(),
        node in any_addresses(),
        later in any_addresses(),
        vip in any_ip(),
    ) {
        let matches = talos_matches(&advertised, &node, vip);
        let rules = AddressRules {
            external: BTreeMap::new(),
            listen: advertised.clone(),
            advertised,
            vips: vec![vip],
            kubernetes: Vec::new(),
        };
        let chosen = rules.select(&node, &[], &[]);
        prop_assert_eq!(chosen.is_ok(), !matches.is_empty());

        if let Ok(chosen) = chosen {
            prop_assert!(chosen.advertised.iter().all(|ip| matches.contains(ip)));
            prop_assert!(chosen.advertised.iter().all(|ip| chosen.listen.contains(ip)));

            let entries = rules.advertised.iter().filter(|rule| !rule.excludes).count();
            prop_assert!(chosen.advertised.len() <= entries);

            let reversed: Vec<Address> = node.iter().rev().cloned().collect();
            prop_assert_eq!(&rules.select(&reversed, &[], &[]).unwrap(), &chosen);

            let more = [later, node].concat();
            let grown = rules.select(&more, &chosen.advertised, &chosen.listen).unwrap();
            prop_assert!(chosen.advertised.iter().all(|ip| grown.advertised.contains(ip)));
        }
    }
}
