//! Callers that are no ranks, and more callers than a queue holds.

use super::*;

#[test]
#[ignore = "needs root"]
fn strangers_at_every_listener_cost_one_finding_each_during_and_after_the_join() {
    let hosts = Lab::new().cluster(2);
    let job = check(&hosts, 2, "--hold 2");
    let pester = |host: usize, listeners: usize| {
        let strangers = Strangers::at(&hosts[host], [10, 0, 0, 1 + host as u8], listeners);
        assert_eq!(strangers.come_and_go(), 30 * strangers.listeners.len());
        [strangers.send_garbage(10), strangers.stay_silent(100)]
    };
    let mut ranks = start(&job, 0..3);
    let _during = [pester(0, RANK_ZEROS_LISTENERS + 2), pester(1, 4)];
    ranks.extend(start(&job, [3]));
    ranks.iter().for_each(|rank| _ = rank.wait_for_line("holding"));
    let _after = [pester(0, 4), pester(1, 4)];

    for rank in ranks.into_iter().map(Process::wait) {
        let findings = rank.assert_ok().findings("stranger");
        assert!(findings.iter().any(|finding| finding.contains("an HTTP request")), "{rank:?}");
        let logged = rank.stderr.matches("[stranger]").count();
        assert!((1..=RANK_ZEROS_LISTENERS).contains(&logged), "{rank:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_thousand_silent_strangers_at_each_listener_leave_a_rank_its_descriptors() {
    const LIMIT: usize = 512;
    let hosts = Lab::new().cluster(3);
    let job = check(&hosts, 1, "").map(|_, rank| rank.under(&format!("prlimit --nofile={LIMIT}")));
    let first = job.ranks[0].spawn();
    let held = Strangers::at(&hosts[0], ROOT_IP, RANK_ZEROS_LISTENERS).stay_silent(1000);
    assert!(held.len() >= 1000 * RANK_ZEROS_LISTENERS);
    let open = std::fs::read_dir(format!("/proc/{}/fd", first.pid())).unwrap().count();
    assert!(open < LIMIT / 2, "strangers hold {open} of {LIMIT} descriptors");
    assert_all_ok(start(&job, 1..3).into_iter().chain([first]));
}

#[test]
#[ignore = "needs root"]
fn a_crowd_at_the_listeners_that_a_join_closes_is_sent_away_soon_after() {
    let hosts = Lab::new().cluster(2);
    let job = check(&hosts, 1, "--hold 60");
    let first = job.ranks[0].spawn();
    let crowd = Strangers::at(&hosts[0], ROOT_IP, RANK_ZEROS_LISTENERS).stay_silent(100);
    let _second = job.ranks[1].spawn();
    first.wait_for_line("holding");
    let held = std::time::Instant::now();
    crowd.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    rankwire_tests::wait_until("those at the root and at the host's name are gone", || {
        let is_waiting = |result: std::io::Result<_>| {
            result.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        let peeks = crowd.iter().map(|socket| socket.peek(&mut [std::mem::MaybeUninit::uninit()]));
        peeks.map(is_waiting).filter(|waits| !waits).count() >= 200
    });
    // The time for a hello runs out only after 30 s.
    assert!(held.elapsed() < Duration::from_secs(20));
}

#[test]
#[ignore = "needs root"]
fn a_root_whose_queue_overflows_gets_every_rank_once() {
    let hosts = Lab::new().cluster(14);
    hosts.iter().for_each(|host| _ = host.sysctl("net.core.somaxconn", "8"));
    let job = check(&hosts, 1, "--bytes 8");
    let first = job.ranks[0].spawn();
    Strangers::at(&hosts[0], ROOT_IP, RANK_ZEROS_LISTENERS);
    first.signal(Signal::SIGSTOP);
    let others = start(&job, 1..hosts.len());
    rankwire_tests::wait_until("the queue overflows", || {
        let counter = hosts[0].sh("nstat --ignore --noupdate --zeros TcpExtListenOverflows");
        counter.split_whitespace().nth(2).unwrap() != "0"
    });
    first.signal(Signal::SIGCONT);
    assert_all_ok(others);
    let first = first.wait();
    assert!(first.assert_ok().stderr.contains("[backlog-overflow]"), "{first:?}");
}

#[test]
#[ignore = "needs root"]
fn more_ranks_than_a_unix_queue_holds_still_count_as_one_host() {
    let hosts = Lab::new().cluster(1);
    hosts[0].sysctl("net.core.somaxconn", "8");
    on_hosts(&hosts, 40, |rank| {
        let group = Group::join(&at_root(), rank, 40).unwrap();
        assert_eq!(group.host_count(), 1);
        group.send(0, 0, &[rank as u8]).unwrap();
        for from in (0..40).filter(|_| rank == 0) {
            assert_eq!(group.recv_vec(from, 0).unwrap().1, [from as u8]);
        }
        group.barrier().unwrap();
    });
}
