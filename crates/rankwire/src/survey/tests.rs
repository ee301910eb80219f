//! What each value comes to on one host, whose `ib0` is dead and whose `docker0` is everywhere.

use rankwire_iface::{Address, Family, Interface, Kind};

use super::*;

const INTERFACES: [(&str, Kind, &[&str]); 7] = [
    ("lo", Kind::Loopback, &["127.0.0.1"]),
    ("eth1", Kind::Ethernet, &["fd00::1", "10.1.0.1", "10.8.0.1"]),
    ("eth10", Kind::Ethernet, &["10.2.0.1"]),
    ("ib0", Kind::InfiniBand, &["10.9.0.1"]),
    ("ib0.7", Kind::InfiniBand, &["10.9.7.1"]),
    ("docker0", Kind::Bridge, &["172.17.0.1"]),
    ("wg0", Kind::Tunnel, &["10.3.0.1"]),
];

/// The value that `library` ends up with, or the cause of its failure.
fn outcome(library: Library, value: Option<&str>, family: Option<Family>) -> String {
    let interfaces = (1..).zip(INTERFACES).map(|(index, (name, kind, ips))| Interface {
        index,
        name: name.into(),
        kind,
        up: true,
        carrier: true,
        addresses: ips.iter().map(|ip| Address::new(ip.parse().unwrap(), 24)).collect(),
        ..Interface::default()
    });
    let nics =
        Nics::new(Host { interfaces: interfaces.collect(), default_route: None }, family, None);
    let wishes = Library::ALL.map(|l| Some(l.read(value.filter(|_| l == library)?, &nics)));
    let chooser = Chooser { host_name: "node0".into(), nics, wishes, preference: None };

    let listeners = chooser.to_try(None);
    let docker = chooser.nics.holding([172, 17, 0, 1].into()).unwrap().listener(false);
    let offers = [listeners, vec![docker]].map(|listeners| Offer { listeners, ..Offer::default() });
    let plan = Plan::new(offers.into(), Scope::START);
    let outcomes = plan.probes(0).chain(plan.probes(1)).map(|probe| {
        let is_dead = plan.listener(probe).interface.starts_with("ib");
        if is_dead { Outcome::Absent } else { Outcome::Reached }
    });
    match chooser.choose(library, &Reach::judge(&plan, outcomes), 0) {
        Ok(chosen) => chooser.export(library, &chosen).unwrap_or_else(|| "kept".into()),
        Err(error) => error.cause.to_string(),
    }
}

#[test]
fn with_no_value_each_library_gets_what_works_in_its_own_syntax() {
    let values = Library::ALL.map(|library| outcome(library, None, None));
    assert_eq!(values, ["=eth1,eth10", "eth1", "eth1", "10.1.0.1", "10.1.0.1"]);
    assert_eq!(outcome(Library::Nccl, None, Some(Family::V6)), "=eth1");
}

#[test]
fn a_value_is_kept_narrowed_or_refused_and_never_swapped() {
    use Library::{Gloo, Nccl, TensorPipe, Vllm};
    for (library, value, expected) in [
        (Nccl, "eth", "kept"),
        (Nccl, "=eth1,absent0", "kept"),
        (Nccl, "ib,eth10", "eth10"),
        (Nccl, "^eth,docker", "wg0"),
        (Nccl, "^lo,^eth,^wg", "host-absent"),
        (Nccl, "\"eth10\"", "eth10"),
        (Nccl, "eth1*", "=eth1,eth10"),
        (Nccl, "10.2.0.0/24", "eth10"),
        (Nccl, "10.8.0.0/24", "no-interface"),
        (Nccl, "ib", "host-absent"),
        (Nccl, "docker0", "no-interface"),
        (Nccl, "lo", "no-interface"),
        (Gloo, "eth10,eth1", "kept"),
        (Gloo, "ib0,eth10", "eth10"),
        (Gloo, "absent0,eth10", "eth10"),
        (Gloo, "eth", "eth1"),
        (Gloo, "^lo,docker", "eth1"),
        (Gloo, "ib0", "host-absent"),
        (Gloo, "absent0", "no-interface"),
        (TensorPipe, "eth10", "kept"),
        (TensorPipe, "eth10,eth1", "eth10"),
        (Vllm, "10.8.0.1", "kept"),
        (Vllm, " 10.2.0.1", "10.2.0.1"),
        (Vllm, "node0", "kept"),
        (Vllm, "10.9.0.1", "host-absent"),
        (Vllm, "127.0.1.1", "no-interface"),
        (Vllm, "10.1.0.2", "no-interface"),
    ] {
        assert_eq!(outcome(library, Some(value), None), expected, "{library} {value:?}");
    }
}
