//! The join: its tree, its table and its verdicts.

use rankwire_proto::Cause;
use rankwire_tests::sim::{Fault, Launch, Root, Run, Scenario};

use crate::{MS, SECOND, assert_all_fail, blocks, seeds};

fn join(scenario: &Scenario) -> Run {
    scenario.run(async |world| world.barrier().await)
}

#[test]
fn every_rank_learns_who_is_where() {
    for seed in seeds(100) {
        let scenario = Scenario::any_layout(seed, 40);
        let launches = &scenario.launches;
        let run = scenario.run(async |world| {
            let hosts = world.members.hosts();
            for Launch { rank, host, .. } in launches {
                let contact = world.members.table().contact(*rank).unwrap();
                assert_eq!((contact.pid, contact.host), (*rank, format!("node{host}")));
                let mates = launches.iter().filter(|mate| mate.host == *host).map(|mate| mate.rank);
                assert_eq!(hosts.ranks(hosts.host_of(*rank)), mates.collect::<Vec<_>>());
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn ranks_may_come_long_before_the_root() {
    let mut scenario = Scenario::calm(blocks(3, 3));
    scenario.launches[0].start = 15 * SECOND;
    join(&scenario).assert_ok();
}

#[test]
fn no_rank_holds_more_than_64_links() {
    let most_links = |run: &Run| run.endings.iter().map(|ending| ending.remote_links).max();
    let mut scenario = Scenario::calm(0..1200);
    let run = join(&scenario);
    run.assert_ok();
    assert_eq!(most_links(&run), Some(33));

    // Their children have to find other parents.
    (1..12).for_each(|index| scenario.launches[index].unreachable = true);
    let run = join(&scenario);
    run.assert_ok();
    assert!((34..=64).contains(&most_links(&run).unwrap()));
}

#[test]
fn a_top_that_cannot_be_reached_is_relayed_to_and_named_in_a_finding() {
    let mut scenario = Scenario::calm(blocks(3, 2));
    scenario.launches[0].unreachable = true;
    let run = join(&scenario);
    run.assert_ok();
    let finding = &run.endings[2].findings[0];
    assert_eq!((finding.cause, finding.peer.rank), (Cause::NoAnswer, Some(0)), "{finding}");
}

#[test]
fn missing_ranks_are_named_on_every_rank() {
    for seed in seeds(20) {
        let mut scenario = Scenario::new(seed, blocks(40, 2));
        scenario.launches.retain(|launch| ![6, 7, 8, 79].contains(&launch.rank));
        let run = join(&scenario);
        assert_all_fail(&run, Cause::MissingRanks, "6-8,79", 20 * SECOND + 20 * MS);
        assert!(run.endings.iter().all(|ending| ending.warnings.len() == 1), "{run}");
    }
}

#[test]
fn a_leader_that_stops_after_joining_is_named_and_not_the_ranks_that_come_through_it() {
    // Hosts come in order, so 1 hangs under the top, 33 under 1, and 1057 under 33.
    for (host, stopped) in [(1, true), (33, true), (33, false)] {
        let mut scenario = Scenario::calm(blocks(1060, 2));
        for launch in &mut scenario.launches {
            launch.start = if launch.rank == 2119 { 2 * SECOND } else { MS / 4 * launch.host };
        }
        let leader = 2 * host;
        let fault = if stopped { Fault::Stop(leader, None) } else { Fault::Cut(host as u32, None) };
        let run = join(&scenario.with_fault(SECOND, fault));
        let beside_it = |(process, _): &(usize, _)| stopped || process / 2 != host;
        for (_, ending) in run.survivors().filter(beside_it) {
            let error = ending.error.as_ref().unwrap();
            assert_eq!(error.ranks.to_string(), leader.to_string(), "{error}");
        }
        if !stopped {
            assert_eq!(run.endings[0].error.as_ref().unwrap().cause, Cause::LinkLost);
            continue;
        }
        for error in [&run.endings[0].warnings[0], run.endings[0].error.as_ref().unwrap()] {
            assert_eq!((error.cause, error.peer.rank), (Cause::PeerStalled, Some(leader as u32)));
            assert!(error.to_string().contains("rank 2119 of 2120 has not joined"), "{error}");
        }
    }
}

#[test]
fn a_leader_that_resumes_during_the_roll_call_lets_its_ranks_join() {
    // The last rank comes while the leader is stopped: on its host, or on a host under it.
    for (hosts, late) in [(3, 3), (34, 67)] {
        for pause in (19_100..20_000).step_by(200) {
            let mut scenario = Scenario::calm(blocks(hosts, 2));
            for launch in &mut scenario.launches {
                launch.start = if launch.rank == late { 2 * SECOND } else { MS * launch.host };
            }
            join(&scenario.with_fault(SECOND, Fault::Stop(2, Some(MS * pause)))).assert_ok();
        }
    }
}

#[test]
fn a_rank_that_comes_during_the_roll_call_is_not_called_missing() {
    let mut scenario = Scenario::calm(0..4);
    scenario.launches.pop();
    scenario.launches[2].start = 20_500 * MS;
    let run = join(&scenario.with_fault(19 * SECOND, Fault::Stop(1, Some(2 * SECOND))));
    assert_all_fail(&run, Cause::MissingRanks, "3", 22 * SECOND);
}

#[test]
fn a_wrong_launch_fails_at_once_on_every_rank() {
    for seed in seeds(50) {
        let wrong = |mistake: &dyn Fn(&mut Launch)| {
            let mut scenario = Scenario::new(seed, blocks(3, 2));
            mistake(&mut scenario.launches[5]);
            join(&scenario)
        };
        assert_all_fail(&wrong(&|launch| launch.rank = 1), Cause::DuplicateRank, "1", SECOND);
        let run = wrong(&|launch| launch.agreed = vec![("A".into(), "1".into())]);
        assert_all_fail(&run, Cause::SettingsMismatch, "5", SECOND);
        for ending in wrong(&|launch| launch.nranks = 7).endings {
            let error = ending.error.unwrap();
            assert!(error.cause == Cause::SizeMismatch && error.ranks.contains(5), "{error}");
        }
    }
}

#[test]
fn the_root_repeats_its_verdict_to_a_latecomer() {
    let mut scenario = Scenario { root: Root::Apart, ..Scenario::calm(0..4) };
    (scenario.launches[1].rank, scenario.launches[3].start) = (0, 10 * SECOND);
    assert_all_fail(&join(&scenario), Cause::DuplicateRank, "0", 11 * SECOND);
}

#[test]
fn a_rank_killed_while_others_are_awaited_is_named_at_once() {
    for seed in seeds(80) {
        let mut scenario = Scenario::new(seed, blocks(3, 3));
        scenario.launches.pop();
        let victim = seed as usize % 8;
        let run = join(&scenario.with_fault(SECOND, Fault::Kill(victim, 0)));
        assert_all_fail(&run, Cause::PeerExited, &victim.to_string(), SECOND + 300 * MS);
    }
}
