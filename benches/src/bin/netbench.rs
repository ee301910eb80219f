//! The net plugin beside the real NCCL's socket transport, between two hosts. Needs root, and no GPU.
//!
//! NCCL's own loader loads the plugin, and `benches/netbench/netbench.cc` calls it as NCCL's proxy
//! thread does. The plugin has no settings.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use rankwire_benches::{Cell, Report, Table, median, ratio};
use rankwire_tests::{Host, Lab, Program, built, cap_flows, peers, wait_until};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

#[derive(Parser)]
struct Options {
    /// How many runs to take the median of. Ports are random, so a run may have no slow flow.
    #[arg(long, default_value_t = 5)]
    runs: usize,
    /// Only the links whose title holds this, such as `clean`, `1000` or `slow`.
    #[arg(long, default_value = "")]
    link: String,
}

struct Link {
    title: &'static str,
    /// Mbit/s for each flow, and for one in eight.
    caps: Option<(u32, Option<u32>)>,
    seconds: f64,
    /// Each work, its peer, and how many times faster than that the plugin should be.
    rows: &'static [(Work, Transport, f64)],
}

#[derive(Clone, Copy)]
enum Work {
    Setup { comms: u32 },
    RoundTrip { bytes: u64 },
    Stream { bytes: u64, comms: u32 },
}

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Plugin,
    /// NCCL's default of one socket.
    Nccl,
    /// NCCL as it tunes itself on AWS: 2 threads of 8 sockets.
    TunedNccl,
    /// One polled socket, with no handshake and no header.
    BareTcp,
}

const LINKS: [Link; 3] = [
    Link {
        title: "A clean link",
        caps: None,
        seconds: 0.3,
        rows: &[
            (Work::Setup { comms: 64 }, Transport::Nccl, 1.0),
            (Work::RoundTrip { bytes: 8 }, Transport::Nccl, 0.8),
            (Work::RoundTrip { bytes: KIB }, Transport::Nccl, 1.3),
            (Work::RoundTrip { bytes: 8 * KIB }, Transport::Nccl, 1.3),
            (Work::RoundTrip { bytes: 64 * KIB }, Transport::Nccl, 1.0),
            (Work::Stream { bytes: 64 * KIB, comms: 2 }, Transport::Nccl, 1.15),
            (Work::Stream { bytes: 4 * MIB, comms: 2 }, Transport::Nccl, 0.95),
        ],
    },
    Link {
        title: "Each flow capped at 1000 Mbit/s",
        caps: Some((1000, None)),
        seconds: 1.0,
        rows: &[
            (Work::Stream { bytes: 512 * KIB, comms: 1 }, Transport::Nccl, 10.0),
            (Work::Stream { bytes: 64 * KIB, comms: 1 }, Transport::TunedNccl, 2.0),
        ],
    },
    Link {
        title: "Each flow capped at 500 Mbit/s, and one in eight slow, at 100",
        caps: Some((500, Some(100))),
        seconds: 1.0,
        rows: &[(Work::Stream { bytes: 4 * MIB, comms: 1 }, Transport::TunedNccl, 3.0)],
    },
];

fn main() {
    let options = Options::parse();
    peers::install(&["system", "nccl"]);
    let driver = built::compile("g++ -std=c++20 -O2", "benches/netbench/netbench.cc", "netbench");
    built::nccl_plugin();
    let mut report = Report::new("netbench");
    for link in LINKS.iter().filter(|link| link.title.contains(&options.link)) {
        report.add(Rig::new(driver.clone(), link).table(options.runs.max(1)));
    }
}

/// Two hosts on one cable. A switch would add the same cost to every transport, and flatten the ratios.
struct Rig<'a> {
    driver: PathBuf,
    link: &'a Link,
    hosts: [Host; 2],
}

impl<'a> Rig<'a> {
    fn new(driver: PathBuf, link: &'a Link) -> Self {
        let lab = Lab::new();
        let hosts = ["sender", "receiver"].map(|name| lab.host(name));
        let other = hosts[1].network_namespace();
        hosts[0].ip(&format!("link add eth0 type veth peer name eth0 netns {}", other.display()));
        for (last, host) in (1..).zip(&hosts) {
            host.ip(&format!("address add 10.77.0.{last}/24 dev eth0\nlink set eth0 up"));
        }
        for host in &hosts {
            wait_until("the link runs", || host.sh("ip link show eth0").contains("state UP"));
        }
        if let Some((mbit, slow_mbit)) = link.caps {
            cap_flows(&hosts[0], "eth0", mbit, slow_mbit);
        }
        Self { driver, link, hosts }
    }

    fn table(&self, runs: usize) -> Table {
        let headers = ["work", "peer", "its figure", "the plugin's", "times better", "bare TCP"];
        let mut table = Table::new(self.link.title, headers);
        for &(work, peer, target) in self.link.rows {
            let run =
                |_| [peer, Transport::Plugin, Transport::BareTcp].map(|it| self.time(it, work));
            let runs: Vec<_> = (0..runs).map(run).collect();
            let [theirs, ours, bare] = [0, 1, 2].map(|at| median(runs.iter().map(|run| run[at])));
            table.row([
                work.label().into(),
                if peer == Transport::Nccl { "NCCL" } else { "NCCL, 2 x 8 sockets" }.into(),
                work.figure(theirs),
                work.figure(ours),
                Cell::AtLeast(ratio(theirs, ours), target),
                Cell::Ratio(ratio(theirs, bare)),
            ]);
        }
        table
    }

    fn time(&self, transport: Transport, work: Work) -> Duration {
        let driver = Program::new(&self.driver).on(&self.hosts[0]).arg(peers::nccl_library());
        let driver = match transport {
            Transport::Plugin => driver.arg(built::nccl_plugin()),
            Transport::Nccl => driver.arg("nccl"),
            Transport::TunedNccl => driver
                .arg("nccl")
                .env("NCCL_SOCKET_NTHREADS", "2")
                .env("NCCL_NSOCKS_PERTHREAD", "8"),
            Transport::BareTcp => driver.arg("tcp"),
        };
        let driver = (driver.args(self.hosts.iter().map(Host::network_namespace)))
            .args([self.link.seconds.to_string(), work.argument()])
            .env("NCCL_SOCKET_IFNAME", "eth0")
            .env("NCCL_SOCKET_FAMILY", "AF_INET");
        // The driver keeps to a limit of its own.
        let outcome = driver.spawn().wait_within(Duration::MAX);
        let mut lines = outcome.assert_ok().stdout.lines();
        let seconds = lines.find_map(|line| line.strip_prefix("seconds ")?.parse().ok());
        Duration::from_secs_f64(seconds.expect("the driver prints its result"))
    }
}

impl Work {
    fn argument(self) -> String {
        match self {
            Self::Setup { comms } => format!("setup:0:{comms}"),
            Self::RoundTrip { bytes } => format!("pingpong:{bytes}:1"),
            Self::Stream { bytes, comms } => format!("stream:{bytes}:{comms}"),
        }
    }

    fn label(self) -> String {
        match self {
            Self::Setup { comms } => format!("setting up {comms} comms"),
            Self::RoundTrip { bytes } => format!("round trip, {}", Cell::Bytes(bytes)),
            Self::Stream { bytes, comms: 1 } => format!("stream, {}", Cell::Bytes(bytes)),
            Self::Stream { bytes, comms } => {
                format!("stream, {}, {comms} comms", Cell::Bytes(bytes))
            }
        }
    }

    /// A time, or for a stream the rate that the time of one message makes.
    fn figure(self, time: Duration) -> Cell {
        match self {
            Self::Stream { bytes, .. } => {
                format!("{:.2} Gbit/s", bytes as f64 * 8e-9 / time.as_secs_f64()).into()
            }
            _ => time.into(),
        }
    }
}
