//! Measures a rail in rounds, and finds the hosts that are much worse than the rest.
//!
//! In a round each host is in one transfer at most. Every host first meets three partners, in both
//! directions. A bad host drags its partners down, so a host is judged by its best transfer. One
//! that still looks bad is tried again with good partners, and is an outlier only if it stays bad.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Fault, Plan, Subject};
use crate::Cause;

const PARTNERS: usize = 3;
/// How many more partners a suspect gets.
const RETRIALS: usize = 4;
/// A host is slow if the median is this many times as fast. The noisier the rail, the more it takes.
const SLOWER: [f64; 2] = [1.6, 4.0];
/// The noise that is allowed for, as a power of the usual ratio between a host and the median.
const DEVIATIONS: i32 = 6;
/// A round trip is long if it is this many times the median, and longer by `LATER_BY`.
const LATER: u32 = 4;
const LATER_BY: Duration = Duration::from_micros(500);
const MOST_LOSS: f64 = 0.01;

/// Bytes that one host sends another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The sender.
    pub from: usize,
    /// The receiver.
    pub to: usize,
}

/// What one transfer has shown. What could not be measured is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// Bits a second.
    pub bandwidth: Option<f64>,
    /// The shortest round trip.
    pub round_trip: Option<Duration>,
    /// The share of a slow train of packets that had to be sent again.
    pub loss: Option<f64>,
    /// The largest packet that TCP would send, in bytes.
    pub mtu: Option<u32>,
}

/// What is known of one host on one rail.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Quality {
    /// The host.
    pub host: usize,
    /// The best that it has sent at, in bits a second.
    pub send: f64,
    /// The best that it has received at.
    pub receive: f64,
    /// Its shortest round trip.
    pub round_trip: Option<Duration>,
    /// Its usual loss, in the worse direction.
    pub loss: Option<f64>,
    /// Its largest path MTU.
    pub mtu: Option<u32>,
}

/// The measurement of one rail. Every host keeps the same one.
#[derive(Debug)]
pub struct Trials {
    hosts: Vec<usize>,
    /// By place in `hosts`: what it has sent, and what it has received.
    samples: Vec<[Vec<Sample>; 2]>,
    /// By place in `hosts`: whether it is being tried. A suspect's partner is not.
    on_trial: Vec<bool>,
    stage: usize,
}

/// What most hosts of a rail achieve.
struct Norm {
    bandwidth: f64,
    least_bandwidth: f64,
    round_trip: Option<Duration>,
    mtu: Option<u32>,
}

impl Trials {
    /// For these hosts, in ascending order.
    pub fn new(hosts: Vec<usize>) -> Self {
        let (samples, on_trial) = (vec![Default::default(); hosts.len()], vec![true; hosts.len()]);
        Self { hosts, samples, on_trial, stage: 0 }
    }

    /// The rounds to make next, or none at the end. [`record`](Self::record) them before asking again.
    pub fn next_rounds(&mut self) -> Vec<Vec<Transfer>> {
        self.stage += 1;
        let matchings = match self.stage {
            _ if self.hosts.len() < 2 => Vec::new(),
            1 => first_matchings(self.hosts.len()),
            stage if stage <= 1 + RETRIALS => self.retrial(stage),
            _ => Vec::new(),
        };
        let round = |pairs: &[[usize; 2]], sender: usize| {
            let transfer = |pair: &[usize; 2]| Transfer {
                from: self.hosts[pair[sender]],
                to: self.hosts[pair[1 - sender]],
            };
            pairs.iter().map(transfer).collect()
        };
        matchings.iter().flat_map(|pairs| [round(pairs, 0), round(pairs, 1)]).collect()
    }

    /// Takes what a transfer has shown.
    pub fn record(&mut self, transfer: Transfer, sample: Sample) {
        for (direction, host) in [transfer.from, transfer.to].iter().enumerate() {
            if let Ok(place) = self.hosts.binary_search(host)
                && self.on_trial[place]
            {
                self.samples[place][direction].push(sample);
            }
        }
    }

    /// What is known of each host.
    pub fn qualities(&self) -> Vec<Quality> {
        let quality = |(&host, directions): (&usize, &[Vec<Sample>; 2])| {
            let both = || directions.iter().flatten();
            let [send, receive] = directions.each_ref().map(|samples| {
                samples.iter().filter_map(|sample| sample.bandwidth).fold(0.0, f64::max)
            });
            // Loss comes by chance, so the best transfer of a lossy host may well have none.
            let losses = directions.iter().filter_map(|samples| {
                median(samples.iter().filter_map(|sample| Some(-sample.loss?))).map(f64::abs)
            });
            Quality {
                host,
                send,
                receive,
                round_trip: both().filter_map(|sample| sample.round_trip).min(),
                loss: losses.reduce(f64::max),
                mtu: both().filter_map(|sample| sample.mtu).max(),
            }
        };
        self.hosts.iter().zip(&self.samples).map(quality).collect()
    }

    /// The outliers, and any loss that the whole rail has.
    pub fn faults(&self, plan: &Plan, rail: &str) -> Vec<Fault> {
        let qualities = self.qualities();
        let norm = Norm::of(&qualities);
        let faults = qualities.iter().filter_map(|quality| {
            let what = norm.complaint(quality)?;
            Some(Fault::new(plan, Subject::Host(quality.host), Cause::LimitExceeded, what))
        });
        let likely =
            "a bad cable or port, a link at the wrong speed or MTU, or other traffic on it";
        Fault::fold(
            plan,
            faults
                .map(|fault| Fault { likely: Some(likely.into()), ..fault.on_rail(rail) })
                .collect(),
        )
    }

    /// Gives each suspect a good partner, and another one than last time.
    fn retrial(&mut self, stage: usize) -> Vec<Vec<[usize; 2]>> {
        let qualities = self.qualities();
        let norm = Norm::of(&qualities);
        self.on_trial = qualities.iter().map(|quality| norm.complaint(quality).is_some()).collect();
        let (suspects, mut good): (Vec<_>, Vec<_>) =
            (0..qualities.len()).partition(|&place| self.on_trial[place]);
        if good.is_empty() {
            return Vec::new();
        }
        let turn = stage % good.len();
        good.rotate_left(turn);
        // With more suspects than this, the fault is the rail's.
        let batches = suspects.chunks(good.len()).take(2);
        batches.map(|batch| batch.iter().zip(&good).map(|(&s, &g)| [s, g]).collect()).collect()
    }
}

/// Sets of disjoint pairs, in which each of `count` hosts meets [`PARTNERS`] others, or all there are.
fn first_matchings(count: usize) -> Vec<Vec<[usize; 2]>> {
    // Rounds of a round-robin tournament. With an odd count one host rests in each.
    let circle = (count - 1) | 1;
    let wanted = circle.min(PARTNERS + count % 2);
    let turns: BTreeSet<_> = (0..wanted).map(|n| n * circle / wanted).collect();
    let matching = |turn: usize| {
        let across = (1..=circle / 2).map(|n| [(turn + n) % circle, (turn + circle - n) % circle]);
        across.chain((circle < count).then_some([turn, circle])).collect()
    };
    turns.into_iter().map(matching).collect()
}

impl Quality {
    /// What it achieves in its slower direction.
    pub fn bandwidth(&self) -> f64 {
        self.send.min(self.receive)
    }
}

impl Norm {
    /// Where the hosts fall into two equal halves, the better half is the norm.
    fn of(qualities: &[Quality]) -> Self {
        let bandwidths = || qualities.iter().map(Quality::bandwidth).filter(|&rate| rate > 0.0);
        let bandwidth = median(bandwidths()).unwrap_or(0.0);
        let deviation = median(bandwidths().map(|rate| (rate / bandwidth).max(bandwidth / rate)));
        let slower = deviation.unwrap_or(1.0).powi(DEVIATIONS).clamp(SLOWER[0], SLOWER[1]);
        let round_trips = qualities.iter().filter_map(|q| Some(-q.round_trip?.as_secs_f64()));
        Self {
            bandwidth,
            least_bandwidth: bandwidth / slower,
            round_trip: median(round_trips).map(|seconds| Duration::from_secs_f64(seconds.abs())),
            mtu: median(qualities.iter().filter_map(|q| q.mtu.map(f64::from)))
                .map(|mtu| mtu as u32),
        }
    }

    fn complaint(&self, quality: &Quality) -> Option<String> {
        let mut complaints = Vec::new();
        if let Some(loss) = quality.loss.filter(|&loss| loss >= MOST_LOSS) {
            complaints.push(format!("loses {:.1}% of packets", loss * 100.0));
        }
        let verb = if quality.send <= quality.receive { "sends" } else { "receives" };
        if quality.bandwidth() == 0.0 {
            complaints.push(format!("{verb} nothing in the time allowed"));
        } else if quality.bandwidth() < self.least_bandwidth {
            let [own, usual] = [quality.bandwidth(), self.bandwidth].map(show_bandwidth);
            complaints.push(format!("{verb} at {own}, against a median of {usual}"));
        }
        if let (Some(own), Some(usual)) = (quality.round_trip, self.round_trip)
            && own > usual.saturating_mul(LATER).max(usual + LATER_BY)
        {
            complaints.push(format!("has a round trip of {own:.1?}, against {usual:.1?}"));
        }
        if let (Some(own), Some(usual)) = (quality.mtu, self.mtu)
            && own < usual
        {
            complaints.push(format!("has a path MTU of {own}, against {usual}"));
        }
        (!complaints.is_empty()).then(|| complaints.join("; "))
    }
}

/// Bits a second, such as `9.41 Gbit/s`.
pub fn show_bandwidth(bits: f64) -> String {
    match bits {
        1e9.. => format!("{:.2} Gbit/s", bits / 1e9),
        1e6.. => format!("{:.1} Mbit/s", bits / 1e6),
        _ => format!("{:.0} kbit/s", bits / 1e3),
    }
}

/// The middle value, or the higher of the two. Negate the values for the lower.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
