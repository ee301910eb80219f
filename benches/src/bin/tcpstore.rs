//! rankwire's store beside PyTorch's TCPStore, in the lab. benches/python/stores.py takes the times.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::socket::{Backlog, listen};
use rankwire::socket::{Events, Poller};
use rankwire_benches::{Cell, Report, Table, ratio};
use rankwire_tests::{JOB_KEY, Lab, built, peers, repository};
use serde_json::Value;

const HOSTS: usize = 32;
const CLIENTS: usize = 256;
const BARE_PORT: u16 = 29300;

fn main() {
    peers::install(&["system", "python"]);
    let lab = Lab::new();
    let hosts = lab.cluster(HOSTS);
    // TCPStore looks up the name of each address, and should not wait for DNS.
    let names =
        (0..HOSTS).map(|n| format!("10.0.0.{0} node{n}\n::ffff:10.0.0.{0} node{n}\n", n + 1));
    hosts[0].write("/etc/hosts", names.collect::<String>());
    let listener = hosts[0].run(|| bare_listener().expect("the bare barrier listens"));
    std::thread::spawn(move || {
        loop {
            bare_barrier(&listener).expect("the bare barrier works");
        }
    });
    let driver = hosts[0]
        .program(built::python())
        .arg(repository().join("benches/python/stores.py"))
        .args(["10.0.0.1", &BARE_PORT.to_string(), &CLIENTS.to_string()])
        .args(hosts.iter().map(|host| host.network_namespace()))
        .env("RANKWIRE_JOB_KEY", JOB_KEY);
    let outcome = driver.spawn().wait_within(Duration::from_secs(600));

    let headers = ["client on", "bytes", "called from", "TCPStore", "rankwire", "speed-up"];
    let mut pairs = Table::new("A set and a get", headers);
    let headers = ["through", "the server", "TCPStore", "rankwire", "speed-up", "bare TCP"];
    let title = format!("{CLIENTS} clients on {HOSTS} hosts connect and pass a barrier");
    let mut meetings = Table::new(&title, headers);
    for line in outcome.assert_ok().stdout.lines() {
        let row: Value = serde_json::from_str(line).expect("the driver prints JSON");
        let text = |name| Cell::from(row[name].as_str().expect("it is text"));
        let time = |kind| Duration::from_secs_f64(row[kind].as_f64().expect("it is seconds"));
        let (theirs, ours) = (time("TCPStore"), time("rankwire"));
        let times =
            |target| [theirs.into(), ours.into(), Cell::AtLeast(ratio(theirs, ours), target)];
        if row["case"] == "pair" {
            let bytes = Cell::Bytes(row["bytes"].as_u64().expect("it is a count"));
            pairs.row([text("where"), bytes, text("caller")].into_iter().chain(times(1.5)));
        } else {
            let cells = [text("through"), text("server")].into_iter().chain(times(2.0));
            meetings.row(cells.chain([time("bare").into()]));
        }
    }
    let mut report = Report::new("tcpstore");
    report.add(pairs);
    report.add(meetings);
}

fn bare_listener() -> std::io::Result<TcpListener> {
    let listener = TcpListener::bind(("10.0.0.1", BARE_PORT))?;
    // std's own backlog is shorter than the burst.
    listen(&listener, Backlog::MAXCONN)?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// Echoes each client's `h` at once, and its `b` once all have sent theirs.
fn bare_barrier(listener: &TcpListener) -> Result<(), Box<dyn std::error::Error>> {
    const LISTENER: u64 = CLIENTS as u64;
    let (poller, mut events) = (Poller::new()?, Events::with_capacity(CLIENTS));
    poller.watch(listener.as_fd(), LISTENER)?;
    let (mut clients, mut arrived) = (Vec::new(), 0);
    while arrived < CLIENTS {
        poller.wait(&mut events, None)?;
        for event in events.iter() {
            while event.key() == LISTENER {
                let (client, _) = match listener.accept() {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    accepted => accepted?,
                };
                poller.watch(client.as_fd(), clients.len() as u64)?;
                clients.push(client);
            }
            if let Some(mut client) = clients.get(event.key() as usize) {
                let mut request = [0];
                client.read_exact(&mut request)?;
                match &request {
                    b"h" => client.write_all(&request)?,
                    _ => arrived += 1,
                }
            }
        }
    }
    clients.iter().try_for_each(|mut client| client.write_all(b"b"))?;
    // Closing is not on the clock, so the clients go first.
    Ok(clients.iter().try_for_each(|mut client| client.read(&mut [0]).map(drop))?)
}
