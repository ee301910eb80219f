//! The root's address, as people and launchers write it.

use rankwire_iface::Target;

#[test]
fn every_form_gives_the_clean_one() {
    for (typed, clean) in [
        ("192.0.2.1:29500", "192.0.2.1:29500"),
        (" \"node0:29500\"\r\n", "node0:29500"),
        ("tcp://node0:29500/", "node0:29500"),
        ("node0.example.org.", "node0.example.org."),
        ("[2001:db8::1]:29500", "[2001:db8::1]:29500"),
        ("2001:db8::1", "[2001:db8::1]"),
        ("[2001:db8::1]", "[2001:db8::1]"),
        ("[fe80::1%eth0]:29500", "[fe80::1%eth0]:29500"),
        ("[fe80::1%3]:29500", "[fe80::1%3]:29500"),
        ("fe80::1%bond0.7", "[fe80::1%bond0.7]"),
        ("[::ffff:192.0.2.1]:1", "192.0.2.1:1"),
        ("gpu[01-04,07]", "gpu01"),
        ("rack[2-3]-n[007,009].hpc,login:29500", "rack2-n007.hpc:29500"),
        ("a1,b[1-2]", "a1"),
        ("0.0.0.0:29500", "0.0.0.0:29500"),
    ] {
        assert_eq!(typed.parse::<Target>().unwrap().to_string(), clean, "{typed}");
    }
}

#[test]
fn malformed_values_never_become_names() {
    for (typed, cause) in [
        ("192.0.2.300:29500", "not a valid IP address"),
        ("192.0.2:29500", "not a valid IP address"),
        ("010.0.0.1", "not a valid IP address"),
        ("0x7f000001", "not a valid IP address"),
        ("29500", "not a valid IP address"),
        ("[2001:db8::g]:1", "not a valid IP address"),
        ("2001:db8::1:29500", "[ADDRESS]:PORT"),
        ("fe80::1%eth0:29500", "[ADDRESS]:PORT"),
        ("2001:db8::1:8080", "could mean [2001:db8::1]:8080"),
        ("[::1", "has no ]"),
        ("[::1]29500", "only :PORT"),
        ("node0:0", "port 0"),
        ("node0:70000", "1 to 65535"),
        ("node0:", "1 to 65535"),
        (":29500", "no host"),
        ("gpu[01-", "node list"),
        ("10.0.0.1 10.0.0.2", "not a valid IP address"),
        ("$MASTER_ADDR:1", "host name"),
        ("http://node0:1", "tcp://"),
        ("224.0.0.1:1", "one host"),
    ] {
        let error = typed.parse::<Target>().unwrap_err().to_string();
        assert!(error.contains(cause), "{typed}: {error}");
    }
}

#[test]
fn what_is_allowed_depends_on_the_use() {
    assert_eq!(Target::parse_listen("127.0.0.1:0").unwrap().port, Some(0));
    assert_eq!(Target::parse_host("2001:db8::1:8080").unwrap().port, None);
}

#[test]
fn a_zone_that_this_host_lacks_is_dropped() {
    let resolve = |text: &str| text.parse::<Target>().unwrap().resolve().unwrap()[0].to_string();
    assert_eq!(resolve("[fe80::1%lo]:5"), "[fe80::1%1]:5");
    assert_eq!(resolve("[fe80::1%1]:5"), "[fe80::1%1]:5");
    assert_eq!(resolve("[fe80::1%elsewhere0]:5"), "[fe80::1]:5");
    assert_eq!(resolve("[fe80::1%999999]:5"), "[fe80::1]:5");
}
