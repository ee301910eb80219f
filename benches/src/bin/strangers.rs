//! What strangers cost a join. Four ranks on two hosts wait, with connections held against each of
//! their listeners. A fifth then comes, and the time is that of its join and of the first barrier.

use std::thread::sleep;
use std::time::Duration;

use rankwire_benches::{Cell, Report, Table, ratio, sample_in_turn};
use rankwire_tests::{Host, Job, Lab, Strangers};

const HELD: usize = 1000;
const RUNS: usize = 15;
/// Long enough for the ranks to have checked in, or to have taken in the strangers.
const SETTLE: Duration = Duration::from_millis(150);

fn main() {
    let hosts = Lab::new().cluster(3);
    let [none, silent, garbage] = sample_in_turn(
        RUNS,
        [
            &mut || join(&hosts, |_| ()),
            &mut || join(&hosts, |strangers| strangers.stay_silent(HELD)),
            &mut || join(&hosts, |strangers| strangers.send_garbage(HELD)),
        ],
    );
    let title = format!("The last rank's join, with {HELD} strangers at every listener");
    let mut table = Table::new(title, ["strangers", "without", "with", "cost"]);
    for (kind, time) in [("silent", silent), ("garbage", garbage)] {
        table.row([kind.into(), none.into(), time.into(), Cell::AtMost(ratio(time, none), 1.2)]);
    }
    Report::new("strangers").add(table);
}

fn join<T>(hosts: &[Host], hold: impl Fn(&Strangers) -> T) -> Duration {
    let places = [0, 0, 1, 1, 2].map(|host| hosts[host].clone());
    let mut job = Job::check(&places, 1, "--root 10.0.0.1:29500 --bytes 8");
    let last = job.ranks.remove(4);
    let waiting = job.spawn();
    sleep(SETTLE);
    let _held = [0, 1].map(|at| hold(&Strangers::at(&hosts[at], [10, 0, 0, 1 + at as u8], 5)));
    sleep(SETTLE);
    let report = last.run().assert_ok().json();
    waiting.wait().iter().for_each(|rank| _ = rank.assert_ok());
    let step = |name| report["seconds"][name].as_f64().expect("the time of a step");
    Duration::from_secs_f64(step("join") + step("barrier"))
}
