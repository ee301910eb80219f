//! Times rankwire beside the real NCCL's bootstrap and bare TCP, in turn, on the same work.
//!
//! Each rank is a process and each host is a host of the lab. The ranks are a C++ program, in
//! `benches/yardstick`, which loads each library as a collective library would.

mod driver;
mod plan;
mod targets;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rankwire_benches::{Cell, Report, Table, ratio};

use driver::{Driver, Timings};
use plan::{Layout, Library, Operation};

/// Times rankwire beside the real NCCL's bootstrap and bare TCP. Needs root.
#[derive(Parser)]
struct Options {
    /// Each is HOSTSxRANKS_A_HOST. Add `:scatter` to deal ranks to the hosts in turn
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "2x1,64x1,8x8,32x8,128x8,7x3,13x5,8x8:scatter,11x7:scatter"
    )]
    layouts: Vec<Layout>,
    /// What to time
    #[arg(long, value_delimiter = ',', default_value = "nccl-nospin,rankwire,star")]
    libs: Vec<Library>,
    /// Also time rankwire with RANKWIRE_ENCRYPT=1
    #[arg(long)]
    encrypt: bool,
    /// Each is NAME:BYTES:ITERATIONS, from allgather, barrier, broadcast, pingpong, alltoall, split and storm.
    /// They follow init [default: all that the layout has time for]
    #[arg(long, value_delimiter = ',')]
    ops: Option<Vec<Operation>>,
    /// Jobs to take the median of, after one that warms up
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Seconds that one job may take
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// A librankwire.so to time in place of a fresh release build
    #[arg(long, value_name = "PATH")]
    rankwire: Option<PathBuf>,
}

fn main() -> ExitCode {
    let mut options = Options::parse();
    if options.encrypt && !options.libs.contains(&Library::RankwireTls) {
        options.libs.push(Library::RankwireTls);
    }
    let driver = Driver::build(&options);
    let mut report = Report::new("yardstick");
    let mut status = ExitCode::SUCCESS;
    for layout in &options.layouts {
        let mut operations = vec![Operation::init()];
        operations.extend(options.ops.clone().unwrap_or_else(|| layout.default_operations()));
        let timings = driver.run(layout, &operations);
        if !options.libs.iter().all(|&library| timings.finished(library)) {
            status = ExitCode::FAILURE;
        }
        report.add(tabulate(layout, &options.libs, &operations, &timings));
    }
    status
}

fn tabulate(
    layout: &Layout,
    libraries: &[Library],
    operations: &[Operation],
    timings: &Timings,
) -> Table {
    let comparisons: Vec<_> = COMPARISONS
        .iter()
        .filter(|comparison| comparison.needs.iter().all(|need| libraries.contains(need)))
        .collect();
    let headers =
        libraries.iter().map(Library::to_string).chain(comparisons.iter().map(|c| c.header.into()));
    let mut table =
        Table::new(layout.to_string(), ["operation".to_owned()].into_iter().chain(headers));

    for operation in operations {
        let times =
            libraries.iter().map(|&library| match timings.of(library, &operation.label()) {
                Some(time) => Cell::Time(time),
                None if timings.finished(library) => Cell::Empty,
                None => "failed".into(),
            });
        let ratios =
            comparisons.iter().map(|c| (c.cell)(layout, operation, timings).unwrap_or(Cell::Empty));
        table.row([operation.label().into()].into_iter().chain(times).chain(ratios));
    }
    let connects = libraries
        .iter()
        .map(|&library| timings.tcp_connects(library).map_or(Cell::Empty, Cell::Count));
    table.row(
        ["TCP connects".into()]
            .into_iter()
            .chain(connects)
            .chain(comparisons.iter().map(|_| Cell::Empty)),
    );
    table
}

/// A column of ratios.
struct Comparison {
    header: &'static str,
    needs: &'static [Library],
    cell: fn(&Layout, &Operation, &Timings) -> Option<Cell>,
}

const COMPARISONS: [Comparison; 4] = [
    Comparison {
        header: "speed-up",
        needs: &[Library::Rankwire, Library::NcclNospin],
        cell: speed_up,
    },
    Comparison {
        header: "cost / star",
        needs: &[Library::Rankwire, Library::Star],
        cell: cost_over_star,
    },
    Comparison {
        header: "cost of TLS",
        needs: &[Library::Rankwire, Library::RankwireTls],
        cell: cost_of_tls,
    },
    Comparison { header: "in allgathers", needs: &[Library::Rankwire], cell: cost_of_split },
];

fn speed_up(layout: &Layout, operation: &Operation, timings: &Timings) -> Option<Cell> {
    let ours = timings.of(Library::Rankwire, &operation.label())?;
    // NCCL has no alltoall: its callers send to every peer.
    let theirs =
        timings.of(Library::NcclNospin, &operation.label().replace("alltoall", "storm"))?;
    let speed_up = ratio(theirs, ours);
    Some(
        targets::speed_up(layout, operation)
            .map_or(Cell::Ratio(speed_up), |least| Cell::AtLeast(speed_up, least)),
    )
}

fn cost_over_star(_: &Layout, operation: &Operation, timings: &Timings) -> Option<Cell> {
    timings.ratio(Library::Rankwire, Library::Star, &operation.label()).map(Cell::Ratio)
}

fn cost_of_tls(_: &Layout, operation: &Operation, timings: &Timings) -> Option<Cell> {
    timings.ratio(Library::RankwireTls, Library::Rankwire, &operation.label()).map(Cell::Ratio)
}

fn cost_of_split(_: &Layout, operation: &Operation, timings: &Timings) -> Option<Cell> {
    let split = timings.of(Library::Rankwire, "split").filter(|_| operation.name == "split")?;
    Some(Cell::AtMost(
        ratio(split, timings.of(Library::Rankwire, "allgather:64")?),
        targets::ALLGATHERS_A_SPLIT,
    ))
}
