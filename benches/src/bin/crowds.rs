//! What a rank's calls cost among many waiting threads, requests and groups.

use std::thread::scope;
use std::time::Duration;

use rankwire::{Config, Group, UniqueId};
use rankwire_benches::{Cell, Report, Table, ratio, sample_in_turn, time};

const RUNS: usize = 5;
const ROUND_TRIPS: u32 = 5000;

fn main() {
    let headers = ["work", "few", "each", "many", "each", "growth"];
    let mut table = Table::new("The cost of one, among few and among many", headers);
    let mut row = |name: &str, [few, many]: [u32; 2], work: fn(u32) -> Duration| {
        let [among_few, among_many] = sample_in_turn(RUNS, [&mut || work(few), &mut || work(many)]);
        table.row([
            name.into(),
            Cell::Count(few.into()),
            among_few.into(),
            Cell::Count(many.into()),
            among_many.into(),
            Cell::AtMost(ratio(among_many, among_few), 2.0),
        ]);
    };
    row("a round trip, by idle waiters", [1, 160], round_trip_among_waiters);
    row("a posted receive, matched", [4_000, 60_000], match_posted_receives);
    row("a group with a receive, closed", [2_000, 32_000], close_groups);
    row("a small send, ahead of its receiver", [4_000, 300_000], stream);
    Report::new("crowds").add(table);
}

/// Runs `rank` on both ranks of a job, and gives what rank 0 measured.
fn pair(rank: impl Fn(&Group) -> rankwire::Result<Duration> + Sync) -> Duration {
    let config = Config::new().interfaces("lo");
    let id = UniqueId::new(&config).expect("loopback works");
    let run = |number| {
        let measured = Group::init(&config, &id, number, 2).and_then(|group| rank(&group));
        measured.unwrap_or_else(|error| panic!("{error}"))
    };
    scope(|scope| {
        scope.spawn(|| run(1));
        run(0)
    })
}

/// How long each of `count` takes, where `work` does them all.
fn each(count: u32, work: impl FnOnce() -> rankwire::Result<()>) -> rankwire::Result<Duration> {
    let mut result = Ok(());
    let elapsed = time(|| result = work());
    result.map(|()| elapsed / count)
}

fn round_trip_among_waiters(waiters: u32) -> Duration {
    pair(|group| {
        let (me, tags) = (group.rank(), 1..=waiters as i32);
        scope(|scope| {
            tags.clone().for_each(|tag| drop(scope.spawn(move || group.recv_vec(me, tag))));
            std::thread::sleep(Duration::from_millis(100));
            group.barrier()?;
            let round_trip = |_| match me {
                0 => group.send(1, 0, &[]).and_then(|()| group.recv(1, 0, &mut []).map(drop)),
                _ => group.recv(0, 0, &mut []).and_then(|_| group.send(0, 0, &[])),
            };
            let measured = each(ROUND_TRIPS, || (0..ROUND_TRIPS).try_for_each(round_trip));
            tags.into_iter().try_for_each(|tag| group.send(me, tag, &[]))?;
            measured
        })
    })
}

fn match_posted_receives(count: u32) -> Duration {
    pair(|group| {
        each(count, || {
            let mut tags = 0..count as i32;
            if group.rank() == 1 {
                group.barrier()?;
                return tags.try_for_each(|tag| group.send(0, tag, &[]));
            }
            let posted: Vec<_> =
                tags.map(|tag| group.irecv_vec(1, tag)).collect::<Result<_, _>>()?;
            group.barrier()?;
            posted.into_iter().try_for_each(|mut receive| receive.wait().map(drop))
        })
    })
}

fn close_groups(count: u32) -> Duration {
    pair(|group| {
        let mut parts = Vec::new();
        for _ in 0..count {
            let part = group.split(0, 0)?.expect("it has a colour");
            parts.push((part.irecv_vec(None, 0)?, part));
        }
        group.barrier()?;
        each(count, || parts.iter().try_for_each(|(_, part)| part.close()))
    })
}

fn stream(count: u32) -> Duration {
    pair(|group| {
        group.barrier()?;
        each(count, || {
            (0..count).try_for_each(|_| match group.rank() {
                0 => group.recv(1, 0, &mut [0; 8]).map(drop),
                _ => group.send(0, 0, &[0; 8]),
            })
        })
    })
}
