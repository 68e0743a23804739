//! A bond's options, which Talos's two forms, cloud-init, netplan and the kernel each spell in their
//! own way.

use std::net::Ipv4Addr;

use super::parts::number;
use crate::{
    config::{field::Field, problem::Problem, syntax},
    net::{BOND_MODES, Bond},
};

#[derive(Clone, Copy)]
enum Value {
    /// In the kernel's order, since it takes their numbers too.
    OneOf(&'static [&'static str]),
    Milliseconds,
    Number,
    Flag,
    Addresses,
}

const HASH_POLICIES: &[&str] = &["layer2", "layer3+4", "layer2+3", "encap2+3", "encap3+4"];

/// networkd's key, its kind of value, and the spellings as [`plain`] gives them.
#[rustfmt::skip]
const OPTIONS: [(&str, Value, &[&str]); 22] = [
    ("Mode", Value::OneOf(BOND_MODES), &["mode"]),
    ("TransmitHashPolicy", Value::OneOf(HASH_POLICIES), &["xmithashpolicy", "transmithashpolicy"]),
    ("LACPTransmitRate", Value::OneOf(&["slow", "fast"]), &["lacprate"]),
    ("AdSelect", Value::OneOf(&["stable", "bandwidth", "count"]), &["adselect"]),
    ("FailOverMACPolicy", Value::OneOf(&["none", "active", "follow"]), &["failovermac", "failovermacpolicy"]),
    ("PrimaryReselectPolicy", Value::OneOf(&["always", "better", "failure"]), &["primaryreselect", "primaryreselectpolicy"]),
    ("ARPValidate", Value::OneOf(&["none", "active", "backup", "all"]), &["arpvalidate"]),
    ("ARPAllTargets", Value::OneOf(&["any", "all"]), &["arpalltargets"]),
    ("ARPIPTargets", Value::Addresses, &["arpiptarget", "arpiptargets"]),
    ("ARPIntervalSec", Value::Milliseconds, &["arpinterval"]),
    ("ARPMissedMax", Value::Number, &["missedmax"]),
    ("MIIMonitorSec", Value::Milliseconds, &["miimon", "miimonitorinterval"]),
    ("UpDelaySec", Value::Milliseconds, &["updelay"]),
    ("DownDelaySec", Value::Milliseconds, &["downdelay"]),
    ("PeerNotifyDelaySec", Value::Milliseconds, &["peernotifdelay", "peernotifydelay"]),
    ("MinLinks", Value::Number, &["minlinks"]),
    ("ResendIGMP", Value::Number, &["resendigmp"]),
    ("PacketsPerSlave", Value::Number, &["packetsperslave"]),
    ("GratuitousARP", Value::Number, &["numpeernotif", "numgratarp", "gratuitousarp"]),
    ("AdActorSystemPriority", Value::Number, &["adactorsysprio"]),
    ("AdUserPortKey", Value::Number, &["aduserportkey"]),
    ("AllSlavesActive", Value::Flag, &["allslavesactive"]),
];

/// An option's name in lower case, without punctuation or a leading `bond`.
pub fn plain(name: &str) -> String {
    let name = name.to_ascii_lowercase().replace(['-', '_'], "");
    name.trim_start_matches("bond").to_owned()
}

/// Sets the option, and returns false if there is none of that name. A value that networkd lacks
/// draws a warning.
pub fn set_option(bond: &mut Bond, name: &str, field: &Field) -> bool {
    let name = plain(name);
    let is_meant = |(_, _, spellings): &&(_, _, &[&str])| spellings.contains(&name.as_str());
    let Some((key, kind, _)) = OPTIONS.iter().find(is_meant) else {
        return false;
    };
    let value = match read(*kind, field) {
        // In the wrong mode, a bond may carry nothing at all.
        value if *key == "Mode" => field.or_refuse(value),
        value => field.or_skip(value),
    };
    bond.options.extend(value.map(|value| (*key, value)));
    true
}

/// The kernel refuses to make a bond at all if one of its options does not fit the others. So such
/// options are taken out, with a warning at `field`.
pub fn drop_misfits(bond: &mut Bond, field: &Field) {
    let mode = bond.mode().to_owned();
    let has = |key| bond.options.contains_key(key);
    let balances_by_itself = ["802.3ad", "balance-tlb", "balance-alb"].contains(&&*mode);
    let monitors_by_arp = has("ARPIntervalSec")
        && has("ARPIPTargets")
        && !has("MIIMonitorSec")
        && !balances_by_itself;

    let mut misfits = Vec::new();
    bond.options.retain(|key, _| {
        let fits = match *key {
            _ if key.starts_with("ARP") => monitors_by_arp,
            _ if key.ends_with("DelaySec") => !monitors_by_arp,
            "AdActorSystemPriority" | "AdUserPortKey" => mode == "802.3ad",
            _ => true,
        };
        if !fits {
            misfits.push(*key);
        }
        fits
    });
    let has_primary = ["active-backup", "balance-tlb", "balance-alb"].contains(&&*mode);
    if !has_primary && bond.primary.take().is_some() {
        misfits.push("primary");
    }

    if !misfits.is_empty() {
        let monitor = if monitors_by_arp { "ARP" } else { "MII" };
        field.warn(format!(
            "skipped, since they do not fit a bond in mode {mode} with {monitor} monitoring: {}",
            misfits.join(", ")
        ));
    }
}

fn read(kind: Value, field: &Field) -> Result<Option<String>, Problem> {
    match kind {
        Value::OneOf(words) => field.parse(&format!("one of {}", words.join(", ")), |text| {
            let word = match text.parse::<usize>() {
                Ok(number) => words.get(number),
                Err(_) => words.iter().find(|word| word.eq_ignore_ascii_case(text)),
            };
            word.map(ToString::to_string)
        }),
        Value::Milliseconds => {
            let millis = field.parse("a number of milliseconds", milliseconds)?;
            let millis = millis.filter(|millis| *millis != 0);
            Ok(millis.map(|millis| format!("{millis}ms")))
        }
        Value::Number => Ok(number(field)?.map(|number| number.to_string())),
        Value::Flag => field.parse(syntax::FLAG, |text| {
            let is_set = syntax::flag(text).or_else(|| Some(text.parse::<u8>().ok()? != 0))?;
            Some(is_set.to_string())
        }),
        Value::Addresses => {
            let parse = |text: &str| text.parse::<Ipv4Addr>().ok();
            let addresses = field.parse_one_or_each("an IPv4 address", parse)?;
            let list = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(" ");
            Ok((!list.is_empty()).then_some(list))
        }
    }
}

/// netplan also takes a unit.
fn milliseconds(text: &str) -> Option<u32> {
    let with_unit = || {
        humantime::parse_duration(text)
            .ok()?
            .as_millis()
            .try_into()
            .ok()
    };
    text.parse().ok().or_else(with_unit)
}
