//! Each cause on the path, with its evidence.

use std::net::TcpListener;

use super::*;

fn evidence(outcome: &Outcome) -> serde_json::Value {
    outcome.json()["diagnosis"]["evidence"].clone()
}

#[test]
#[ignore = "needs root"]
fn no_route_on_this_host() {
    Net::each(|net| {
        let family = if net.is_ipv6 { "-6" } else { "-4" };
        net.dialler.sh(&format!("ip {family} route del default"));
        net.dial(net.address(), 0.2).assert_cause("no-route").assert_mentions("ENETUNREACH");
        for kind in ["prohibit", "blackhole", "unreachable"] {
            net.dialler.ip(&format!("route replace {kind} {}", net.address().ip()));
            net.dial(net.address(), 0.1).assert_cause("no-route");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn no_route_at_a_router() {
    Net::each(|net| {
        let outcome = net.dial((net.ip(3, 1), 7000).into(), 1.5);
        outcome.assert_cause("no-route").assert_mentions(&format!("{} sent ICMP", net.ip(1, 9)));
    });
}

#[test]
#[ignore = "needs root"]
fn nobody_at_an_address_on_the_link() {
    Net::each(|net| {
        let absent = (net.ip(1, 7), 7000).into();
        let protocol = if net.is_ipv6 { "NDP" } else { "ARP" };
        net.dial(absent, 1.2).assert_cause("host-absent").assert_mentions(protocol);
        net.dial(absent, 3.5).assert_cause("host-absent").assert_mentions("EHOSTUNREACH");
    });
}

#[test]
#[ignore = "needs root"]
fn nobody_at_an_address_behind_a_router() {
    Net::each(|net| {
        let outcome = net.dial((net.ip(2, 7), 7000).into(), 4.0);
        outcome.assert_cause("host-absent").assert_mentions(&format!("{} sent ICMP", net.ip(1, 9)));
    });
}

#[test]
#[ignore = "needs root"]
fn a_closed_port() {
    Net::each(|net| {
        let outcome = net.dial(net.address(), 0.5);
        let route = format!("from {} on eth0 via {}", net.ip(1, 1), net.ip(1, 9));
        outcome.assert_cause("refused").assert_mentions(&route);
        assert_eq!(evidence(&outcome)["errno"], nix::libc::ECONNREFUSED);
        assert!((3..60).contains(&evidence(&outcome)["attempts"].as_u64().unwrap()));
    });
}

#[test]
#[ignore = "needs root"]
fn a_reject_names_its_sender_although_icmp_is_rate_limited() {
    Net::each(|net| {
        net.listener.filter("input", "tcp dport 7000 reject");
        net.router.filter("forward", "tcp dport 7001 reject with icmpx admin-prohibited");
        for (port, sender) in [(7000, net.ip(2, 1)), (7001, net.ip(1, 9))] {
            let outcome = net.dial((net.ip(2, 1), port).into(), 1.5);
            outcome.assert_cause("rejected").assert_mentions(&format!("{sender} sent ICMP"));
            assert_eq!(evidence(&outcome)["icmp"]["sender"], sender.to_string());
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_reject_by_this_hosts_own_firewall() {
    Net::each(|net| {
        net.dialler.filter("output", "tcp dport 7000 reject with icmpx admin-prohibited");
        net.dial(net.address(), 0.5).assert_cause("rejected").assert_mentions("this host");
    });
}

#[test]
#[ignore = "needs root"]
fn a_silent_drop() {
    Net::each(|net| {
        net.router.filter("forward", "tcp dport 30080 drop");
        let outcome = net.dial((net.ip(2, 1), 30080).into(), 1.2);
        outcome
            .assert_cause("no-answer")
            .assert_mentions("nothing received")
            .assert_mentions("NodePort");
    });
}

#[test]
#[ignore = "needs root"]
fn another_program_on_the_port() {
    Net::each(|net| {
        let _holder = net.listener.run(|| TcpListener::bind(net.address())).unwrap();
        net.dial(net.address(), 0.5).assert_cause("not-a-peer").assert_mentions("no reply came");
        let listen = net.listener.rankwire(&format!("listen {}", net.address())).run();
        listen.assert_cause("port-in-use").assert_mentions(&format!("pid {}", std::process::id()));
    });
}

#[test]
#[ignore = "needs root"]
fn both_ends_name_another_job_and_the_wrong_type() {
    Net::each(|net| {
        let run = |host: &Host, words: &str, key| {
            host.rankwire(&format!("{words} {}", net.address()))
                .env("RANKWIRE_JOB_KEY", key)
                .spawn()
        };
        let listener = run(&net.listener, "listen --type net-socket", "right key");
        net.dialler
            .rankwire(&format!("dial {} --nccl", net.address()))
            .run()
            .assert_cause("peer-exited");
        run(&net.dialler, "dial --timeout 0.3", "wrong key").wait().assert_cause("wrong-job");
        let ends = [run(&net.dialler, "dial --type net-ib", "right key").wait(), listener.wait()];
        for end in &ends {
            end.assert_cause("wrong-type").assert_mentions("net-ib").assert_mentions("net-socket");
            assert!(!end.stdout.contains("right key") && !end.stderr.contains("right key"));
        }
        assert_eq!(ends[1].findings("wrong-job").len(), 1);
        assert!(ends[1].findings("stranger")[0].contains("NCCL's bare handshake"));
    });
}

#[test]
#[ignore = "needs root"]
fn a_name_that_never_resolves() {
    let hosts = Lab::new().cluster(1);
    let outcome = hosts[0].rankwire("dial nowhere.invalid:7000 --timeout 0.5").run();
    outcome.assert_cause("name-unresolved").assert_mentions("nowhere.invalid:7000");
}

#[test]
#[ignore = "needs root"]
fn a_port_that_a_rule_captures() {
    Net::each(|net| {
        let family = if net.is_ipv6 { "ip6" } else { "ip" };
        let rule = format!("tcp dport 30080 dnat {family} to {}", net.ip(2, 77));
        net.listener.nat("output", &rule).nat("prerouting", &rule);
        let address = SocketAddr::new(net.ip(2, 1), 30080);
        let outcome = net.listener.rankwire(&format!("listen {address} --timeout 0.5")).run();
        outcome.assert_cause("port-hijacked").assert_mentions("NodePort");
    });
}

#[test]
#[ignore = "needs root"]
fn the_listeners_report_exposes_a_capture_in_prerouting_alone() {
    Net::each(|net| {
        net.listener.nat("prerouting", "tcp dport 7000 redirect to :7001");
        let _backend = net.listener.run(|| TcpListener::bind("[::]:7001")).unwrap();
        let (listen, dial) = options();
        let listener =
            net.listener.run(|| Listener::bind(&Bind::at(net.address()), &listen)).unwrap();
        let mut evidence = net.dialler.run(|| {
            let mut dial = Dial::new([net.address().into()], &dial);
            assert!(dial.progress(&within(0.5)).unwrap().is_none());
            dial.evidence(std::time::Instant::now())
        });
        assert_eq!(evidence.judge().cause, Cause::NotAPeer);
        evidence.listener = Some(listener.report());
        assert_says(&evidence.judge(), Cause::PortHijacked, "accept queue is empty");
    });
}
