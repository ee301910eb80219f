use std::time::Duration;

use super::errno::*;
use super::*;
use crate::error::{Icmp, Party};
use crate::handshake::Refusal;
use crate::{Cause, SocketType};

const V4: &str = "192.0.2.7:30080";
const V6: &str = "[2001:db8::7]:30080";
const ROUTER: &str = "192.0.2.254";

fn path(address: &str, outcome: impl Into<Option<Outcome>>) -> PathEvidence {
    PathEvidence {
        target: address.into(),
        address: address.parse().ok(),
        attempts: 6,
        unanswered_syns: 11,
        outcome: outcome.into(),
        ..PathEvidence::default()
    }
}

fn dial(paths: Vec<PathEvidence>) -> DialEvidence {
    DialEvidence {
        local: Party::default(),
        peer: Party::default(),
        socket_type: SocketType::PROXY,
        elapsed: Duration::from_secs(10),
        paths,
        listener: None,
        is_listed: false,
    }
}

fn icmp(errno: i32, kind: u8, code: u8, sender: &str) -> Outcome {
    Outcome::Failed { errno, icmp: Some(Icmp { kind, code, sender: sender.parse().ok() }) }
}

fn reset() -> Outcome {
    Outcome::Failed { errno: ECONNREFUSED, icmp: None }
}

#[test]
fn each_outcome_has_its_cause_and_its_words() {
    use Cause::*;
    let absent = |state| PathEvidence { neighbour: Some(state), ..path(V4, None) };
    let stale = |outcome| PathEvidence { silent_since: 9, ..path(V4, outcome) };
    let table = [
        (path(V4, None), NoAnswer, "11 SYNs sent, nothing received"),
        (absent(Neighbour::Known), NoAnswer, "NodePort"),
        (absent(Neighbour::Failed), HostAbsent, "ARP for it"),
        (absent(Neighbour::Incomplete), HostAbsent, "ARP for it"),
        (path(V4, reset()), Refused, "ECONNREFUSED"),
        (stale(reset()), NoAnswer, "before that"),
        (path(V4, Outcome::SelfConnect), Refused, "itself"),
        (path("@name", Outcome::Local(ECONNREFUSED)), Refused, "nothing listens"),
        (path("@name", Outcome::Local(EAGAIN)), NoAnswer, "queue is full"),
        (path(V4, icmp(ECONNREFUSED, 3, 3, ROUTER)), Rejected, "192.0.2.254 sent ICMP 3/3"),
        (stale(icmp(EHOSTUNREACH, 3, 13, ROUTER)), Rejected, "prohibited"),
        (path(V4, icmp(EHOSTUNREACH, 3, 10, ROUTER)), Rejected, "prohibited"),
        (path(V4, icmp(EHOSTUNREACH, 3, 1, ROUTER)), HostAbsent, "host unreachable"),
        (path(V4, icmp(EHOSTUNREACH, 3, 1, "192.0.2.7")), Rejected, "192.0.2.7 sent"),
        (path(V4, icmp(ENETUNREACH, 3, 0, ROUTER)), NoRoute, "a router"),
        (path(V4, icmp(EHOSTUNREACH, 11, 0, ROUTER)), NoRoute, "hop limit"),
        (path(V6, icmp(ENETUNREACH, 1, 0, "::9")), NoRoute, "a router"),
        (path(V6, icmp(EACCES, 1, 1, "::9")), Rejected, "prohibited"),
        (path(V6, icmp(EHOSTUNREACH, 1, 3, "::9")), HostAbsent, "host unreachable"),
        (path(V6, icmp(ECONNREFUSED, 1, 4, "::9")), Rejected, "port unreachable"),
        (path(V4, Outcome::Failed { errno: ETIMEDOUT, icmp: None }), NoAnswer, "ETIMEDOUT"),
        (path(V4, Outcome::Local(ENETUNREACH)), NoRoute, "this host has no route"),
        (path(V4, Outcome::Local(EINVAL)), NoRoute, "blackhole"),
        (path(V6, Outcome::Local(EAFNOSUPPORT)), NoRoute, "IPv6 is turned off"),
        (path(V4, Outcome::Local(ENODEV)), NoInterface, "ENODEV"),
        (path(V4, Outcome::Local(12)), System, "os error 12"),
        (path(V4, Outcome::NoDescriptor(1024)), FdsExhausted, "limit of 1024"),
        (path(V4, Outcome::NoPort("1-2".into())), PortsExhausted, "none of 1-2"),
        (path("n:1", Outcome::Unresolved("no\nsuch".into())), NameUnresolved, r"no\nsuch"),
        (path(V4, Outcome::Mute { acknowledged: false }), NoAnswer, "never acknowledged"),
        (path(V4, Outcome::Mute { acknowledged: true }), NotAPeer, "stopped"),
        (path(V4, Outcome::Closed), NotAPeer, "closed"),
        (path(V4, Outcome::Echo), NotAPeer, "our own hello"),
        (path(V4, Outcome::Foreign(b"SSH-2.0".into())), NotAPeer, "an SSH banner"),
        (path(V4, Outcome::Insecure("why".into())), NotAPeer, "TLS failed: why"),
        (path(V4, Outcome::Unproven), WrongJob, "does not prove"),
        (path(V4, Outcome::Refused(Refusal::Key)), WrongJob, "RANKWIRE_JOB_KEY"),
        (path(V4, Outcome::Refused(Refusal::Version(9))), WrongVersion, "version 9"),
        (path(V4, Outcome::Refused(Refusal::Type(SocketType::RAS))), WrongType, "takes ras"),
    ];
    for (path, cause, words) in table {
        let error = dial(vec![path]).judge();
        assert!(error.cause == cause && error.to_string().contains(words), "{words}: {error}");
    }
}

#[test]
fn an_unresolved_neighbour_needs_time_to_count() {
    let path = PathEvidence { neighbour: Some(Neighbour::Incomplete), ..path(V4, None) };
    assert_eq!(path.cause(Duration::from_millis(5)), Cause::NoAnswer);
}

#[test]
fn a_refusal_outlasts_its_listener() {
    let mut path = path(V4, Outcome::Refused(Refusal::Key));
    path.record(reset());
    assert_eq!(dial(vec![path]).judge().cause, Cause::WrongJob);
}

#[test]
fn the_path_that_got_furthest_speaks_and_the_others_are_listed() {
    let error = dial(vec![path(V6, Outcome::Local(ENETUNREACH)), path(V4, reset())]).judge();
    assert_eq!((error.cause, error.peer.address), (Cause::Refused, V4.parse().ok()));
    assert!(error.evidence.notes[1].contains(V6), "{error}");
}

#[test]
fn the_listeners_report_tells_apart_what_looks_alike() {
    let idle = ListenerReport { port: 30080, queue_limit: 128, ..ListenerReport::default() };
    let mute = || Some(Outcome::Mute { acknowledged: true });
    let table = [
        (None, idle, Cause::NoAnswer, "NAT rule takes that port"),
        (None, ListenerReport { overflows: 5, ..idle }, Cause::NoAnswer, "somaxconn"),
        (
            None,
            ListenerReport { reaches_itself: Some(false), ..idle },
            Cause::PortHijacked,
            "own host",
        ),
        (Some(reset()), idle, Cause::Refused, "resets connections"),
        (Some(Outcome::Closed), idle, Cause::PortHijacked, "NodePort"),
        (mute(), idle, Cause::PortHijacked, "queue is empty"),
        (mute(), ListenerReport { queued: 3, ..idle }, Cause::PeerStalled, "holds 3 of 128"),
    ];
    for (outcome, report, cause, words) in table {
        let error =
            DialEvidence { listener: Some(report), ..dial(vec![path(V4, outcome)]) }.judge();
        assert!(error.cause == cause && error.to_string().contains(words), "{words}: {error}");
    }
}

#[test]
fn a_whole_message() {
    let party =
        |rank, host: &str| Party { rank: Some(rank), host: Some(host.into()), ..Party::default() };
    let (source, interface) = ("192.0.2.2".parse().ok(), Some("bond0".into()));
    let evidence = DialEvidence {
        local: party(9, "gpu-2"),
        peer: party(14, "gpu-7"),
        listener: Some(ListenerReport { port: 30080, ..ListenerReport::default() }),
        ..dial(vec![PathEvidence { source, interface, ..path(V4, None) }])
    };
    let error = evidence.judge();
    assert!(error.ranks.contains(14));
    assert_eq!(
        error.to_string().lines().take(3).collect::<Vec<_>>(),
        [
            "rank 9 (gpu-2) cannot reach rank 14 (gpu-7, 192.0.2.7:30080) to open a proxy connection [no-answer]",
            "  evidence: 6 attempts in 10.0 s from 192.0.2.2 on bond0; 11 SYNs sent, nothing received",
            "            rank 14 is alive, listens on port 30080, and its accept queue is empty; it has seen 0 connections",
        ]
    );
}

/// Samples a link once a second for 300 s, under a link timeout of 60 s, in a call that starts
/// `from` that second. Gives the first failure and its time.
fn watch(from: u32, link: impl Fn(u32) -> LinkSample) -> Option<(Cause, u32)> {
    let (mut watch, time) = (LinkWatch::default(), |t: u32| Duration::from_secs(t.into()));
    (from..from + 300).find_map(|t| {
        let result = watch.observe(link(t), time(t), time(t - from), time(60), Default::default);
        result.err().map(|error| (error.cause, t))
    })
}

#[test]
fn a_stopped_peer_a_lost_link_and_a_black_hole_differ() {
    let ago =
        |t: u32| LinkSample { heard_ago: Duration::from_secs(t.into()), ..LinkSample::default() };
    let resending = |t: u32, bytes_in_flight| LinkSample {
        retransmits: (t * 5 + 1).ilog2() as u8,
        sent_ago: Duration::from_secs(1),
        bytes_in_flight,
        ..ago(t)
    };
    let keepalives = |t, sample| LinkSample { segments_in: t / 15, ..sample };

    assert_eq!(watch(0, |t| keepalives(t, ago(t % 15))), None, "idle");
    assert_eq!(watch(0, |t| LinkSample { window_shut: true, ..ago(t) }), None, "stopped");
    let slow = |t: u32| LinkSample {
        bytes_acked: (t / 20).into(),
        ..keepalives(t, resending(t % 20, 9000))
    };
    assert_eq!(watch(0, slow), None, "lossy, but moving");

    let unanswered = |t| LinkSample { probes: (t / 15) as u8, ..ago(t) };
    assert_eq!(watch(0, unanswered), Some((Cause::LinkLost, 60)));
    assert_eq!(watch(0, |t| resending(t, 9000)), Some((Cause::LinkLost, 60)));
    assert_eq!(watch(500, unanswered), Some((Cause::LinkLost, 560)), "only the wait counts");

    assert_eq!(watch(0, |t| keepalives(t, resending(t, 9000))), Some((Cause::MtuBlackHole, 61)));
    let healed = |t| LinkSample { retransmits: 9, ..keepalives(t, resending(t, 9000)) };
    assert_eq!(
        watch(200, healed),
        None,
        "an outage is over, and the next retransmission is far off"
    );
    assert_eq!(
        watch(0, |t| keepalives(t, resending(t, 100))),
        Some((Cause::LinkLost, 61)),
        "one way"
    );
}

#[test]
fn a_link_that_has_healed_waits_for_its_next_retransmission() {
    let waiting = |t: u32| LinkSample {
        segments_in: t / 15,
        heard_ago: Duration::from_secs((200 + t).into()),
        bytes_in_flight: 9000,
        retransmits: 9,
        sent_ago: Duration::from_secs(t.into()),
        ..LinkSample::default()
    };
    let answer_on_its_way = |t| match t {
        ..90 => waiting(t),
        90 => LinkSample { retransmits: 10, sent_ago: Duration::from_millis(5), ..waiting(t) },
        _ => LinkSample { bytes_acked: 9000, segments_in: t, ..LinkSample::default() },
    };
    assert_eq!(watch(0, answer_on_its_way), None);

    // Keepalives are seen at the next sample, so these may have been just over 59 s apart.
    assert_eq!(watch(0, |t| LinkSample { segments_in: t / 60, ..waiting(t) }), None);
    let lost = watch(0, |t| LinkSample { segments_in: t / 61, ..waiting(t) });
    assert_eq!(lost, Some((Cause::LinkLost, 60)));
}

#[test]
fn a_broken_link_is_a_death_or_a_loss() {
    let cause = |errno| judge_broken_link(errno, Party::default()).cause;
    assert_eq!([ECONNRESET, EPIPE].map(cause), [Cause::PeerExited; 2]);
    assert_eq!([ETIMEDOUT, EHOSTUNREACH].map(cause), [Cause::LinkLost; 2]);
    assert_eq!(cause(12), Cause::System);
}
