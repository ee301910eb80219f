//! Measurements of simulated rails, whose hosts' true qualities are known.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use super::super::*;
use super::SEEDS;
use super::forecast::plan;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    SendsSlowly,
    ReceivesSlowly,
    Lossy,
    Far,
    SmallMtu,
}

/// Runs all rounds, and gives the bad hosts and how many rounds there were. One transfer in ten is
/// disturbed by something else.
fn measure(rng: &mut Rng, flaws: &[Option<Flaw>]) -> (Vec<usize>, usize) {
    let (mut trials, mut rounds_made) = (Trials::new((0..flaws.len()).collect()), 0);
    loop {
        let rounds = trials.next_rounds();
        if rounds.is_empty() {
            let faults = trials.faults(&plan(flaws.len(), 1, Scope::CHECK), "eth0");
            return (faults.iter().map(|fault| fault.bad_host().unwrap()).collect(), rounds_made);
        }
        for round in rounds {
            rounds_made += 1;
            let busy: BTreeSet<_> = round.iter().flat_map(|t| [t.from, t.to]).collect();
            assert_eq!(busy.len(), 2 * round.len(), "a host is in two transfers at once");
            for transfer in round {
                let [sender, receiver] = [transfer.from, transfer.to].map(|host| flaws[host]);
                let has = |flaw| [sender, receiver].contains(&Some(flaw));
                let is_slow =
                    sender == Some(Flaw::SendsSlowly) || receiver == Some(Flaw::ReceivesSlowly);
                let noise = if rng.u8(..10) == 0 { 20.0 } else { 1.0 + rng.f64() * 0.2 };
                let round_trip = Duration::from_micros(if has(Flaw::Far) { 5000 } else { 50 });
                let sample = Sample {
                    bandwidth: Some(if is_slow { 1e9 } else { 1e10 } / noise),
                    round_trip: Some(round_trip.mul_f64(noise)),
                    loss: Some(if has(Flaw::Lossy) { 0.02 + rng.f64() * 0.05 } else { 0.0 }),
                    mtu: Some(if has(Flaw::SmallMtu) { 1500 } else { 9000 }),
                };
                trials.record(transfer, sample);
            }
        }
    }
}

#[test]
fn the_outliers_are_the_hosts_with_a_flaw_and_the_rounds_do_not_grow() {
    use Flaw::*;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut flaws = vec![None; if seed == 0 { 4000 } else { rng.usize(4..100) }];
        for _ in 0..rng.usize(..=flaws.len() / 4) {
            let host = rng.usize(..flaws.len());
            flaws[host] = rng.choice([SendsSlowly, ReceivesSlowly, Lossy, Far, SmallMtu]);
        }
        let expected: Vec<_> = (0..flaws.len()).filter(|&host| flaws[host].is_some()).collect();
        let (bad, rounds) = measure(rng, &flaws);
        assert_eq!(bad, expected, "seed {seed}");
        assert!(rounds <= 24, "seed {seed}: {rounds} rounds");
    }
}

#[test]
fn every_host_first_meets_three_partners_in_both_directions() {
    for count in 1..40 {
        let transfers = Trials::new((0..count).collect()).next_rounds().concat();
        for host in 0..count {
            let sent = transfers.iter().filter(|t| t.from == host).map(|t| t.to);
            let received = transfers.iter().filter(|t| t.to == host).map(|t| t.from);
            let (sent, received) = (BTreeSet::from_iter(sent), BTreeSet::from_iter(received));
            assert!(sent == received && sent.len() >= 3.min(count - 1), "{host} of {count}");
        }
    }
}
