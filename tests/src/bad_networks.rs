//! Networks on which PyTorch and NCCL fail by themselves.

use crate::{Host, Lab};

/// Two hosts, `node0` and `node1`, that reach each other as 192.0.2.1 and 192.0.2.2.
///
/// Gloo listens where its host's own name points, and NCCL on the first interface that it likes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadNetwork {
    /// Each host's own name means 127.0.1.1, as on Debian and Ubuntu.
    LoopbackNames,
    /// Both have docker0 at 172.17.0.1, and that is where their names point.
    SameDocker0,
    /// The link is `eno1` on one host and `ens7` on the other, where `eno1` leads nowhere. So no
    /// one name will do. Their own names do not resolve.
    DifferentNames,
    /// Both have an addressed `ib0` that carries nothing, and that is where their names point.
    DeadInfiniBand,
}

impl BadNetwork {
    /// Every one of them.
    pub const ALL: [Self; 4] =
        [Self::LoopbackNames, Self::SameDocker0, Self::DifferentNames, Self::DeadInfiniBand];

    /// Makes the two hosts.
    pub fn build(self, lab: &Lab) -> [Host; 2] {
        let link = lab.switch();
        [0, 1].map(|index| {
            let (host, last) = (lab.host(&format!("node{index}")), index + 1);
            let dead_end = |nic, ip: &str| host.add_nic(nic, &lab.switch(), &[&format!("{ip}/24")]);
            let own_address = match self {
                Self::LoopbackNames => Some("127.0.1.1".to_owned()),
                Self::SameDocker0 => {
                    // A bridge has a carrier only while a container is plugged into it.
                    dead_end("docker0", "172.17.0.1");
                    Some("172.17.0.1".to_owned())
                }
                Self::DifferentNames => {
                    if index == 1 {
                        dead_end("eno1", "198.51.100.2");
                    }
                    None
                }
                Self::DeadInfiniBand => {
                    dead_end("ib0", &format!("10.9.0.{last}"));
                    Some(format!("10.9.0.{last}"))
                }
            };
            host.add_nic(self.working_nic(index), &link, &[&format!("192.0.2.{last}/24")]);
            let own = own_address.map(|ip| format!("{ip} node{index}\n")).unwrap_or_default();
            let other = format!("192.0.2.{} node{}\n", 2 - index, 1 - index);
            host.write("/etc/hosts", format!("127.0.0.1 localhost\n{own}{other}"));
            host
        })
    }

    /// The interface by which host 0 or 1 reaches the other.
    pub fn working_nic(self, host: usize) -> &'static str {
        if self == Self::DifferentNames { ["eno1", "ens7"][host] } else { "eth0" }
    }
}
