//! A store that has no group, across hosts.

use std::time::Duration;

use rankwire::store::Store;
use rankwire::{Cause, Config};
use rankwire_tests::{JOB_KEY, Lab};

fn config(root: &str) -> Config {
    Config::isolated([("RANKWIRE_TIMEOUT", "10"), ("RANKWIRE_JOB_KEY", JOB_KEY)]).root(root)
}

#[test]
#[ignore = "needs root"]
fn a_client_reaches_it_by_any_kind_of_address() {
    let lab = Lab::new();
    let (hosts, link) = (lab.cluster(2), lab.switch());
    hosts[0].add_nic("enp1s0", &link, &["fe80::1/64"]);
    hosts[1].add_nic("ib0", &link, &["fe80::2/64"]);
    let roots = ["10.0.0.1:29400", "node0:29400", "node0", "[fe80::1]:29400"].map(config);
    for config in roots.into_iter().chain([config("node0:29400").encrypt(true)]) {
        let server = hosts[0].run(|| Store::serve(&config)).unwrap();
        // The client is dropped with its write still on the way.
        hosts[1].run(|| Store::connect(&config)?.set("long", vec![7; 5 << 20])).unwrap();
        assert!(server.get("long").unwrap() == vec![7; 5 << 20]);
        server.close(Duration::from_secs(10)).unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn a_client_that_cannot_get_in_says_why() {
    let lab = Lab::new();
    let hosts = lab.cluster(2);
    let right = config("10.0.0.1:29400").timeout(Some(Duration::from_secs(1)));
    let _server = hosts[0].run(|| Store::serve(&right)).unwrap();
    let cause = |config: Config| hosts[1].run(|| Store::connect(&config)).unwrap_err().cause;
    assert_eq!(cause(right.clone().job_key("another")), Cause::WrongJob);
    assert_eq!(cause(right.clone().name("another")), Cause::WrongJob);
    assert_eq!(cause(right.clone().encrypt(true)), Cause::SettingsMismatch);
    assert_eq!(cause(Config::isolated([("RANKWIRE_ROOT", "10.0.0.1:29400")])), Cause::BadSetting);
    hosts[0].filter("input", "tcp dport 29400 drop");
    assert_eq!(cause(right), Cause::NoAnswer);
}

#[test]
#[ignore = "needs root"]
fn with_no_key_it_opens_no_port() {
    let lab = Lab::new();
    let host = lab.cluster(1).remove(0);
    let keyless = Config::isolated([("RANKWIRE_ROOT", "10.0.0.1:29400")]);
    host.run(|| {
        let _server = Store::serve(&keyless).unwrap();
        assert_eq!(Store::connect(&keyless).unwrap().add("n", 1), Ok(1));
        assert!(std::net::TcpStream::connect("10.0.0.1:29400").is_err());
    });
}

#[test]
#[ignore = "needs root"]
fn the_servers_own_host_needs_no_route_to_the_root() {
    let lab = Lab::new();
    let host = lab.cluster(1).remove(0);
    for config in ["192.0.2.9:29400", "unknown:29400"].map(config) {
        let _server = host.run(|| Store::serve(&config)).unwrap();
        assert_eq!(host.run(|| Store::connect(&config)?.add("n", 1)), Ok(1));
    }
}

#[test]
#[ignore = "needs root"]
fn a_last_write_survives_the_answer_to_an_earlier_wait() {
    let lab = Lab::new();
    let (hosts, config) = (lab.cluster(2), config("10.0.0.1:29400"));
    let server = hosts[0].run(|| Store::serve(&config)).unwrap();
    let client = hosts[1].run(|| Store::connect(&config)).unwrap();
    let wait = client.iwait(&["stop"]).unwrap();
    client.num_keys().unwrap();
    // The write stays in the client's socket, where a reset would destroy it.
    hosts[1].filter("output", "meta length > 500 drop");
    let mut write = client.iset("last", vec![7; 1000]).unwrap();
    assert_eq!(write.wait_timeout(Duration::from_millis(300)), Ok(None));
    hosts[1].nft("flush ruleset");
    write.wait().unwrap();
    drop((wait, client));
    assert_eq!(server.check(&["last"]), Ok(true));
}
