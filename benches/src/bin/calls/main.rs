//! Each public call between two ranks, through Rust and through C, beside a bare socket that moves
//! the same bytes. The ranks are two threads, on one lab host and then on two.

mod bare;

mod plan;
mod rust;
mod sys;

use std::sync::mpsc::channel;
use std::time::Duration;

use rankwire::{Config, Group, UniqueId};
use rankwire_benches::{Cell, Report, Table, ratio, sample_in_turn, time};
use rankwire_tests::{Host, Lab};

use crate::plan::{Call, Case, LARGEST, Rival};

fn main() {
    let lab = Lab::new();
    let hosts = lab.cluster(2);
    let mut report = Report::new("calls");
    report.add(measure("Two ranks on one host", [&hosts[0], &hosts[0]]));
    report.add(measure("Two ranks on two hosts", [&hosts[0], &hosts[1]]));
}

fn measure(title: &str, hosts: [&Host; 2]) -> Table {
    // The library is built, and loaded, before any wait starts.
    std::sync::LazyLock::force(&sys::LIBRARY);
    let (give, take) = channel();
    let second = hosts[1].spawn(move || run_rank(1, take.recv().expect("rank 0 sends the id")));
    let times = hosts[0].run(|| {
        let id = UniqueId::new(&Config::new()).expect("a root starts");
        give.send(id).expect("rank 1 waits for the id");
        run_rank(0, id)
    });
    second.join().expect("rank 1 ends");

    let headers = ["call", "buffer", "bare", "Rust", "C", "Rust/bare", "C/Rust"];
    let mut table = Table::new(title, headers);
    for (Case { name, call, bytes }, [bare, rust, c]) in plan::cases().zip(times) {
        let bare = call.has_bare_twin().then_some(bare);
        table.row([
            name.into(),
            bytes.map_or(Cell::Empty, |bytes| Cell::Bytes(bytes as u64)),
            bare.map_or(Cell::Empty, Cell::Time),
            rust.into(),
            c.into(),
            bare.map_or(Cell::Empty, |bare| Cell::Ratio(ratio(rust, bare))),
            Cell::Ratio(ratio(c, rust)),
        ]);
    }
    table
}

/// Both ranks go through the same cases, the same number of times.
fn run_rank(rank: u32, id: UniqueId) -> Vec<[Duration; 3]> {
    let group = Group::init(&Config::new(), &id, rank, 2).expect("the ranks join");
    let rivals: [Box<dyn Rival>; 3] = [
        Box::new(bare::Bare::new(&group)),
        Box::new(rust::Rust::new(&group).expect("Rust sets up")),
        Box::new(sys::C::new(&group).expect("C sets up")),
    ];
    let mut rivals = rivals.map(|rival| (rival, Vec::with_capacity(LARGEST)));
    let times = plan::cases().map(|case| {
        let mut samplers = rivals.each_mut().map(|(rival, data)| {
            data.resize(case.bytes.unwrap_or(0), 1);
            let group = &group;
            move || {
                group.barrier().expect("the ranks meet");
                batch(&mut **rival, case.call, case.repeats(), data)
            }
        });
        sample_in_turn(case.samples(), samplers.each_mut().map(|sample| sample as _))
    });
    times.collect()
}

fn batch(rival: &mut dyn Rival, call: Call, repeats: u32, data: &mut Vec<u8>) -> Duration {
    time(|| (0..repeats).for_each(|turn| rival.run(call, turn % 2, data))) / repeats
}
