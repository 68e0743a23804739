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
    let owned = |(flag, values): &(&str, &[&str])| {
        (
            flag.to_string(),
            values.iter().map(|it| it.to_string()).collect(),
        )
    };
    let placement = &Placement {
        advertised: vec!["fd00::1".parse().unwrap()],
        listen: Vec::new(),
    };
    let (data, pki, extra_args) = (
        Path::new("/data"),
        Path::new("/pki"),
        &extra.iter().map(owned).collect(),
    );
    Invocation {
        release: Release::v3(minor),
        node: NodeId(1),
        name,
        data,
        pki,
        ca_file: "ca.crt",
        extra_args,
        placement,
        start,
    }
    .arguments()
}

fn values<'a>(arguments: &'a [String], flag: &str) -> Vec<&'a str> {
    arguments
        .iter()
        .filter_map(|it| it.strip_prefix("--")?.strip_prefix(flag)?.strip_prefix('='))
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
        !values(&arguments(minor, "cp1", &Start::Resume, &[]).unwrap(), flag).is_empty()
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
    let members = vec![member(
        1,
        "",
        vec![Url("https://a:2380,x=https://b:2380".to_owned())],
    )];
    let result = arguments(
        5,
        "cp1",
        &Start::Join {
            member: MemberId(1),
            members,
        },
        &[],
    );
    assert!(matches!(result, Err(FlagError::UnsafeUrl(_))));
}

proptest! {
    #![proptest_config(crate::random::seeded(500))]

    /// Parsed the way etcd parses it, the flag gives back every member, whatever the others are called.
    #[test]
    fn the_initial_cluster_holds_every_member_once(
        shapes in vec(("cp1|[a-z=, ]{0,6}|0000000000000002", 1..3u8), 1..8), own in any::<prop::sample::Index>(),
        name in "cp1|0000000000000002",
    ) {
        let urls = |id: u8, count: u8| Url::peers(&Vec::from_iter((0..count).map(|net| IpAddr::from([10, 0, net, id]))));
        let members: Vec<Member> = shapes.iter().zip(1u8..).map(|((name, n), id)| member(id.into(), name, urls(id, *n))).collect();
        let own = own.get(&members).clone();
        let arguments = arguments(5, &name, &Start::Join { member: own.id, members: members.clone() }, &[]).unwrap();

        let mut parsed = BTreeMap::<&str, Vec<Url>>::new();
        for (name, url) in values(&arguments, "initial-cluster")[0].split(',').map(|it| it.split_once('=').unwrap()) {
            parsed.entry(name).or_default().push(Url(url.to_owned()));
        }
        prop_assert_eq!(&parsed[&*name], &own.peer_urls);
        let advertised = values(&arguments, "initial-advertise-peer-urls")[0].split(',').map(|url| Url(url.to_owned()));
        prop_assert_eq!(Vec::from_iter(advertised), own.peer_urls);
        prop_assert_eq!(parsed.len(), members.len());
        prop_assert!(members.iter().all(|member| parsed.values().any(|urls| *urls == member.peer_urls)));
    }
}
