//! Reads whole configs, most of them edits of the checked-in examples.

use std::{sync::LazyLock, time::SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};
use proptest::prelude::*;
use x509_parser::der_parser::parse_der;

use super::*;
use crate::pki::{Algorithm, PemPair, new_ca};

static MACHINE_CA: LazyLock<PemPair> =
    LazyLock::new(|| new_ca("test", Algorithm::Ed25519, SystemTime::now()).unwrap());
static ETCD_CA: LazyLock<PemPair> =
    LazyLock::new(|| new_ca("test", Algorithm::P256, SystemTime::now()).unwrap());

pub fn with_cas(text: &str) -> String {
    let encode = |pem: &str| BASE64_STANDARD.encode(pem);
    text.replace("MACHINE_CA_CERTIFICATE", &encode(&MACHINE_CA.certificate))
        .replace("MACHINE_CA_KEY", &encode(&MACHINE_CA.key))
        .replace("ETCD_CA_CERTIFICATE", &encode(&ETCD_CA.certificate))
        .replace("ETCD_CA_KEY", &encode(&ETCD_CA.key))
}

pub const EXAMPLE: &str = include_str!("../../machine-config/automatic.yaml");

pub fn parse(text: &str) -> Result<Config, Problem> {
    // The copy for bug reports and the hash are blanked, so that two spellings compare equal.
    Config::parse(with_cas(text).as_bytes()).map(|config| Config {
        text: Default::default(),
        redacted: String::new(),
        hash: Default::default(),
        ..config
    })
}

pub fn edited(from: &str, to: &str) -> String {
    assert!(EXAMPLE.contains(from), "{from}");
    EXAMPLE.replacen(from, to, 1)
}

#[test]
fn every_example_is_valid_once_it_has_cas_and_holds_none() {
    let files =
        crate::disk::entries(concat!(env!("CARGO_MANIFEST_DIR"), "/machine-config").as_ref())
            .unwrap();
    for path in files
        .iter()
        .filter(|path| path.extension().unwrap() == "yaml")
    {
        let text = std::fs::read_to_string(path).unwrap();
        assert_eq!(parse(&text).unwrap().warnings, []);
        assert_eq!(
            Config::parse(text.as_bytes()).unwrap_err().key,
            "machine.ca.crt"
        );
    }
    let config = parse(include_str!("../../machine-config/dns.yaml")).unwrap();
    assert_eq!(config.quorum.size, Some(5));
    assert_eq!(config.quorum.discovery.srv_domain(), Some("example.org"));
    assert_eq!(
        config.addresses.vips,
        [std::net::IpAddr::from([10, 0, 1, 10])]
    );
    assert_eq!(config.extra_args["quota-backend-bytes"], ["8589934592"]);
}

#[test]
fn the_spelling_of_a_stream_does_not_matter() {
    let (main, ours) = EXAMPLE.split_once("---\n").unwrap();
    let merged = edited(
        "machine:\n  type: controlplane",
        "debug: &base {type: worker, token: &z 1}\npersist: &cp {type: controlplane}\nmachine:\n  <<: [*cp, *base]",
    );
    let spellings = [
        EXAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}{EXAMPLE}"),
        format!(
            "{ours}---\n# nothing\n---\n{main}---\napiVersion: v1alpha1\nkind: OOMConfig\n...\n"
        ),
        edited("    advertisedSubnets:\n", "    advertisedSubnets: &nets\n")
            .replace("---", "    listenSubnets: *nets\n---"),
        merged,
    ];
    for text in spellings {
        assert_eq!(parse(&text), parse(EXAMPLE), "{text}");
    }
}

#[test]
fn the_hash_follows_the_content_and_not_the_spelling() {
    let hash = |text: &str| Config::parse(with_cas(text).as_bytes()).unwrap().hash;
    let with = |more: &str| hash(&format!("{EXAMPLE}{more}"));
    assert_eq!(
        hash(&format!(
            "# managed elsewhere\n{}",
            EXAMPLE.replace('\n', "\r\n")
        )),
        hash(EXAMPLE)
    );
    assert_eq!(
        with("upkeep: {disarm: true, defragment: true}"),
        with("upkeep:\n  defragment: true\n  disarm: 'true'")
    );
    assert_ne!(with("rollout: {soak: 2s}"), with("rollout: {soak: 3s}"));
}

#[test]
fn an_error_names_its_line_key_and_cause() {
    let extra = |flag: &str| format!("    extraArgs: {{{flag}}} #!\n    advertisedSubnets:");
    let cases = [
        (
            "replaceAfter: 5m",
            "replaceAftr: 5m #!",
            "replaceAftr",
            "did you mean replaceAfter?",
        ),
        (
            "replaceAfter: 5m",
            "replaceAfter: 300 #!",
            "replaceAfter",
            "not a duration",
        ),
        (
            "replaceAfter: 5m",
            "certificates: {lifetime: 9s} #!",
            "certificates.lifetime",
            "at least 10s",
        ),
        ("replaceAfter: 5m", "size: 5 #!", "", "given twice"),
        ("size: 3", "size:\u{a0}3: 4: 5 #!", "", "no-break space"),
        ("size: 3", "size: 0 #!", "size", "from 1 to 99"),
        ("size: 3", "size: [3] #!", "size", "single value"),
        ("size: 3", "size: 3: 4 #!", "", "not valid YAML"),
        (
            "10.0.1.13]",
            "10.0.1.300] #!",
            "discovery.static[2]",
            "10.0.1.300",
        ),
        (
            "10.0.1.13]",
            "169.254.169.254] #!",
            "discovery.static[2]",
            "a node's IP address",
        ),
        (
            "- 10.0.1.0/24",
            "- 10.0.1.0/33 #!",
            "cluster.etcd.advertisedSubnets[0]",
            "10.0.1.0/33",
        ),
        (
            "    advertisedSubnets:",
            "    subnet: 10.0.0.0/8 #!\n    advertisedSubnets:",
            "cluster.etcd.subnet",
            "together",
        ),
        (
            "    advertisedSubnets:",
            "    listenSubnets: ['!10.0.0.1'] #!\n    advertisedSubnets:",
            "cluster.etcd.listenSubnets",
            "only !",
        ),
        (
            "    advertisedSubnets:",
            &extra("data-dir: /x"),
            "cluster.etcd.extraArgs.data-dir",
            "quorumd sets it",
        ),
        (
            "    advertisedSubnets:",
            &extra("strict-reconfig-check: false"),
            "cluster.etcd.extraArgs.strict-reconfig-check",
            "quorum",
        ),
        (
            "    advertisedSubnets:",
            &extra("-data-dir: /x"),
            "cluster.etcd.extraArgs.-data-dir",
            "without dashes",
        ),
        (
            "    advertisedSubnets:",
            &extra("name=x: y"),
            "cluster.etcd.extraArgs.name=x",
            "not the name",
        ),
        (
            "type: controlplane",
            "type: worker #!",
            "machine.type",
            "controlplane",
        ),
        (
            "    ca:\n      crt: ETCD",
            "    ca: #!\n      crt: MACHINE",
            "cluster.etcd.ca",
            "does not belong",
        ),
        (
            "key: ETCD_CA_KEY",
            "key: '%%' #!",
            "cluster.etcd.ca.key",
            "not base64",
        ),
        (
            "---\napiVersion: v1alpha1\nkind: QuorumConfig",
            "kind: QuorumConfig #!",
            "kind",
            "put a --- line",
        ),
    ];
    for (from, to, key, cause) in cases {
        let text = edited(from, to);
        let problem = parse(&text).unwrap_err();
        let marked = text.lines().position(|line| line.ends_with("#!")).unwrap();
        assert_eq!(
            (problem.line, &*problem.key),
            (Some(marked + 1), key),
            "{problem}"
        );
        assert!(problem.cause.contains(cause), "{problem}");
    }
    assert!(
        parse(&edited("size: 3", ""))
            .unwrap_err()
            .cause
            .contains("needs size")
    );
}

#[test]
fn embedded_settings_have_the_files_own_line_numbers_and_stand_alone() {
    let text = include_str!("../../machine-config/dns.yaml");
    let line = text
        .lines()
        .position(|line| line.contains("lifetime:"))
        .unwrap()
        + 1;
    assert_eq!(
        parse(&text.replace("lifetime:", "lifetim:"))
            .unwrap_err()
            .line,
        Some(line)
    );
    assert!(
        parse(&format!("{text}---\nkind: QuorumConfig\n"))
            .unwrap_err()
            .cause
            .contains("given twice")
    );
}

#[test]
fn skipped_settings_that_matter_are_named() {
    let cases = [
        (edited("type: controlplane", "type: init"), "machine.type"),
        (
            edited("    advertisedSubnets:", "    advertisedSubnet:"),
            "did you mean advertisedSubnets?",
        ),
        (
            edited(
                "    advertisedSubnets:",
                "    image: x\n    advertisedSubnets:",
            ),
            "cluster.etcd.image",
        ),
        (
            edited(
                "machine:\n",
                "machine:\n  systemDiskEncryption: {state: {}}\n",
            ),
            "disk encryption",
        ),
        (
            format!("{EXAMPLE}---\nkind: VolumeConfig\nencryption: {{provider: luks2}}"),
            "disk encryption",
        ),
        (
            format!("{EXAMPLE}---\nkind: NetworkLinkIngressConfig"),
            "firewall",
        ),
        (format!("{EXAMPLE}---\nkind: FutureConfig"), "does not know"),
        (
            edited(
                "machine:\n",
                "machine:\n  certSANs: ['', 'lb.example.org:6443']\n",
            ),
            "certSANs[1]",
        ),
        (
            format!("{EXAMPLE}---\nkind: HostnameConfig\nhostname: '101'"),
            "hostname: skipped",
        ),
        (
            edited("kind: QuorumConfig", "kind: QuorumConfg"),
            "did you mean QuorumConfig?",
        ),
        (
            EXAMPLE.split_once("---").unwrap().0.to_owned(),
            "no discovery",
        ),
    ];
    for (text, named) in cases {
        let warnings = parse(&text).unwrap().warnings;
        assert!(
            warnings
                .iter()
                .any(|warning| warning.to_string().contains(named)),
            "{named}: {warnings:?}"
        );
    }
}

#[test]
fn settings_are_read_from_both_their_old_and_new_places() {
    let legacy = edited(
        "cluster:\n",
        "  network:
    hostname: cp1.example.org
    interfaces: [{interface: eth0, vip: {ip: 10.0.1.9}, vlans: [{vlanId: 4, vip: {ip: 10.0.1.8}}]}]
cluster:
  ca: {crt: ETCD_CA_CERTIFICATE, key: ETCD_CA_KEY}
  clusterName: x
  controlPlane: {endpoint: 'https://[fd00::1]:6443'}
  network: {podSubnets: [10.244.0.0/16], serviceSubnets: [10.96.0.0/12]}\n",
    );
    let documents = [
        "HostnameConfig\nhostname: cp1.example.org\nauto: off",
        "Layer2VIPConfig\nname: 10.0.1.9\nlink: eth0",
        "HCloudVIPConfig\nname: 10.0.1.8\nlink: eth0",
        &format!(
            "KubeAPIServerCAConfig\nissuingCA: {{cert: {:?}, key: {:?}}}",
            ETCD_CA.certificate, ETCD_CA.key
        ),
        "KubeClusterConfig\nclusterName: x\nendpoint: https://[fd00::1]:6443",
        "KubeNetworkConfig\npodSubnets: [10.244.0.0/16]\nserviceSubnets: [10.96.0.0/12]",
    ];
    let mut modern = EXAMPLE.to_owned();
    for document in documents {
        modern += &format!("---\napiVersion: v1alpha1\nkind: {document}\n");
    }
    let config = parse(&modern).unwrap();
    // Only the old form has to describe a link to give it a VIP.
    assert_eq!(
        Config {
            network: config.network.clone(),
            ..parse(&legacy).unwrap()
        },
        config
    );
    assert!(config.kubernetes_ca.is_some());
    assert_eq!(config.addresses.vips.len(), 2);
    assert_eq!(config.addresses.kubernetes.len(), 2);
    assert_eq!(config.hostname.unwrap(), "cp1.example.org");
    assert_eq!(config.control_plane.unwrap().port, 6443);

    let old_form = parse(&edited("advertisedSubnets:\n      -", "subnet:"))
        .unwrap()
        .addresses;
    assert_eq!(old_form.advertised.len(), 1);
    assert_eq!(old_form.listen.len(), 0);
}

#[test]
fn the_disk_is_read_from_talos_1_14s_document_or_its_selector_is_named() {
    let install = |selector: &str| {
        let document = format!("provisioning: {{diskSelector: {{match: '{selector}'}}}}");
        let text = format!("{EXAMPLE}---\nkind: UnattendedInstallConfig\n{document}");
        parse(&text).unwrap().install
    };
    let by_path = Install {
        disk: Some("/dev/sda".to_owned()),
        ..Install::default()
    };
    assert_eq!(install(r#"disk.dev_path == "/dev/sda""#), by_path);

    let other = install(r#"disk.dev_path == "/dev/sda" && disk.rotational"#);
    assert_eq!(other.disk, None);
    assert!(other.unread_selector.unwrap().contains("disk.rotational"));
}

#[test]
fn a_proxys_password_is_not_shown_wherever_it_is_typed() {
    let url = "http://user:hush@proxy:3128";
    for env in [
        format!("{{'https_proxy={url}': ''}}"),
        format!("{{https_proxy: '{url}'}}"),
    ] {
        let text = with_cas(&edited("machine:\n", &format!("machine:\n  env: {env}\n")));
        let config = Config::parse(text.as_bytes()).unwrap();
        assert!(!format!("{config:?}").contains("hush"), "{env}");
    }
}

#[test]
fn static_addresses_without_a_name_server_draw_advice() {
    let advice = |more: &str| {
        let network = format!(
            "machine:\n  network: {{interfaces: [{{interface: eth0, addresses: [10.0.1.11/24]}}], {more}}}\n"
        );
        let config = parse(&edited("machine:\n", &network)).unwrap();
        config.warnings_for_any_machine()
    };
    assert!(advice("")[0].cause.contains("no nameservers"));
    assert_eq!(advice("nameservers: [10.0.0.2]"), []);
}

#[test]
fn a_cluster_name_is_read_as_typed_or_warned_of() {
    let named = |name: &str| {
        let text = edited("cluster:\n", &format!("cluster:\n  clusterName: {name}\n"));
        parse(&text).unwrap()
    };
    for (typed, name) in [
        ("prod", Some("prod")),
        ("' prod '", Some("prod")),
        ("2024", Some("2024")),
        ("''", None),
    ] {
        let config = named(typed);
        assert_eq!(config.cluster_name.as_deref(), name, "{typed}");
        assert_eq!(config.warnings, [], "{typed}");
    }
    for unusable in ["[prod]", &"x".repeat(254)] {
        let config = named(unusable);
        assert_eq!(config.cluster_name, None);
        assert_eq!(config.warnings[0].key, "cluster.clusterName");
    }
}

#[test]
fn keys_are_read_under_the_labels_of_talos_and_kubeadm() {
    let kinds = [
        (&rcgen::PKCS_ECDSA_P256_SHA256, "EC PRIVATE KEY", true),
        (&rcgen::PKCS_RSA_SHA256, "RSA PRIVATE KEY", true),
        (&rcgen::PKCS_ED25519, "ED25519 PRIVATE KEY", false),
    ];
    for (algorithm, label, is_unwrapped) in kinds {
        let key = rcgen::KeyPair::generate_for(algorithm).unwrap();
        let mut params = rcgen::CertificateParams::default();
        let leaf = params.self_signed(&key).unwrap().pem();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let pkcs8 = key.serialize_der();
        let inner = parse_der(&pkcs8).unwrap().1.as_sequence().unwrap()[2]
            .as_slice()
            .unwrap()
            .to_vec();
        let labelled = pem::encode(&pem::Pem::new(
            label,
            if is_unwrapped { inner } else { pkcs8.clone() },
        ));
        Authority::from_pem(
            params.self_signed(&key).unwrap().pem().as_bytes(),
            labelled.as_bytes(),
        )
        .unwrap();
        assert!(
            Authority::from_pem(leaf.as_bytes(), labelled.as_bytes())
                .unwrap_err()
                .to_string()
                .contains("not a CA")
        );
    }
}

#[test]
fn oversized_input_and_bombs_are_refused() {
    let laughs = (1..40).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)
    });
    let cases = [
        ("#".repeat(MAX_BYTES + 1), "4 MiB"),
        (laughs, "aliases are expanded"),
        (
            format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a, ".repeat(200)),
            "aliases are expanded",
        ),
        ("- ".repeat(100_000), "deep"),
        ("a: &a [*a]".to_owned(), "alias"),
        (format!("{EXAMPLE}\0"), "NUL"),
        (String::new(), "no document"),
    ];
    for (text, cause) in cases {
        assert!(parse(&text).unwrap_err().cause.contains(cause), "{cause}");
    }
    assert!(
        Config::read(Path::new("/dev/zero"))
            .unwrap_err()
            .cause
            .contains("4 MiB")
    );
}

proptest! {
    #![proptest_config(crate::random::seeded(1500))]

    /// Cuts, inserts and moves text, keys included. The result is a config or an error, and no
    /// message shows a key.
    #[test]
    fn a_mangled_config_never_panics_or_shows_a_key(
        at in any::<prop::sample::Index>(), cut in 0..40usize,
        inserted in r#"[-:&*!|>\[\]{},'"\n #a1\x{1b}é]{0,4}|ETCD_CA_KEY|\nETCD_CA_KEY: |\*ETCD_CA_KEY|!ETCD_CA_KEY!x "#,
    ) {
        let text: String = EXAMPLE
            .lines()
            .filter(|line| !line.trim().starts_with('#'))
            .map(|line| format!("{line}\n"))
            .collect();
        let start = at.index(text.len());
        let end = (start + cut).min(text.len());
        let mangled = format!("{}{inserted}{}", &text[..start], &text[end..]);

        let said = match parse(&mangled) {
            Ok(config) => format!("{config:?}").replace('\n', ""),
            Err(problem) => problem.to_string(),
        };
        let key = BASE64_STANDARD.encode(&ETCD_CA.key);
        prop_assert!(!said.contains(&key[60..76]) && !said.contains(char::is_control), "{}", said);
    }
}
