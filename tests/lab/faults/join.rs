//! Ranks that reach each other, and still cannot form a group.

use rankwire_tests::rankwire;

use super::*;

/// Two ranks a host, which claim what `claim` gives for their place.
fn claiming(cluster: &Cluster, claim: impl Fn(usize) -> (usize, usize)) -> Job {
    Job::new(&cluster.hosts, 2, |place, _| {
        let ((rank, nranks), root) = (claim(place), cluster.root());
        rankwire(&format!("check --root {root} --rank {rank} --nranks {nranks} --timeout 20"))
    })
    .env("RANKWIRE_LOG", "info")
}

/// Starts the ranks that need no root, and rank 0 once they all wait for it.
fn run_with_root_last(job: &Job) -> Vec<Outcome> {
    let others: Vec<_> = job.ranks[1..].iter().map(|rank| rank.spawn()).collect();
    // Long enough for their retries to have slowed down.
    sleep(seconds(4.0));
    [job.ranks[0].spawn()].into_iter().chain(others).map(Process::wait).collect()
}

#[test]
#[ignore = "needs root"]
fn missing_ranks_are_named_as_ranges_by_all_that_came() {
    Cluster::each(3, |cluster| {
        let mut job = cluster.check(3, "--timeout 2");
        job.ranks.drain(5..);
        drop(job.ranks.remove(1));
        for rank in job.run() {
            assert_fails(&rank, "missing-ranks", "1,5-8", &["ranks 0,2-4 joined", "2 hosts"]);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_leader_that_has_joined_and_stopped_is_named_in_place_of_the_rank_behind_it() {
    let cluster = Cluster::new(2);
    let job = cluster.check(2, "--timeout 8");
    let [top, beside, leader] = [0, 1, 2].map(|rank| start_linked(&job, rank));
    let status = || cluster.hosts[0].rankwire("status").run().json();
    wait_until("only rank 3 is missing", || {
        status()["jobs"][0]["ranks"][0]["waits"][0]["for"] == "3"
    });
    leader.signal(Signal::SIGSTOP);
    let _behind = job.ranks[3].spawn();
    for rank in [top, beside].map(Process::wait) {
        assert_fails(&rank, "peer-stalled", "2", &["rank 2 (node1", "rank 3 of 4 has not joined"]);
    }
}

#[test]
#[ignore = "needs root"]
fn two_processes_claim_one_rank() {
    Cluster::each(2, |cluster| {
        let ranks = run_with_root_last(&claiming(&cluster, |place| (place % 2, 4)));
        for rank in &ranks {
            let twice = rank.json()["diagnosis"]["peer"]["rank"].as_u64().unwrap_or(0) as usize;
            let first = format!("node0, pid {}", ranks[twice].pid);
            let second = format!("node1, pid {}", ranks[twice + 2].pid);
            assert_fails(rank, "duplicate-rank", &twice.to_string(), &[&first, &second]);
            assert!(rank.elapsed < seconds(15.0));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn ranks_disagree_on_the_size() {
    Cluster::each(3, |cluster| {
        let ranks = run_with_root_last(&claiming(&cluster, |place| (place, 6 + place % 2)));
        for rank in &ranks {
            for text in ["says 6", "says 7", ", pid"] {
                rank.assert_cause("size-mismatch").assert_mentions(text);
            }
            assert!(rank.elapsed < seconds(15.0));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_setting_reaches_one_host_only() {
    Cluster::each(2, |cluster| {
        let job = cluster.check(2, "").map(|rank, program| match rank {
            0 => program.env("NCCL_IB_DISABLE", "1"),
            _ => program,
        });
        for rank in job.run() {
            let texts = ["NCCL_IB_DISABLE=1 on rank 0 (node0)", "on ranks 1-3"];
            assert_fails(&rank, "settings-mismatch", "0", &texts);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn an_interface_is_absent_or_down_or_has_no_address() {
    let lab = Lab::new();
    let cluster = Cluster::of(lab.cluster(1), false);
    let host = &cluster.hosts[0];
    host.add_nic("bare0", &lab.switch(), &[]);
    host.add_nic("down0", &lab.switch(), &["10.1.0.1/24"]);
    host.ip("link set dev down0 down");
    for (name, why) in [("ib0", "is absent"), ("down0", "is down"), ("bare0", "no address")] {
        for rank in cluster.check(2, "").env("NCCL_SOCKET_IFNAME", name).run() {
            let setting = format!("NCCL_SOCKET_IFNAME={name:?}");
            assert_fails(&rank, "no-interface", "", &[&setting, "environment", why, "eth0"]);
            assert!(rank.elapsed < SOON);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_leader_that_cannot_reach_its_parent_is_relayed_and_says_why() {
    Cluster::each(2, |cluster| {
        let rule = format!("iifname eth0 tcp dport != {ROOT_PORT} tcp flags syn drop");
        cluster.hosts[0].filter("input", &rule);
        let job = cluster.check(2, "--timeout 3");
        let top = start_linked(&job, 0);
        let mut ranks = Job { ranks: job.ranks[1..].to_vec() }.run();
        ranks.push(top.wait());
        let texts = ["(node1, pid", "cannot reach rank 0 (node0", "accept queue is empty"];
        assert_survives(&ranks, "no-answer", &texts);
    });
}
