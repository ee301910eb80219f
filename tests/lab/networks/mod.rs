//! Networks from users' reports, on which a job must connect with no setting. Each job runs in the
//! clear and encrypted.

mod direct;
mod forwarder;
mod relayed;
mod resumed;

use rankwire_tests::{Host, Job, Lab, Outcome};

/// `rankwire check` with `per_host` ranks a host, first in the clear and then encrypted.
fn jobs(hosts: &[Host], per_host: usize, words: &str) -> [Job; 2] {
    let job = Job::check(hosts, per_host, &format!("--for rankwire --timeout 12 {words}"));
    [job.clone(), job.env("RANKWIRE_ENCRYPT", "1")]
}

/// Hosts `node0`, `node1`... with no NIC yet.
fn hosts<const N: usize>(lab: &Lab) -> [Host; N] {
    std::array::from_fn(|index| lab.host(&format!("node{index}")))
}

/// Connects two NICs, each given as its host, name and address.
fn cable(lab: &Lab, ends: [(&Host, &str, &str); 2]) {
    let switch = lab.switch();
    for (host, nic, address) in ends {
        host.add_nic(nic, &switch, &[address]);
    }
}

/// Two hosts, 10.1.0.1 and 10.2.0.1, and the router between them.
fn routed_pair(lab: &Lab) -> ([Host; 2], Host) {
    let (pair, router) = (hosts(lab), lab.router("router"));
    for (host, n) in pair.iter().zip(1..) {
        let port = (&router, &*format!("port{n}"), &*format!("10.{n}.0.254/24"));
        cable(lab, [(host, "eth0", &format!("10.{n}.0.1/24")), port]);
        host.route(&format!("default via 10.{n}.0.254"));
    }
    (pair, router)
}

/// Makes `name` mean `ip` on `host`.
fn resolve(host: &Host, name: &str, ip: &str) {
    host.write("/etc/hosts", format!("127.0.0.1 localhost\n{ip} {name}\n"));
}

/// The causes of all that the ranks had to work around.
fn findings(ranks: &[Outcome]) -> Vec<String> {
    let all = ranks.iter().flat_map(|rank| rank.json()["findings"].as_array().unwrap().clone());
    all.map(|finding| finding["cause"].to_string()).collect()
}
