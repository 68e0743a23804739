//! Holds the reader to the table: each key has the treatment that the manual gives it.

use serde_json::{Value, json};

use super::table::{Key, Treatment};
use crate::config::{
    Config, Problem,
    tests::{EXAMPLE, edited, parse, with_cas},
    yaml,
};

const LINK: &str = "{up: false, mtu: 1400, multicast: true, \
    addresses: [{address: 10.0.1.11/24, routePriority: 5}], \
    routes: [{destination: 10.9.0.0/16, gateway: 10.0.1.1, source: 10.0.1.11, metric: 5, mtu: 1300, table: 7}]}";
const BOND_OPTIONS: &str = "{xmitHashPolicy: layer3+4, lacpRate: fast, miimon: 50, updelay: 100, \
    downdelay: 100, minLinks: 1, primaryReselect: better, failOverMac: active, adSelect: count, \
    adActorSysPrio: 7, adUserPortKey: 7, numPeerNotif: 2, packetsPerSlave: 2, allSlavesActive: 1}";
const ARP_OPTIONS: &str = "{primary: eth1, arpInterval: 100, arpValidate: all, arpAllTargets: all}";

const PROGRAM: &str = "{image: 'program:v1.34.3', extraArgs: {v: 2}, env: {GOGC: 50}}";

/// A config, as its documents.
type Sample = Vec<Value>;

fn samples() -> Vec<Sample> {
    let text = include_str!("../../../tests/config/honoured.yaml")
        .replace("LINK", LINK)
        .replace("PROGRAM", PROGRAM)
        .replace("BOND_OPTIONS", BOND_OPTIONS)
        .replace("ARP_OPTIONS", ARP_OPTIONS);
    let documents = |text: &str| {
        let nodes = yaml::parse(&with_cas(text), 0).unwrap();
        nodes.iter().map(yaml::Node::content).collect()
    };
    text.split("# . . .\n").map(documents).collect()
}

fn read(sample: &Sample) -> Result<Config, Problem> {
    let documents = Vec::from_iter(sample.iter().map(Value::to_string));
    parse(&documents.join("\n---\n"))
}

/// Every row that holds with or without Kubernetes, with the samples that it is tried on.
fn cases() -> Vec<(Vec<&'static str>, Treatment, Vec<Sample>)> {
    let (plain, samples) = (rows(false), samples());
    let (without, with) = samples.split_at(2);
    let more = rows(true).into_iter().filter(|row| !plain.contains(row));
    let mut cases = Vec::from_iter(more.map(|(path, treatment)| (path, treatment, with.to_vec())));
    cases.extend(
        plain
            .into_iter()
            .map(|(path, treatment)| (path, treatment, without.to_vec())),
    );
    cases
}

/// Every row of the table, with its key's path.
fn rows(with_kubernetes: bool) -> Vec<(Vec<&'static str>, Treatment)> {
    let table = Key::table(with_kubernetes);
    let mut rows = Vec::new();
    let mut pending = vec![(Vec::new(), &table)];
    while let Some((path, key)) = pending.pop() {
        rows.extend(key.treatment.map(|treatment| (path.clone(), treatment)));
        for (name, child) in &key.children {
            pending.push(([&path[..], &[*name]].concat(), child));
        }
    }
    rows
}

/// The value at a path, which is added as null if the sample lacks it. Of several documents or
/// items, the one that has most of the path counts.
fn place<'s>(sample: &'s mut Sample, path: &[&str]) -> &'s mut Value {
    let [kind, keys @ ..] = path else {
        unreachable!()
    };
    if !super::is_kind(kind) {
        return place_in(&mut sample[0], path);
    }
    sample.push(json!({"kind": kind}));
    let of_kind = |document: &Value| document["kind"] == *kind;
    let holder = sample
        .iter()
        .position(|document| of_kind(document) && has(document, keys));
    let index = holder.or(sample.iter().position(of_kind)).unwrap();
    // The new document is needed only if there was none of its kind.
    sample.truncate((sample.len() - 1).max(index + 1));
    place_in(&mut sample[index], keys)
}

fn place_in<'v>(value: &'v mut Value, path: &[&str]) -> &'v mut Value {
    let [key, rest @ ..] = path else {
        return value;
    };
    if let Some(items) = value.as_array() {
        let with = |path: &[&str]| items.iter().position(|item| has(item, path));
        let index = with(path).or_else(|| with(&[key]));
        return place_in(&mut value[index.unwrap_or(0)], path);
    }
    place_in(&mut value[key], rest)
}

fn has(value: &Value, path: &[&str]) -> bool {
    !place_in(&mut value.clone(), path).is_null()
}

#[test]
fn each_honoured_key_makes_a_difference_and_draws_no_warning() {
    for sample in samples() {
        let warnings = read(&sample).unwrap().warnings;
        assert!(
            warnings.iter().all(|warning| warning.key == "duidRaw"),
            "{warnings:?}"
        );
    }
    for (path, treatment, samples) in cases() {
        if treatment != Treatment::Honoured || path == ["QuorumConfig"] {
            continue;
        }
        let mut holders = samples.into_iter();
        let sample = holders.find(|sample| !place(&mut sample.clone(), &path).is_null());
        let sample = sample.unwrap_or_else(|| panic!("honoured.yaml lacks {path:?}"));

        let mut changed = sample.clone();
        let value = place(&mut changed, &path);
        // These are at their defaults, as they have to be beside the other keys.
        *value = match path[..] {
            [.., "physical"]
            | [
                "KubeControllerManagerConfig" | "KubeSchedulerConfig",
                "enabled",
            ] => json!(false),
            ["machine", "controlPlane", ..] => json!(true),
            [.., "auto"] => json!("stable"),
            _ => Value::Null,
        };
        assert_ne!(read(&changed), read(&sample), "{path:?}");
    }
}

#[test]
fn each_other_key_is_warned_of_or_refused_or_changes_nothing() {
    for (path, treatment, mut samples) in cases() {
        // The sample in the form that the path belongs to.
        let sample = samples.swap_remove(usize::from(super::is_kind(path[0])));
        let before = read(&sample).unwrap();
        let with = |value: &str| {
            let mut sample = sample.clone();
            let target = place(&mut sample, &path);
            match path[..] {
                [_kind] if target.is_object() => target["name"] = value.into(),
                _ => *target = value.into(),
            }
            read(&sample)
        };
        let name = path[path.len() - 1];
        let is_named = |config: Config| {
            let mut warnings = config.warnings.iter();
            warnings.any(|warning| warning.to_string().contains(name))
        };
        match treatment {
            Treatment::Honoured => {}
            Treatment::Warned => assert!(is_named(with("7").unwrap()), "{path:?}"),
            Treatment::WarnedUnless(value) => {
                assert!(is_named(with("7").unwrap()), "{path:?}");
                assert_eq!(with(value).unwrap(), before, "{path:?}");
            }
            Treatment::Refused => assert!(with("7").unwrap_err().cause.contains(name)),
            Treatment::NoConcern => assert_eq!(with("7").unwrap(), before, "{path:?}"),
        }
    }
}

#[test]
fn a_key_at_the_wrong_depth_is_told_where_it_belongs() {
    let subnets = "    advertisedSubnets:";
    let cases = [
        (
            edited(subnets, "  advertisedSubnets:"),
            "cluster.etcd.advertisedSubnets",
        ),
        (
            edited(subnets, "advertisedSubnets:"),
            "cluster.etcd.advertisedSubnets",
        ),
        (
            edited(subnets, "      advertisedSubnets:"),
            "cluster.etcd.advertisedSubnets",
        ),
        (
            edited(
                "machine:\n",
                "machine:\n  kubelet: {nodeIP: {listenSubnets: [10.0.0.0/8]}}\n",
            ),
            "cluster.etcd.listenSubnets",
        ),
        (
            edited(
                "machine:\n",
                "machine:\n  kubelet: {network: {hostname: a}}\n",
            ),
            "machine.network",
        ),
        (
            edited(
                "machine:\n",
                "machine:\n  kubelet: {interfaces: [{interface: eth0}]}\n",
            ),
            "machine.network.interfaces",
        ),
        (
            edited("machine:\n", "machine:\n  nameservers: [10.0.0.2]\n"),
            "machine.network.nameservers",
        ),
        (
            edited("cluster:\n", "cluster:\n  extraArgs: {a: b}\n"),
            "cluster.etcd.extraArgs",
        ),
        (
            edited("cluster:\n", "cluster:\n  proxy: {clusterName: a}\n"),
            "cluster.clusterName",
        ),
    ];
    for (text, home) in cases {
        let warnings = parse(&text).unwrap().warnings;
        let advice = format!("it belongs at {home},");
        assert!(
            warnings.len() == 1 && warnings[0].cause.contains(&advice),
            "{warnings:?}"
        );
    }
}

#[test]
fn what_talos_itself_writes_draws_no_warning() {
    let machine = "machine:
  nodeLabels: {type: metal, network: fast}
  network: {kubespan: {enabled: false}, interfaces: [{interface: eth0, dummy: false, mtu: 1400}]}
  sysctls: {}
";
    let documents =
        "---\n{kind: KubeAPIServerConfig, image: a}\n---\n{kind: DHCPv6Config, name: eth0}";
    let config = parse(&(edited("machine:\n", machine) + documents)).unwrap();
    assert_eq!(config.warnings, []);
    assert_eq!(config.network.links[0].1.mtu, Some(1400));
}

#[test]
fn a_flood_of_unknown_keys_gives_a_bounded_number_of_warnings() {
    let keys: String = (0..50_000)
        .map(|number| format!("  k{number}: 1\n"))
        .collect();
    let config = parse(&edited("machine:\n", &format!("machine:\n{keys}"))).unwrap();
    assert_eq!(config.warnings.len(), 101);
}

#[test]
fn a_config_that_an_earlier_release_took_still_opens_with_a_warning() {
    let alias = "---\n{kind: LinkAliasConfig, name: fast, selector: {match: link.speed_megabits > 1000}}\n\
                 ---\n{kind: LinkConfig, name: fast, mtu: 9000}";
    for (text, cause) in [
        (EXAMPLE.to_owned() + alias, "the link fast cannot be found"),
        (
            edited("machine:\n", "machine:\n  env: {http_proxy: 'ftp://a'}\n"),
            "not a proxy's URL",
        ),
        (
            edited(
                "machine:\n",
                "machine:\n  network: {extraHostEntries: [{ip: a}]}\n",
            ),
            "not an IP",
        ),
    ] {
        assert!(parse(&text).unwrap_err().cause.contains(cause));
        let kept = Config::parse_kept(with_cas(&text).as_bytes()).unwrap();
        assert!(kept.warnings[0].cause.contains(cause));
    }
}
