//! The command line for each release and each way to start.

use std::collections::BTreeMap;

use proptest::{collection::vec, prelude::*};

use super::*;
use crate::model::{Member, MemberId};

fn arguments(
    minor: u32,
    name: &str,
    start: &Start,
    extra: &[(&str, &[&str])],
) -> Result<Vec<String>, FlagError> {
    let mut extra_args = ExtraArgs::new();
    for (flag, values) in extra {
        let values = values.iter().map(|value| value.to_string()).collect();
        extra_args.insert(flag.to_string(), values);
    }
    let placement = Placement {
        advertised: vec!["fd00::1".parse().unwrap()],
        listen: Vec::new(),
    };
    Invocation {
        release: Release::v3(minor),
        node: NodeId(1),
        name,
        data: Path::new("/data"),
        pki: Path::new("/pki"),
        ca_file: "ca.crt",
        extra_args: &extra_args,
        placement: &placement,
        start,
    }
    .arguments()
}

fn values<'a>(arguments: &'a [String], flag: &str) -> Vec<&'a str> {
    let prefix = format!("--{flag}=");
    arguments
        .iter()
        .filter_map(|argument| argument.strip_prefix(prefix.as_str()))
        .collect()
}

fn member(id: u64, name: &str, peer_urls: Vec<Url>) -> Member {
    Member {
        id: MemberId(id),
        name: name.to_owned(),
        peer_urls,
        client_urls: Vec::new(),
        learner: false,
    }
}

#[test]
fn each_release_gets_only_flags_that_it_has() {
    let has = |minor, flag| {
        let arguments = arguments(minor, "cp1", &Start::Resume, &[]).unwrap();
        !values(&arguments, flag).is_empty()
    };
    let by_release = |flag| [4, 5, 6, 7].map(|minor| has(minor, flag));
    assert_eq!(
        by_release("experimental-initial-corrupt-check"),
        [true, true, false, false]
    );
    assert_eq!(
        by_release("experimental-compact-hash-check-enabled"),
        [false, true, false, false]
    );
    assert_eq!(
        by_release("experimental-watch-progress-notify-interval"),
        [true, true, false, false]
    );
    assert_eq!(
        by_release("watch-progress-notify-interval"),
        [false, false, true, true]
    );
    assert_eq!(by_release("feature-gates"), [false, false, true, true]);
}

#[test]
fn extra_args_override_repeat_and_stay_values() {
    let extra: [(&str, &[&str]); 3] = [
        ("feature-gates", &["A=true"]),
        ("watch-progress-notify-interval", &["1s"]),
        ("cors", &["a --name=x", "b"]),
    ];
    let arguments = arguments(6, "cp1", &Start::Resume, &extra).unwrap();
    assert_eq!(
        values(&arguments, "feature-gates"),
        ["InitialCorruptCheck=true,CompactHashCheck=true,A=true"]
    );
    assert_eq!(values(&arguments, "watch-progress-notify-interval"), ["1s"]);
    assert_eq!(values(&arguments, "cors"), ["a --name=x", "b"]);
    assert_eq!(values(&arguments, "name"), ["cp1"]);
    assert_eq!(
        values(&arguments, "advertise-client-urls"),
        ["https://[fd00::1]:2379"]
    );
    assert_eq!(values(&arguments, "initial-cluster-state"), ["existing"]);
}

#[test]
fn a_url_that_could_add_an_entry_is_refused() {
    let url = Url("https://a:2380,x=https://b:2380".to_owned());
    let start = Start::Join {
        member: MemberId(1),
        members: vec![member(1, "", vec![url])],
    };
    let result = arguments(5, "cp1", &start, &[]);
    assert!(matches!(result, Err(FlagError::UnsafeUrl(_))));
}

/// Members numbered from 1, each with the given name and number of peer URLs.
fn members_of(shapes: &[(String, u8)]) -> Vec<Member> {
    let mut members = Vec::new();
    for ((name, url_count), id) in shapes.iter().zip(1u8..) {
        let addresses: Vec<IpAddr> = (0..*url_count)
            .map(|net| IpAddr::from([10, 0, net, id]))
            .collect();
        members.push(member(id.into(), name, Url::peers(&addresses)));
    }
    members
}

/// Reads `--initial-cluster` the way etcd does.
fn parse_initial_cluster(value: &str) -> BTreeMap<&str, Vec<Url>> {
    let mut parsed = BTreeMap::<&str, Vec<Url>>::new();
    for entry in value.split(',') {
        let (name, url) = entry.split_once('=').unwrap();
        parsed.entry(name).or_default().push(Url(url.to_owned()));
    }
    parsed
}

proptest! {
    #![proptest_config(crate::random::seeded(500))]

    /// The flag gives back every member, whatever the others are called.
    #[test]
    fn the_initial_cluster_holds_every_member_once(
        shapes in vec(("cp1|[a-z=, ]{0,6}|0000000000000002", 1..3u8), 1..8),
        own in any::<prop::sample::Index>(),
        name in "cp1|0000000000000002",
    ) {
        let members = members_of(&shapes);
        let own = own.get(&members).clone();
        let start = Start::Join { member: own.id, members: members.clone() };
        let arguments = arguments(5, &name, &start, &[]).unwrap();

        let parsed = parse_initial_cluster(values(&arguments, "initial-cluster")[0]);
        prop_assert_eq!(&parsed[&*name], &own.peer_urls);
        prop_assert_eq!(parsed.len(), members.len());
        for member in &members {
            prop_assert!(parsed.values().any(|urls| *urls == member.peer_urls));
        }

        let advertised: Vec<Url> = values(&arguments, "initial-advertise-peer-urls")[0]
            .split(',')
            .map(|url| Url(url.to_owned()))
            .collect();
        prop_assert_eq!(advertised, own.peer_urls);
    }
}
