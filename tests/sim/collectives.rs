//! The right bytes, whatever the layout, the order of arrival and the size.

use fastrand::Rng;
use rankwire_tests::sim::{Scenario, Script};

use crate::seeds;

const SMALL: &[usize] = &[0, 1, 7, 100, 3000];
/// Either side of where a collective leaves the tree, and of where a message is no longer pushed.
const EDGES: &[usize] = &[0, 65_500, 65_536, 65_537, 131_072, 131_073];
const CHUNKS: &[usize] = &[1 << 20, (1 << 20) + 1, 2_500_000];

fn play(scenario: &Scenario, steps: usize, sizes: &[usize]) {
    let nranks = scenario.launches.len() as u32;
    let script = Script::random(&mut Rng::with_seed(scenario.seed), steps, nranks, sizes);
    let run = scenario.run(async |world| script.play(&world).await);
    assert!(run.endings.iter().all(|ending| ending.error.is_none()), "{script:?}\n{run}");
    let last = run.endings.iter().filter_map(|ending| ending.gone_at).max().unwrap();
    assert!(last.as_millis() < 900, "a healthy job waited for a timer\n{script:?}\n{run}");
}

#[test]
fn small_calls_on_any_layout() {
    seeds(1500).for_each(|seed| play(&Scenario::any_layout(seed, 12), 8, SMALL));
}

#[test]
fn calls_at_the_thresholds() {
    seeds(200).for_each(|seed| play(&Scenario::any_layout(seed, 14), 6, EDGES));
}

#[test]
fn calls_of_several_chunks() {
    seeds(30).for_each(|seed| play(&Scenario::any_layout(seed, 7), 4, CHUNKS));
}

#[test]
fn more_hosts_than_one_parent_takes() {
    seeds(30).for_each(|seed| play(&Scenario::any_layout(seed, 150), 6, &[0, 300, 70_000]));
}
