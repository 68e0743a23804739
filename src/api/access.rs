//! Who may call what. A method that is not listed here cannot be called at all.

use std::net::IpAddr;

use tonic::metadata::MetadataMap;

use crate::pki::NODE_ROLE;

pub const ADMIN: &str = "os:admin";
pub const OPERATOR: &str = "os:operator";
pub const READER: &str = "os:reader";
pub const BACKUP: &str = "os:etcd:backup";
/// The roles that an operator's certificate may carry.
pub const GRANTABLE: [&str; 4] = [ADMIN, OPERATOR, READER, BACKUP];
/// Carries the first caller's roles on a forwarded call.
pub const FORWARDED_ROLES: &str = "talos-role";

/// A method's name on the wire, which may be one that another service has too.
macro_rules! name {
    ($name:ident) => {
        stringify!($name)
    };
    ($name:ident $wire:literal) => {
        $wire
    };
}

macro_rules! methods {
    ($($service:literal { $($($name:ident $(as $wire:literal)?),+ => $roles:expr;)+ })+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Method { $($($($name,)+)+)+ }

        impl Method {
            pub fn at(path: &str) -> Option<Method> {
                [$($($(Method::$name,)+)+)+].into_iter().find(|method| method.path() == path)
            }

            fn roles(self) -> &'static [&'static str] {
                match self { $($($(Method::$name)|+ => &$roles,)+)+ }
            }

            pub fn path(self) -> &'static str {
                match self { $($($(Method::$name => concat!("/", $service, "/", name!($name $($wire)?)),)+)+)+ }
            }
        }
    };
}

methods! {
    "quorumd.v1.Peer" {
        Describe => [NODE_ROLE];
    }
    "quorumd.v1.Agent" {
        Status => [ADMIN, OPERATOR, READER];
        Found as "Bootstrap", Leave, Recover => [ADMIN];
        GuardedReboot as "Reboot", Support => [ADMIN, OPERATOR];
        Snapshot, ListSnapshots => [ADMIN, OPERATOR, BACKUP];
    }
    "machine.MachineService" {
        Bootstrap, EtcdRecover, EtcdLeaveCluster, EtcdRemoveMemberByID, EtcdForfeitLeadership => [ADMIN];
        EtcdDowngradeValidate, EtcdDowngradeEnable, EtcdDowngradeCancel => [ADMIN];
        ApplyConfiguration, GenerateClientConfiguration, Reset, Read => [ADMIN];
        EtcdAlarmDisarm, EtcdDefragment, ServiceRestart, Reboot, Shutdown => [ADMIN, OPERATOR];
        EtcdSnapshot => [ADMIN, OPERATOR, BACKUP];
        Version, ServiceList, Logs, Events => [ADMIN, OPERATOR, READER];
        EtcdMemberList, EtcdStatus, EtcdAlarmList => [ADMIN, OPERATOR, READER, BACKUP];
    }
    "storage.StorageService" {
        Disks => [ADMIN, OPERATOR, READER];
    }
}

impl Method {
    pub fn is_talos(self) -> bool {
        !self.path().starts_with("/quorumd.")
    }

    pub fn is_stream(self) -> bool {
        matches!(
            self,
            Method::EtcdSnapshot | Method::Logs | Method::Events | Method::Read
        )
    }
}

/// What a connection has proved about whoever made it.
#[derive(Clone, Debug)]
pub struct Caller {
    /// `None` without a certificate, which only maintenance mode lets in.
    pub roles: Option<Vec<String>>,
    /// The address of this node that it connected to.
    pub reached: Option<IpAddr>,
}

impl Caller {
    pub fn is_node(&self) -> bool {
        self.roles.iter().flatten().any(|role| role == NODE_ROLE)
    }

    /// A node that forwards a call acts with its caller's roles and no others. Nobody else's word for them counts.
    pub fn acting_for(mut self, metadata: &MetadataMap) -> Caller {
        if self.is_node() && metadata.contains_key(FORWARDED_ROLES) {
            let claimed = metadata
                .get_all(FORWARDED_ROLES)
                .iter()
                .filter_map(|role| role.to_str().ok());
            self.roles = Some(
                claimed
                    .filter(|role| GRANTABLE.contains(role))
                    .map(str::to_owned)
                    .collect(),
            );
        }
        self
    }

    /// The error says what it would take.
    pub fn may_call(&self, method: Method, in_maintenance: bool) -> Result<(), String> {
        let is_allowed = match &self.roles {
            Some(roles) => roles
                .iter()
                .any(|role| method.roles().contains(&role.as_str())),
            None => {
                in_maintenance
                    && matches!(
                        method,
                        Method::Version | Method::Disks | Method::ApplyConfiguration
                    )
            }
        };
        if is_allowed {
            Ok(())
        } else {
            Err(format!(
                "this needs a certificate with the role {}",
                method.roles().join(" or ")
            ))
        }
    }
}
