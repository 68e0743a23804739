//! Each program's flags and environment, and the flags that a config may not set.

use std::collections::BTreeMap;

use crate::{
    config::{
        documents::Documents,
        extra_args,
        field::Field,
        problem::{Problem, shown},
    },
    model::{ExtraArgs, kubernetes::Program},
};

/// The flags that name quorumd's own files and servers. Talos denies most of them too.
const MANAGED: [&str; 24] = [
    "authentication-kubeconfig",
    "authorization-config",
    "authorization-kubeconfig",
    "client-ca-file",
    "cluster-signing-cert-file",
    "cluster-signing-key-file",
    "config",
    "encryption-provider-config",
    "etcd-cafile",
    "etcd-certfile",
    "etcd-keyfile",
    "etcd-servers",
    "kubeconfig",
    "kubelet-client-certificate",
    "kubelet-client-key",
    "proxy-client-cert-file",
    "proxy-client-key-file",
    "requestheader-client-ca-file",
    "root-ca-file",
    "service-account-key-file",
    "service-account-private-key-file",
    "service-account-signing-key-file",
    "tls-cert-file",
    "tls-private-key-file",
];

#[derive(PartialEq)]
pub struct ProgramSettings {
    /// The tag of the image that the config names.
    pub version: Option<String>,
    /// Those of `extraArgs`, and `secure-port` if the config gives that by a key of its own.
    pub flags: ExtraArgs,
    pub env: BTreeMap<String, String>,
}

/// The program's key under `cluster`, and the kind of its document.
fn names(program: Program) -> (&'static str, &'static str) {
    match program {
        Program::ApiServer => ("apiServer", "KubeAPIServerConfig"),
        Program::ControllerManager => ("controllerManager", "KubeControllerManagerConfig"),
        Program::Scheduler => ("scheduler", "KubeSchedulerConfig"),
    }
}

/// The document of the program if there is one, and otherwise its section under `cluster`.
pub fn section<'a>(documents: &Documents<'a>, program: Program) -> Result<Field<'a>, Problem> {
    let (key, kind) = names(program);
    match documents.single(kind)? {
        Some(document) => Ok(document.clone()),
        None => documents.main.get("cluster")?.get(key),
    }
}

pub fn read(documents: &Documents) -> Result<BTreeMap<Program, ProgramSettings>, Problem> {
    let cluster = documents.main.get("cluster")?;
    let mut programs = BTreeMap::new();
    for program in Program::ALL {
        let (key, kind) = names(program);
        let replaced =
            cluster
                .get(key)?
                .pick(["image", "extraArgs", "env", "certSANs", "config"])?;
        documents.in_place_of(kind, &replaced.each_ref())?;
        let section = section(documents, program)?;
        let mut settings = ProgramSettings {
            version: section.get("image")?.text()?.and_then(tag_of),
            flags: extra_args::read_with(&section.get("extraArgs")?, "a flag", denial)?,
            env: environment(&section.get("env")?)?,
        };

        if program == Program::ApiServer {
            add_port(documents, &cluster, &mut settings.flags)?;
        } else if !is_enabled(documents, program)? {
            continue;
        }
        programs.insert(program, settings);
    }
    Ok(programs)
}

fn is_enabled(documents: &Documents, program: Program) -> Result<bool, Problem> {
    let (key, kind) = names(program);
    let switches = documents.main.get("machine")?.get("controlPlane")?;
    let disabled = switches.get(key)?.get("disabled")?;
    Ok(match documents.in_place_of(kind, &[&disabled])? {
        Some(document) => document.get("enabled")?.flag()? != Some(false),
        None => disabled.flag()? != Some(true),
    })
}

pub fn is_managed(flag: &str) -> bool {
    MANAGED.contains(&flag)
}

fn denial(flag: &str, values: &[String]) -> Option<&'static str> {
    let is_port = |value: &String| value.parse::<u16>().is_ok_and(|port| port > 0);
    match flag {
        "version" | "help" | "write-config-to" => Some("the program would not serve"),
        "secure-port" if !values.iter().all(is_port) => {
            Some("it has to be a port, on which quorumd can ask whether the program is ready")
        }
        _ => is_managed(flag).then_some("quorumd sets it"),
    }
}

fn tag_of(image: &str) -> Option<String> {
    let (_, name) = image.rsplit_once('/').unwrap_or(("", image));
    let (_, tag) = name.split('@').next()?.split_once(':')?;
    Some(shown(tag))
}

fn environment(field: &Field) -> Result<BTreeMap<String, String>, Problem> {
    let mut variables = BTreeMap::new();
    for (name, value) in field.entries()? {
        let text = value.text()?.unwrap_or_default();
        if name.is_empty() || name.contains(['=', '\0']) || text.contains('\0') {
            return Err(value.problem("is not a variable that a program can be given"));
        }
        variables.insert(name.to_owned(), text.to_owned());
    }
    Ok(variables)
}

fn add_port(documents: &Documents, cluster: &Field, flags: &mut ExtraArgs) -> Result<(), Problem> {
    let legacy = cluster.get("controlPlane")?.get("localAPIServerPort")?;
    let field = match documents.in_place_of("KubeAPIServerConfig", &[&legacy])? {
        Some(document) => document.get("apiPort")?,
        None => legacy,
    };
    if !field.is_set() {
        return Ok(());
    }
    let port: u16 = field.parse_required("a port", |text| text.parse().ok())?;
    if port < 1024 {
        field.warn("kube-apiserver runs unprivileged, so it may not get a port below 1024");
    }
    if flags.contains_key("secure-port") {
        field.warn("skipped: the flag secure-port takes its place");
    } else {
        flags.insert("secure-port".to_owned(), vec![port.to_string()]);
    }
    Ok(())
}
