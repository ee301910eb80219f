//! The right bytes, whatever the layout, the order of arrival and the size.

use fastrand::Rng;
use rankwire_proto::group::Collective;
use rankwire_tests::sim::{Scenario, Script, Step};

use crate::{SECOND, blocks, seeds};

const SMALL: &[usize] = &[0, 1, 7, 100, 3000];
/// Either side of where a collective leaves the tree, and of where a message is no longer pushed.
const EDGES: &[usize] = &[0, 65_500, 65_536, 65_537, 131_072, 131_073];
const CHUNKS: &[usize] = &[1 << 20, (1 << 20) + 1, 2_500_000];

fn play(scenario: &Scenario, steps: usize, sizes: &[usize]) {
    let nranks = scenario.launches.len() as u32;
    let script = Script::random(&mut Rng::with_seed(scenario.seed), steps, nranks, sizes);
    let run = scenario.run(async |world| script.play(&world).await);
    assert!(run.endings.iter().all(|ending| ending.error.is_none()), "{script:?}\n{run}");
    let last = run.endings.iter().filter_map(|ending| ending.gone_at).max().unwrap_or_default();
    assert!(last.as_millis() < 900, "a healthy job waited for a timer\n{script:?}\n{run}");
}

#[test]
fn small_calls_on_any_layout() {
    seeds(1000).for_each(|seed| play(&Scenario::any_layout(seed, 12), 8, SMALL));
}

#[test]
fn calls_at_the_thresholds() {
    seeds(100).for_each(|seed| play(&Scenario::any_layout(seed, 14), 6, EDGES));
}

#[test]
fn calls_of_several_chunks() {
    seeds(20).for_each(|seed| play(&Scenario::any_layout(seed, 7), 4, CHUNKS));
}

#[test]
fn more_hosts_than_one_parent_takes() {
    seeds(20).for_each(|seed| play(&Scenario::any_layout(seed, 150), 6, &[0, 300, 70_000]));
}

#[test]
fn sockets_that_take_a_few_bytes_at_a_time() {
    for seed in seeds(200) {
        let mut scenario = Scenario::any_layout(seed, 6);
        scenario.pipes.window = 90;
        play(&scenario, 6, &[0, 1, 300]);
    }
}

#[test]
fn a_seed_repeats_its_run() {
    let script = Script::random(&mut Rng::with_seed(1), 8, 9, EDGES);
    let run = |seed| Scenario::new(seed, blocks(3, 3)).run(async |world| script.play(&world).await);
    assert_eq!(run(5), run(5));
    assert_ne!(run(5).endings, run(6).endings);
}

#[test]
fn a_root_runs_ahead_of_a_slow_rank_but_only_so_far() {
    for (len, ahead) in [(8, 256), (64 << 10, 16)] {
        let run = Scenario::new(len as u64, blocks(3, 2)).run(async |world| {
            world.sleep(SECOND * u32::from(world.rank() == 5)).await;
            for number in 0..2 * ahead + 9 {
                Step::Broadcast(1, len).play(&world, number).await?;
                assert!(world.rank() != 1 || (world.now() < SECOND) == (number < ahead));
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn no_nic_carries_more_than_a_few_times_the_result() {
    let len = 34 << 16;
    for (collective, most) in [(Collective::Allgather, 2.1), (Collective::Broadcast(7), 3.1)] {
        let run = Scenario::calm(blocks(17, 2))
            .run(async |world| world.collective(collective, vec![0; len]).await.map(drop));
        run.assert_ok();
        let load = run.busiest_nic as f64 / len as f64;
        assert!((1.0..most).contains(&load), "{collective:?} puts {load} times it on one NIC");
    }
}

#[test]
fn an_alltoall_of_several_slices() {
    for seed in seeds(12) {
        let scenario = Scenario::any_layout(seed, 11);
        let cell = 4_500_001 / scenario.launches.len();
        let run = scenario.run(async |world| Step::Alltoall(cell).play(&world, 0).await);
        assert!(run.endings.iter().all(|ending| ending.error.is_none()), "{run}");
    }
}
