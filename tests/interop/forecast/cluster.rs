//! Seeded random clusters: interfaces, settings, firewalls and cut rails.
//!
//! Each has one network on which rankwire's own ports stay open, so the check always gets to judge.

use std::fmt::Write;
use std::net::SocketAddr;

use fastrand::Rng;
use rankwire_tests::{Host, Job, Lab, Program};

const NAMES: &[&str] =
    &["ib0", "ib1", "ibs2", "eth1", "eth10", "ens7", "docker0", "virbr0", "tailscale0", "cni0"];
const NCCL_VALUES: &[&str] = &[
    "eth",
    "eth0",
    "eth1",
    "=eth1",
    "=eth0,ib1",
    "ib",
    "ib0",
    "ib0,eth",
    "en,eth0",
    "^docker0",
    "^lo",
    "^lo,docker",
    "^=lo,ib0",
    "^ib,lo,docker,virbr",
    "lo",
    "e",
    "eth*",
    "\"eth0\"",
    "eth0, ib0",
    "eth0:1",
];
const GLOO_VALUES: &[&str] = &["eth0", "eth0", "eth", "ib0", "eth0,eth1", "lo"];
/// Matches a new connection to a port from the kernel.
const TO_KERNELS_PORT: &str = "tcp flags == syn tcp dport >= 32000";

pub(super) struct Cluster {
    pub(super) hosts: Vec<Host>,
    /// By host.
    variables: Vec<Vec<(&'static str, String)>>,
    /// The addresses of `eth0`, less the host's number.
    subnet: &'static str,
    /// Whether a fault closes only some ports of an address, which a probe of another would miss.
    pub(super) has_closed_ports: bool,
    /// What was done to it, for a test that fails.
    pub(super) story: String,
}

/// One NIC of each host that has it.
struct Network {
    name: &'static str,
    /// By host.
    addresses: Vec<Option<String>>,
    /// Whether the NICs are on one switch.
    is_joined: bool,
}

impl Cluster {
    pub(super) fn new(seed: u64, most_hosts: usize) -> Self {
        let (rng, lab) = (&mut Rng::with_seed(seed), Lab::new());
        let count = if rng.u8(..12) == 0 { 1 } else { rng.usize(2..=most_hosts) };
        let hosts: Vec<_> = (0..count).map(|n| lab.host(&format!("node{n}"))).collect();
        let variables = vec![Vec::new(); count];
        let (subnet, bits) = if rng.u8(..6) == 0 { ("fd00::", 64) } else { ("10.0.0.", 24) };
        let mut cluster =
            Self { hosts, variables, subnet, has_closed_ports: false, story: String::new() };

        let addresses = (1..=count).map(|last| Some(format!("{subnet}{last}/{bits}"))).collect();
        let mut networks = vec![Network { name: "eth0", addresses, is_joined: true }];
        let extra = rng.usize(..4);
        let names = rng.choose_multiple(NAMES, extra);
        networks
            .extend(names.into_iter().zip(1..).map(|(name, n)| Network::new(rng, name, n, count)));
        cluster.plug_in(rng, &lab, &networks);
        cluster.add_settings(rng, &networks);
        for _ in 0..[0, 0, 0, 1, 1, 2][rng.usize(..6)] {
            cluster.add_fault(rng, &networks);
        }
        cluster
    }

    /// `job`, with one rank on each host, under the cluster's variables.
    pub(super) fn configure(&self, job: Job) -> Job {
        let set = |program: Program, (name, value): &(&str, String)| program.env(name, value);
        job.map(|host, program| self.variables[host].iter().fold(program, set))
    }

    pub(super) fn preflight(&self, library: &str) -> Job {
        let root = SocketAddr::new(format!("{}1", self.subnet).parse().unwrap(), 20000);
        let words = format!("--for {library} --root {root} --bytes 8");
        let job = self.configure(Job::preflight(&self.hosts, 1, &words));
        job.env("RANKWIRE_IFNAME", "=eth0").env("RANKWIRE_PORT_RANGE", "20000-20100")
    }

    fn note(&mut self, text: impl std::fmt::Display) {
        let _ = writeln!(self.story, "{text}");
    }

    fn plug_in(&mut self, rng: &mut Rng, lab: &Lab, networks: &[Network]) {
        let switches: Vec<_> = networks.iter().map(|_| lab.switch()).collect();
        let mut order: Vec<_> = (0..networks.len()).collect();
        rng.shuffle(&mut order);
        let (order_differs, names_resolve) = (rng.u8(..4) == 0, rng.u8(..4));
        for (index, host) in self.hosts.clone().iter().enumerate() {
            if order_differs {
                rng.shuffle(&mut order);
            }
            for &n in &order {
                let Network { name, addresses, is_joined } = &networks[n];
                let Some(address) = &addresses[index] else { continue };
                let switch = if *is_joined { switches[n].clone() } else { lab.switch() };
                host.add_nic(name, &switch, &[address]);
                self.note(format_args!("node{index} {name} {address}, joined: {is_joined}"));
            }
            let mut names = "127.0.0.1 localhost\n".to_owned();
            if names_resolve == 0 {
                let _ = writeln!(names, "127.0.1.1 node{index}");
            }
            for other in (0..self.hosts.len()).filter(|&it| names_resolve > 0 || it != index) {
                let _ = writeln!(names, "{}{} node{other}", self.subnet, other + 1);
            }
            host.write("/etc/hosts", names);
        }
    }

    fn add_settings(&mut self, rng: &mut Rng, networks: &[Network]) {
        let mut settings = Vec::new();
        match rng.u8(..5) {
            0 | 1 => {}
            2 => settings
                .push(("NCCL_SOCKET_IFNAME", networks[rng.usize(..networks.len())].name.into())),
            _ => {
                settings.push(("NCCL_SOCKET_IFNAME", rng.choice(NCCL_VALUES).unwrap().to_string()))
            }
        }
        if rng.bool() {
            settings.push(("GLOO_SOCKET_IFNAME", rng.choice(GLOO_VALUES).unwrap().to_string()));
        }
        if rng.u8(..4) == 0 {
            let family = if self.subnet.contains(':') { "AF_INET6" } else { "AF_INET" };
            settings.push(("NCCL_SOCKET_FAMILY", family.into()));
        }
        if rng.u8(..12) == 0 {
            settings.push(("NCCL_NET", rng.choice(["Socket", "socket", "IB"]).unwrap().into()));
        }
        for (name, value) in settings {
            let (is_in_file, is_partial) = (rng.u8(..5) == 0, rng.u8(..8) == 0);
            let count = if is_partial { 1 } else { self.hosts.len() };
            self.note(format_args!("{name}={value} on {count} hosts, in nccl.conf: {is_in_file}"));
            for (host, variables) in self.hosts.iter().zip(&mut self.variables).take(count) {
                match is_in_file {
                    true => _ = host.sh(&format!("echo '{name}={value}' >>/etc/nccl.conf")),
                    false => variables.push((name, value.clone())),
                }
            }
        }
        if rng.u8(..6) == 0 {
            let address = networks[rng.usize(..networks.len())].addresses[0].as_deref();
            let root = match address.and_then(|address| address.split('/').next()) {
                Some(ip) if ip.contains(':') => format!("[{ip}]:33000"),
                Some(ip) if rng.u8(..3) > 0 => format!("{ip}:33000"),
                _ => "node0:33000".into(),
            };
            self.note(format_args!("NCCL_COMM_ID={root}"));
            for variables in &mut self.variables {
                variables.push(("NCCL_COMM_ID", root.clone()));
            }
        }
    }

    fn add_fault(&mut self, rng: &mut Rng, networks: &[Network]) {
        let (index, peer) = (rng.usize(..self.hosts.len()), rng.usize(..self.hosts.len()));
        let Network { name, addresses, .. } = &networks[rng.usize(..networks.len())];
        if addresses[index].is_none() {
            return;
        }
        let host = self.hosts[index].clone();
        let peers_ip = addresses[peer].as_deref().and_then(|address| address.split('/').next());
        // The kinds from 8 up would cut rankwire's own links too.
        let kind = rng.u8(..if *name == "eth0" { 8 } else { 14 });
        let rule = match kind {
            0 => format!("iifname {name} {TO_KERNELS_PORT} drop"),
            1 => format!("iifname {name} {TO_KERNELS_PORT} reject"),
            2 => format!("oifname {name} {TO_KERNELS_PORT} drop"),
            3 => match peers_ip {
                Some(ip) if ip.contains(':') => format!("ip6 saddr {ip} {TO_KERNELS_PORT} drop"),
                Some(ip) => format!("ip saddr {ip} {TO_KERNELS_PORT} drop"),
                None => return,
            },
            4 => format!("iifname lo {TO_KERNELS_PORT} reject with tcp reset"),
            5 => format!("iifname {name} tcp flags == syn tcp dport >= 45000 drop"),
            6 => format!("iifname {name} tcp flags == syn tcp dport 33000 drop"),
            7 => "tcp flags == syn tcp dport 32700-32767 reject with tcp reset".into(),
            8 => format!("iifname {name} meta length > 1200 drop"),
            _ => String::new(),
        };
        self.note(format_args!("node{index} {name} has fault {kind} {rule}"));
        self.has_closed_ports |= matches!(kind, 5..=7);
        match kind {
            2 => _ = host.filter("output", &rule),
            7 => {
                _ = host
                    .sysctl("net.ipv4.ip_local_port_range", "32700 33100")
                    .filter("input", &rule)
            }
            ..=8 => _ = host.filter("input", &rule),
            9..=11 => _ = host.nic(name).cut(),
            12 => _ = host.nic(name).unplug(),
            _ => _ = host.ip(&format!("link set {name} down")),
        }
    }
}

impl Network {
    fn new(rng: &mut Rng, name: &'static str, number: usize, hosts: usize) -> Self {
        let is_private = ["docker0", "virbr0"].contains(&name);
        let kind = if is_private { 0 } else { rng.u8(1..12) };
        let address = |last| match kind {
            0 => format!("172.1{number}.0.1/16"),
            1 => format!("10.{number}.{last}.1/24"),
            2 => format!("fd00:{number}::{last}/64"),
            3 => format!("fe80::{number}:{last}/64"),
            _ => format!("10.{number}.0.{last}/24"),
        };
        let lacking = if rng.u8(..6) == 0 { rng.usize(1..=hosts) } else { 0 };
        let addresses = (1..=hosts).map(|last| (last != lacking).then(|| address(last))).collect();
        Self { name, addresses, is_joined: !is_private && kind != 4 }
    }
}
