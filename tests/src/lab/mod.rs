//! Hosts, switches and routers on the real kernel, in private namespaces. Needs root.
//!
//! The namespaces have no names and no link to the machine's own network. They last only while
//! this process holds them, so labs never meet, and a test that is killed leaves nothing behind.

mod host;
mod namespaces;
mod nic;
mod reaper;

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::sync::Arc;

use nix::sched::CloneFlags;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub use host::Host;
pub(crate) use namespaces::on_new_thread;
pub use nic::{Nic, Switch};
use reaper::Reaper;

/// A network of its own. Every process in it is killed once it and its hosts are dropped.
pub struct Lab {
    reaper: Arc<Reaper>,
    switch: Switch,
}

impl Lab {
    /// An empty lab. The calling thread loses the machine's network for good: a group dials from
    /// whichever thread calls it, and a call made outside its host must not reach a real address.
    #[expect(clippy::new_without_default, reason = "it starts a process, and needs root")]
    pub fn new() -> Lab {
        // Each host and each process takes a few descriptors.
        let (_, hard) =
            getrlimit(Resource::RLIMIT_NOFILE).expect("the descriptor limit is readable");
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
            .expect("the soft limit may rise to the hard one");
        namespaces::unshare(CloneFlags::CLONE_NEWNET);
        let reaper = Arc::new(Reaper::start());
        Lab { switch: Switch::new(&reaper), reaper }
    }

    /// A host with only a loopback interface. Names may repeat.
    pub fn host(&self, name: &str) -> Host {
        Host::new(&self.reaper, name)
    }

    /// A host that forwards IPv4 and IPv6 between its NICs.
    pub fn router(&self, name: &str) -> Host {
        let router = self.host(name);
        router.sysctl("net.ipv4.ip_forward", "1").sysctl("net.ipv6.conf.all.forwarding", "1");
        router
    }

    /// A new switch, connected to nothing.
    pub fn switch(&self) -> Switch {
        Switch::new(&self.reaper)
    }

    /// The switch that [`Lab::cluster`] plugs its hosts into.
    pub fn cluster_switch(&self) -> &Switch {
        &self.switch
    }

    /// Hosts `node0`, `node1`... whose `eth0` is 10.0.0.1/16, 10.0.0.2/16..., and who know each other's names.
    pub fn cluster(&self, count: usize) -> Vec<Host> {
        self.cluster_at(count, 16, |number| Ipv4Addr::from_bits(0x0a00_0000 + number).to_string())
    }

    /// As [`Lab::cluster`], with IPv6 only: fd00::1/64, fd00::2/64...
    pub fn cluster_v6(&self, count: usize) -> Vec<Host> {
        self.cluster_at(count, 64, |number| format!("fd00::{number:x}"))
    }

    /// Gives each of `hosts` the NIC `ibN` at 10.1N.0.1/16, 10.1N.0.2/16..., on a new switch.
    pub fn add_rail(&self, hosts: &[Host], n: u8) -> Switch {
        let switch = self.switch();
        for (host, number) in hosts.iter().zip(1..) {
            let address = Ipv4Addr::from_bits(u32::from_be_bytes([10, 10 + n, 0, 0]) + number);
            host.add_nic(&format!("ib{n}"), &switch, &[&format!("{address}/16")]);
        }
        switch
    }

    fn cluster_at(&self, count: usize, prefix: u8, address: impl Fn(u32) -> String) -> Vec<Host> {
        let nodes: Vec<_> = (1..)
            .take(count)
            .map(|number| (format!("node{}", number - 1), address(number)))
            .collect();
        let mut names = host::LOCALHOST.to_owned();
        for (name, address) in &nodes {
            let _ = writeln!(names, "{address} {name}");
        }
        let add = |(name, address): &(String, String)| {
            let host = self.host(name);
            host.write("/etc/hosts", &names).add_nic(
                "eth0",
                &self.switch,
                &[&format!("{address}/{prefix}")],
            );
            host
        };
        nodes.iter().map(add).collect()
    }
}
