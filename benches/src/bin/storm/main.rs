//! A connect storm: one process opens all its connections to one listener on another host at once.
//!
//! The rival is bare TCP that exchanges three messages of the handshake's sizes. Each storm has
//! fresh hosts and processes, and lasts from the first connect until the listener has admitted all.

mod bare;
mod ours;

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use clap::{Parser, ValueEnum};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rankwire_benches::{Cell, Report, Table, ratio, sample_in_turn};
use rankwire_tests::{Host, Lab};

const ADDRESS: ([u8; 4], u16) = ([10, 0, 0, 1], 7000);
/// Deep enough for the whole storm, so that bare TCP never sits out a SYN retransmit.
const ROOMY: u32 = 65535;

#[derive(Parser)]
struct Args {
    /// Connections in a storm
    #[arg(long, default_value_t = 10_000)]
    dials: usize,
    /// Storms of each kind
    #[arg(long, default_value_t = 5)]
    runs: usize,
    #[arg(long, hide = true)]
    role: Option<Role>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    BareListener,
    BareDialler,
    Listener,
    Dialler,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Args::parse();
    match args.role {
        Some(role) => play(role, args.dials),
        None => {
            compare(&args);
            Ok(())
        }
    }
}

fn compare(args: &Args) {
    let storm = |roles, somaxconn| move || storm(roles, somaxconn, args.dials);
    let ours = ["listener", "dialler"];
    let [bare, roomy, usual, tight] = sample_in_turn(
        args.runs,
        [
            &mut storm(["bare-listener", "bare-dialler"], ROOMY),
            &mut storm(ours, ROOMY),
            &mut storm(ours, 4096),
            &mut storm(ours, 128),
        ],
    );
    let title = format!("A storm of {} dials at one listener", args.dials);
    let mut table = Table::new(title, ["case", "somaxconn", "time", "against", "cost"]);
    let rows = [
        ("bare TCP", ROOMY, bare, "", Cell::Empty),
        ("rankwire", ROOMY, roomy, "bare TCP", Cell::AtMost(ratio(roomy, bare), 1.5)),
        ("rankwire", 4096, usual, "bare TCP", Cell::AtMost(ratio(usual, bare), 1.5)),
        ("rankwire", 128, tight, "rankwire, 65535", Cell::AtMost(ratio(tight, roomy), 3.0)),
    ];
    for (case, somaxconn, time, against, cost) in rows {
        table.row([case.into(), Cell::Count(somaxconn.into()), time.into(), against.into(), cost]);
    }
    Report::new("storm").add(table);
}

fn storm([listener, dialler]: [&str; 2], somaxconn: u32, dials: usize) -> Duration {
    let hosts = Lab::new().cluster(2);
    hosts[0].sysctl("net.core.somaxconn", &somaxconn.to_string());
    let start = |host: &Host, role| {
        let this = std::env::current_exe().expect("this program has a path");
        host.program(this).words(&format!("--role {role} --dials {dials}")).spawn()
    };
    let listener = start(&hosts[0], listener);
    listener.wait_for_line("listening");
    let dialler = start(&hosts[1], dialler);
    let stamp = |line: String| {
        let nanos = line.rsplit(' ').next().and_then(|nanos| nanos.parse().ok());
        Duration::from_nanos(nanos.expect("a line ends in its time"))
    };
    stamp(listener.wait_for_line("finished")) - stamp(dialler.wait_for_line("started"))
}

fn play(role: Role, dials: usize) -> Result<(), Box<dyn std::error::Error>> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    let address = SocketAddr::from(ADDRESS);
    match role {
        Role::BareListener => bare::listen(address, dials)?,
        Role::BareDialler => bare::dial(address, dials)?,
        Role::Listener => ours::listen(address, dials)?,
        Role::Dialler => ours::dial(address, dials)?,
    }
    Ok(())
}

fn announce(what: &str) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    println!("{what} {}", now.as_nanos());
}

/// Keeps every connection open until the lab ends this process, so that no closing is timed.
fn finish() -> ! {
    announce("finished");
    loop {
        std::thread::park();
    }
}
