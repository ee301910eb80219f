//! A store that has no group.

use rankwire::store::Store;
use rankwire::{Cancel, Cause};

use super::*;

const LINGER: Duration = Duration::from_secs(20);
const BRIEF: Option<Duration> = Some(Duration::from_millis(100));

/// With no key, on this host alone.
fn local(name: &str) -> Config {
    config().name(&format!("{name} {}", std::process::id()))
}

/// Over TCP, at ports that are derived from the key.
fn keyed(name: &str) -> Config {
    config().root("127.0.0.1").job_key(&format!("{name} {}", std::process::id()))
}

#[test]
fn clients_may_come_first_and_are_served_until_they_have_closed() {
    for config in [local("first"), keyed("first")] {
        each_rank(5, |number| {
            let store = if number == 0 {
                std::thread::sleep(Duration::from_millis(100));
                Store::serve(&config).unwrap()
            } else {
                Store::connect(&config).unwrap()
            };
            store.add("sum", number.into()).unwrap();
            store.barrier("all", 5).unwrap();
            std::thread::sleep(Duration::from_millis(20) * number);
            assert_eq!(store.get("sum").unwrap(), b"10");
            store.close(LINGER).unwrap();
        });
    }
}

#[test]
fn a_second_server_is_refused_unless_it_has_another_name() {
    for config in [local("second"), keyed("second")] {
        let first = Store::serve(&config).unwrap();
        assert_eq!(Store::serve(&config).unwrap_err().cause, Cause::PortInUse);
        let other = config.clone().name(&format!("other {}", std::process::id()));
        let _second = Store::serve(&other).unwrap();
        first.add("key", 1).unwrap();
        let keys = |config| Store::connect(config).unwrap().num_keys();
        assert_eq!([keys(&config), keys(&other)], [Ok(1), Ok(0)]);
        first.close(LINGER).unwrap();
        assert_eq!(Store::serve(&config).unwrap().num_keys(), Ok(0));
    }
}

#[test]
fn a_group_can_meet_under_the_settings_of_a_store() {
    for config in [local("beside"), keyed("beside")] {
        let store = Store::serve(&config).unwrap();
        each_rank(2, |rank| Group::join(&config, rank, 2).unwrap().barrier().unwrap());
        assert_eq!(store.num_keys(), Ok(0));
    }
}

#[test]
fn a_store_that_is_not_there_or_goes_is_named() {
    let error = Store::connect(&local("gone").timeout(BRIEF)).unwrap_err();
    assert_eq!(error.cause, Cause::Refused);
    assert!(error.to_string().contains("only this host was tried"), "{error}");

    let server = Store::serve(&keyed("gone")).unwrap();
    let client = Store::connect(&keyed("gone")).unwrap();
    let mut get = client.iget("never").unwrap();
    client.num_keys().unwrap();
    server.close(Duration::ZERO).unwrap();
    let error = get.wait().unwrap_err();
    assert_eq!((error.cause, error.peer.host.as_deref()), (Cause::PeerExited, Some("127.0.0.1")));
}

#[test]
fn a_connect_that_is_cancelled_can_go_on() {
    let cancel = Cancel::new();
    let mut connecting = Store::iconnect(&local("cancel").cancel(cancel.clone())).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(connecting.wait().unwrap_err().cause, Cause::Cancelled));
        std::thread::sleep(Duration::from_millis(20));
        cancel.set();
    });
    cancel.clear();
    let _server = Store::serve(&local("cancel")).unwrap();
    assert_eq!(connecting.wait().unwrap().add("n", 1), Ok(1));
}

#[test]
fn a_second_server_is_refused_however_it_spells_the_host() {
    let _first = Store::serve(&keyed("spelling")).unwrap();
    let second = Store::serve(&keyed("spelling").root("localhost"));
    assert_eq!(second.unwrap_err().cause, Cause::PortInUse);
}

#[test]
fn a_server_whose_write_was_refused_still_waits_for_its_clients() {
    let server = Store::serve(&local("refused")).unwrap();
    let client = Store::connect(&local("refused")).unwrap();
    client.num_keys().unwrap();
    server.set("full", vec![0; rankwire::store::MAX_VALUE]).unwrap();
    server.append("full", "x").unwrap();
    let mut closing = server.iclose(LINGER);
    assert_eq!(closing.wait_timeout(Duration::from_millis(200)), Ok(None));
    client.close(LINGER).unwrap();
    assert_eq!(closing.wait().unwrap_err().cause, Cause::LimitExceeded);
}
