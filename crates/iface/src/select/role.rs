//! What an interface is for, which decides how likely other hosts are to reach it.

use crate::{Host, Interface, Kind};

/// Names that container runtimes, Kubernetes network plugins and hypervisors give their devices.
/// Their addresses are private to a host, and often the same on every host.
const CONTAINER_PREFIXES: &[&str] = &[
    "docker",
    "virbr",
    "cni",
    "flannel",
    "cali",
    "cilium",
    "lxc",
    "lxd",
    "incusbr",
    "podman",
    "kube-",
    "nodelocaldns",
    "weave",
    "vboxnet",
    "vmnet",
    "tunl",
    "vxlan.calico",
];

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    InfiniBand,
    /// The NIC of the default route.
    Uplink,
    Nic,
    /// It may lead to other hosts, but nothing says so: a tunnel, or a bridge with no NIC in it.
    Virtual,
    Container,
}

/// Gives the role of any interface of one host.
pub(crate) struct Roles {
    default_route: Option<u32>,
    /// The bridges and bonds that have a NIC as a port, sorted.
    with_nic: Vec<u32>,
}

impl Roles {
    pub(crate) fn of(host: &Host) -> Self {
        let nics = host.interfaces.iter().filter(|interface| interface.kind == Kind::Ethernet);
        let mut with_nic: Vec<_> = nics.filter_map(|interface| interface.master).collect();
        with_nic.sort_unstable();
        Self { default_route: host.default_route, with_nic }
    }

    pub(crate) fn role(&self, interface: &Interface) -> Role {
        let name = interface.name.as_str();
        match interface.kind {
            _ if interface.kind == Kind::InfiniBand || name.starts_with("ib") => Role::InfiniBand,
            // A VPN often takes the default route, and is still no way to a cluster's other hosts.
            Kind::Tunnel if !is_container_name(name) => Role::Virtual,
            Kind::Loopback => Role::Virtual,
            _ if self.default_route == Some(interface.index) => Role::Uplink,
            _ if self.with_nic.binary_search(&interface.index).is_ok() => Role::Nic,
            _ if is_container_name(name) => Role::Container,
            Kind::Bridge => Role::Virtual,
            _ if name.starts_with("veth") => Role::Virtual,
            _ => Role::Nic,
        }
    }
}

fn is_container_name(name: &str) -> bool {
    // Docker names a user's network after its id. "br-ex" and "br-lan" are real uplinks.
    let is_id = |id: &str| id.len() == 12 && id.bytes().all(|b| b.is_ascii_hexdigit());
    CONTAINER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.strip_prefix("br-").is_some_and(is_id)
}
