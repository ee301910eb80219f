//! `rankwire check` against the real NCCL and Gloo, on random clusters.
//!
//! After a yes the library must start. After a no it must fail, or else a plain connection must fail
//! between two hosts, at an address that the library itself says that it listens on.

mod cluster;

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rankwire_tests::peers::{self, NcclInit};
use rankwire_tests::sim::seeds;
use rankwire_tests::{Host, Job, Process, Program};
use serde_json::Value;

use self::cluster::Cluster;

/// A library that has not started by then hangs.
const HANG: Duration = Duration::from_secs(60);
/// Past one resent SYN.
const CONNECT: Duration = Duration::from_millis(1500);
const GLOO_RANK: &str = "
import datetime, os, sys, torch, torch.distributed as dist
store, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group('gloo', f'file://{store}', datetime.timedelta(seconds=15), size, rank)
os.system('ss -Hltn')
dist.all_reduce(torch.ones(4096))
dist.barrier()
dist.destroy_process_group()
";

#[derive(Debug, Default)]
struct Tally {
    started: usize,
    failed: usize,
    with_broken_pair: usize,
    mended: usize,
}

/// A real library's ranks, one on each host of a cluster.
trait Library {
    const KEY: &str;

    /// Starts them, with these variables of each host over the cluster's.
    fn start(cluster: &Cluster, exports: &[Value]) -> Self;
    fn ranks(&mut self) -> &mut Vec<Process>;
    /// The addresses that a rank says that it listens on, such as `10.0.0.1` or `fe80::1%eth0`, once
    /// it has said them all.
    fn addresses(output: &str) -> Option<Vec<String>>;
}

struct Nccl(Vec<Process>, #[expect(dead_code, reason = "it owns the id's file")] NcclInit);
struct Gloo(Vec<Process>, #[expect(dead_code, reason = "it holds the store")] tempfile::TempDir);

#[test]
#[ignore = "needs root and NCCL"]
fn nccl_starts_where_the_check_says_so() {
    compare::<Nccl>(seeds(6), 4);
}

#[test]
#[ignore = "needs root and PyTorch"]
fn gloo_starts_where_the_check_says_so() {
    compare::<Gloo>(seeds(2), 2);
}

fn compare<L: Library>(seeds: std::ops::Range<u64>, most_hosts: usize) {
    let mut tally = Tally::default();
    for seed in seeds {
        let cluster = Cluster::new(seed, most_hosts);
        let first = &cluster.preflight(L::KEY).run()[0];
        let verdicts = &first.json()["verdicts"];
        let verdict = &verdicts[L::KEY];
        let context =
            format!("seed {seed}\n{}{}", cluster.story, verdict["message"].as_str().unwrap());
        assert!(verdicts["rankwire"]["ok"] == true, "{context}\n{first:?}");
        assert_eq!(first.status.success(), verdict["ok"] == true, "{context}");

        let mut library = L::start(&cluster, &[]);
        if verdict["ok"] == true {
            starts(library.ranks()).unwrap_or_else(|log| panic!("a false yes: {context}\n{log}"));
            tally.started += 1;
        } else if has_broken_pair::<L>(&cluster.hosts, library.ranks()) {
            tally.with_broken_pair += 1;
        } else {
            assert!(starts(library.ranks()).is_err(), "a false no: {context}");
            tally.failed += 1;
        }
        drop(library);

        if let Some(exports) = verdict["exports"].as_array().filter(|_| !cluster.has_closed_ports) {
            let started = starts(L::start(&cluster, exports).ranks());
            started.unwrap_or_else(|log| panic!("a false cure: {context}\n{log}"));
            tally.mended += 1;
        }
        println!("up to seed {seed}: {tally:?}");
    }
}

/// Waits until all ranks have succeeded. Otherwise it gives what they have printed.
fn starts(ranks: &mut Vec<Process>) -> Result<(), String> {
    let started = Instant::now();
    let log =
        |ranks: &[Process]| ranks.iter().map(|it| it.stdout() + &it.stderr()).collect::<String>();
    while !ranks.is_empty() {
        match ranks.iter().position(|rank| !rank.is_running()) {
            Some(ended) => {
                let outcome = ranks.remove(ended).wait();
                if !outcome.status.success() {
                    return Err(format!("{outcome:?}\n{}", log(ranks)));
                }
            }
            None if started.elapsed() > HANG => return Err(log(ranks)),
            None => sleep(Duration::from_millis(20)),
        }
    }
    Ok(())
}

/// Whether some host cannot connect to an address that the library has picked.
fn has_broken_pair<L: Library>(hosts: &[Host], ranks: &[Process]) -> bool {
    let started = Instant::now();
    let picked = |rank: &Process| L::addresses(&rank.stdout());
    let has_died = |rank: &Process| !rank.is_running() && picked(rank).is_none();
    while !ranks.iter().all(|rank| picked(rank).is_some()) {
        if ranks.iter().any(has_died) || started.elapsed() > HANG {
            return false;
        }
        sleep(Duration::from_millis(20));
    }
    hosts.iter().zip(ranks).any(|(owner, rank)| {
        picked(rank).unwrap().iter().any(|address| !is_reached_by_all(hosts, owner, address))
    })
}

/// Tries a port from the kernel, the two ends of its range, and the clusters' `NCCL_COMM_ID` port.
fn is_reached_by_all(hosts: &[Host], owner: &Host, address: &str) -> bool {
    let range = owner.read("/proc/sys/net/ipv4/ip_local_port_range");
    let ports = range.split_whitespace().map(|port| port.parse().unwrap()).chain([0, 33000]);
    let (ip, link) = address.split_once('%').unwrap_or((address, "lo"));
    let zone = owner.read(&format!("/sys/class/net/{link}/ifindex")).trim().parse().unwrap();
    let at = |port| match ip.parse().unwrap() {
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, zone).into(),
        ip => SocketAddr::new(ip, port),
    };
    let mut listeners = ports.filter_map(|port| owner.run(|| TcpListener::bind(at(port)).ok()));
    listeners.all(|listener| {
        listener.set_nonblocking(true).unwrap();
        hosts.iter().all(|host| host.run(|| exchanges_bytes(&listener).is_ok()))
    })
}

fn exchanges_bytes(listener: &TcpListener) -> std::io::Result<()> {
    let near = TcpStream::connect_timeout(&listener.local_addr()?, CONNECT)?;
    sleep(Duration::from_millis(5));
    let (far, _) = listener.accept()?;
    for (mut from, mut to) in [(&near, &far), (&far, &near)] {
        from.write_all(&[0; 4096])?;
        to.set_read_timeout(Some(CONNECT))?;
        to.read_exact(&mut [0; 4096])?;
    }
    Ok(())
}

fn spawn(cluster: &Cluster, job: Job, exports: &[Value]) -> Vec<Process> {
    let job = cluster.configure(job).map(|host, program| {
        let exports = exports.get(host).and_then(Value::as_object).into_iter().flatten();
        exports.fold(program, |program, (name, value)| program.env(name, value.as_str().unwrap()))
    });
    job.ranks.iter().map(Program::spawn).collect()
}

impl Library for Nccl {
    const KEY: &str = "nccl";

    fn start(cluster: &Cluster, exports: &[Value]) -> Self {
        let init = NcclInit::new();
        let job = init.job(&cluster.hosts, "").env("NCCL_DEBUG", "INFO");
        Self(spawn(cluster, job, exports), init)
    }

    fn ranks(&mut self) -> &mut Vec<Process> {
        &mut self.0
    }

    /// It logs `Bootstrap: Using eth0:10.0.0.1<0>`, and `NET/Socket : Using [0]eth0:10.0.0.1<0> [1]…`.
    fn addresses(output: &str) -> Option<Vec<String>> {
        let after = |start| output.lines().find_map(|line| Some(line.split_once(start)?.1));
        let lists = [after("Bootstrap: Using")?, after("NET/Socket : Using")?];
        let address = |word: &str| Some(word.split_once(':')?.1.split_once('<')?.0.to_owned());
        Some(lists.iter().flat_map(|list| list.split_whitespace()).filter_map(address).collect())
    }
}

impl Library for Gloo {
    const KEY: &str = "gloo";

    fn start(cluster: &Cluster, exports: &[Value]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let job = Job::new(&cluster.hosts, 1, |rank, nranks| {
            let python = Program::new(peers::path("python", "bin/python")).args(["-c", GLOO_RANK]);
            python.arg(folder.path().join("store")).words(&format!("{rank} {nranks}"))
        });
        Self(spawn(cluster, job, exports), folder)
    }

    fn ranks(&mut self) -> &mut Vec<Process> {
        &mut self.0
    }

    /// `ss` prints `LISTEN 0 4096 10.0.0.1:40001 …`, or `[fe80::1]%eth0:40001`.
    fn addresses(output: &str) -> Option<Vec<String>> {
        let address = |line: &str| {
            Some(line.split_whitespace().nth(3)?.rsplit_once(':')?.0.replace(['[', ']'], ""))
        };
        (!output.is_empty()).then(|| output.lines().filter_map(address).collect())
    }
}
