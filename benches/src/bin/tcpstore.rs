//! rankwire's store beside PyTorch's TCPStore, in the lab. benches/python/stores.py takes the times.

use std::time::Duration;

use rankwire_benches::{Cell, Report, Table, ratio};
use rankwire_tests::{JOB_KEY, Lab, built, peers, repository};
use serde_json::Value;

const HOSTS: usize = 32;

fn main() {
    peers::install(&["system", "python"]);
    let lab = Lab::new();
    let hosts = lab.cluster(HOSTS);
    // TCPStore looks up the name of each address, and should not wait for DNS.
    let names =
        (0..HOSTS).map(|n| format!("10.0.0.{0} node{n}\n::ffff:10.0.0.{0} node{n}\n", n + 1));
    hosts[0].write("/etc/hosts", names.collect::<String>());
    let driver = hosts[0]
        .program(built::python())
        .arg(repository().join("benches/python/stores.py"))
        .arg("10.0.0.1")
        .args(hosts.iter().map(|host| host.network_namespace()))
        .env("RANKWIRE_JOB_KEY", JOB_KEY);
    let outcome = driver.spawn().wait_within(Duration::from_secs(600));

    let headers = ["client on", "bytes", "called from", "TCPStore", "rankwire", "speed-up"];
    let mut pairs = Table::new("A set and a get", headers);
    let headers = ["compared", "clients", "hosts", "TCPStore", "rankwire", "speed-up"];
    let mut meetings = Table::new("Connecting and passing a barrier", headers);
    for line in outcome.assert_ok().stdout.lines() {
        let row: Value = serde_json::from_str(line).expect("the driver prints JSON");
        let text = |name| Cell::from(row[name].as_str().expect("it is text"));
        let count = |name| row[name].as_u64().expect("it is a count");
        let [theirs, ours] = ["TCPStore", "rankwire"]
            .map(|kind| Duration::from_secs_f64(row[kind].as_f64().expect("it is seconds")));
        let times =
            |target| [theirs.into(), ours.into(), Cell::AtLeast(ratio(theirs, ours), target)];
        if row["case"] == "pair" {
            let labels = [text("where"), Cell::Bytes(count("bytes")), text("caller")];
            pairs.row(labels.into_iter().chain(times(1.5)));
        } else {
            let labels = [text("way"), Cell::Count(count("clients")), Cell::Count(count("hosts"))];
            meetings.row(labels.into_iter().chain(times(2.0)));
        }
    }
    let mut report = Report::new("tcpstore");
    report.add(pairs);
    report.add(meetings);
}
