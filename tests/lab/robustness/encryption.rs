//! A job with `RANKWIRE_ENCRYPT=1`, as someone on its path sees it.

use std::os::fd::AsRawFd;
use std::sync::Barrier;

use nix::sys::socket::sockopt::RcvBufForce;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

use super::*;

const MARKER: &str = "a marker that must stay secret";

/// Every packet that passes `host` during `work`.
fn capture(host: &Host, work: impl FnOnce()) -> Vec<u8> {
    let (kind, flags) = (SockType::Raw, SockFlag::SOCK_CLOEXEC);
    let tap = host.run(|| socket::socket(AddressFamily::Packet, kind, flags, SockProtocol::EthAll));
    let tap = tap.unwrap();
    socket::setsockopt(&tap, RcvBufForce, &(32 << 20)).unwrap();
    work();
    let (mut packets, mut packet) = (Vec::new(), vec![0; 1 << 17]);
    while let Ok(len) = socket::recv(tap.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT) {
        packets.extend_from_slice(&packet[..len]);
    }
    packets
}

#[test]
#[ignore = "needs root"]
fn a_capture_of_a_job_holds_its_payloads_and_settings_only_in_clear_text() {
    let hosts = Lab::new().cluster(2);
    for encrypt in [false, true] {
        let config = at_root().encrypt(encrypt).must_agree("setting", format!("setting: {MARKER}"));
        let rank = |rank| {
            let group = Group::join(&config, rank, 4).unwrap();
            for (label, times) in [("small", 1), ("large", 1000)] {
                let mut all = format!("{label}: {MARKER}").repeat(4 * times).into_bytes();
                group.allgather(&mut all).unwrap();
            }
            group.send(3 - rank, 0, format!("message: {MARKER}").as_bytes()).unwrap();
            group.recv_vec(3 - rank, 0).unwrap();
        };
        let packets = capture(&hosts[0], || drop(on_hosts(&hosts, 2, rank)));
        let packets = String::from_utf8_lossy(&packets);
        for label in ["setting", "small", "large", "message"] {
            assert_eq!(packets.contains(&format!("{label}: {MARKER}")), !encrypt, "{label}");
        }
        assert!(packets.contains("RKW?") && !packets.contains(JOB_KEY));
        assert_eq!(packets.contains("node1"), !encrypt);
    }
}

#[test]
#[ignore = "needs root"]
fn a_flipped_bit_fails_every_rank_and_is_never_delivered() {
    let hosts = Lab::new().cluster(2);
    let joined = Barrier::new(4);
    on_hosts(&hosts, 2, |rank| {
        let group = Group::join(&at_root().encrypt(true), rank, 4).unwrap();
        if joined.wait().is_leader() {
            hosts[1].filter("output", "meta length gt 500 @ih,800,16 set @ih,800,16 xor 1");
        }
        joined.wait();
        let mut all = [0; 2000];
        let gathered = group.allgather(&mut all);
        assert!(all == [0; 2000] && (gathered.is_err() || rank >= 2));
        assert_says(
            &gathered.and_then(|()| group.barrier()).unwrap_err(),
            Cause::NotAPeer,
            "altered",
        );
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_encrypts_and_one_that_does_not_fail_by_name_wherever_they_are() {
    // The hosts, the ranks on each, the odd rank, and whether it is the one that encrypts.
    let cases =
        [(2, 1, 0, true), (2, 1, 1, true), (1, 2, 1, true), (2, 2, 3, true), (2, 2, 3, false)];
    each_rank(cases.len() as u32, |case| {
        let (hosts, per_host, odd, encrypts) = cases[case as usize];
        let hosts = Lab::new().cluster(hosts);
        let job = check(&hosts, per_host, "--timeout 3").map(|rank, program| {
            program.env("RANKWIRE_ENCRYPT", if (rank == odd) == encrypts { "1" } else { "0" })
        });
        // The last rank comes once its host has a leader, so that it has no TCP link in the join.
        let last = job.ranks.len() - 1;
        let mut ranks = start(&job, 0..last);
        if per_host > 1 {
            Strangers::at(&hosts[hosts.len() - 1], ROOT_IP, 3);
        }
        ranks.extend(start(&job, [last]));
        for rank in ranks.into_iter().map(Process::wait) {
            rank.assert_cause("settings-mismatch").assert_mentions("RANKWIRE_ENCRYPT");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_key_that_can_be_guessed_is_refused_at_once() {
    let job = check(&Lab::new().cluster(2), 1, "").env("RANKWIRE_ENCRYPT", "1");
    let jobs = [
        job.clone().env("RANKWIRE_JOB_KEY", "hunter2"),
        job.env("RANKWIRE_JOB_KEY", "ab".repeat(40)),
    ];
    for rank in jobs.iter().flat_map(Job::run) {
        rank.assert_cause("bad-setting").assert_mentions("openssl rand");
    }
}
