//! What `RANKWIRE_TORCH=1` adds to a PyTorch job's start, and how soon it names a killed rank.
//! benches/python/switch.py takes the times.

use std::time::Duration;

use rankwire_benches::{Cell, Report, Table, median, ratio};
use rankwire_tests::{Host, Lab, built, peers, repository};
use serde_json::Value;

/// Hosts, and ranks a host.
const LAYOUTS: [(usize, usize); 2] = [(2, 1), (4, 2)];
const NAMING_TARGET: Duration = Duration::from_secs(1);

fn main() {
    peers::install(&["system", "python"]);
    let headers = ["hosts × ranks", "import", "init", "init with the switch", "cost of both"];
    let mut starts = Table::new("import torch, and init_process_group", headers);
    let headers = ["hosts × ranks", "median", "slowest", "slowest over 1 s"];
    let mut deaths = Table::new("From a rank's SIGKILL until all others have named it", headers);
    let cluster = Lab::new().cluster(4);
    // TCPStore looks up the name of each address, and should not wait for DNS.
    cluster[0].write(
        "/etc/hosts",
        (1..=4).map(|n| format!("::ffff:10.0.0.{n} node{}\n", n - 1)).collect::<String>(),
    );
    for (hosts, per_host) in LAYOUTS {
        let [off, on] = [false, true].map(|is_on| run(&cluster[..hosts], per_host, is_on));
        let layout = || Cell::from(format!("{hosts} × {per_host}"));
        // The switch loads nothing until the init, so one import stands for both.
        let import = times(&off, "import").chain(times(&on, "import")).min().expect("it imports");
        let [plain, switched] = [&off, &on].map(|rows| median(times(rows, "init")));
        let cost = Cell::AtMost(ratio(import + switched, import + plain), 1.05);
        starts.row([layout(), import.into(), plain.into(), switched.into(), cost]);

        let slowest = times(&on, "named").max().expect("a rank is killed");
        let share = Cell::AtMost(ratio(slowest, NAMING_TARGET), 1.0);
        deaths.row([layout(), median(times(&on, "named")).into(), slowest.into(), share]);
    }
    let mut report = Report::new("torch");
    report.add(starts);
    report.add(deaths);
}

fn run(hosts: &[Host], per_host: usize, is_on: bool) -> Vec<Value> {
    let namespaces = hosts.iter().flat_map(|host| vec![host.network_namespace(); per_host]);
    let script = repository().join("benches/python/switch.py");
    let mut driver = hosts[0].program(built::python()).arg(script).arg("10.0.0.1").args(namespaces);
    driver = driver.env("GLOO_SOCKET_IFNAME", "eth0");
    if is_on {
        driver = driver.env("RANKWIRE_TORCH", "1");
    }
    let outcome = driver.spawn().wait_within(Duration::from_secs(300));
    let parse = |line| serde_json::from_str(line).expect("the driver prints JSON");
    outcome.assert_ok().stdout.lines().map(parse).collect()
}

fn times<'a>(rows: &'a [Value], name: &'a str) -> impl Iterator<Item = Duration> + 'a {
    rows.iter().filter_map(move |row| row[name].as_f64()).map(Duration::from_secs_f64)
}
