//! Jobs too large for one machine, in the simulator. Every time but the costs is simulated.
//!
//! The real handshake and state machines run on a model: 100 µs a hop, a 10 Gbit/s NIC a host, no
//! loss and no limit in the switches, a core for each process, and the processor time that this
//! machine takes for a message, a MiB and a connection. A join is also charged the real time that
//! its state machines take. All ranks start at once, which is hardest on the root.

mod costs;

use std::cell::Cell as Shared;
use std::time::Duration;

use clap::Parser;
use rankwire_benches::{Cell, Report, Table, ratio};
use rankwire_proto::group::Collective;
use rankwire_tests::sim::{Costs, Scenario};

const RANKS_A_HOST: u32 = 8;
/// Ranks, and the most that their join should take.
const TARGETS: [(u32, Duration); 2] =
    [(1 << 17, Duration::from_secs(2)), (1 << 20, Duration::from_secs(15))];

#[derive(Parser)]
struct Args {
    /// The sizes of the jobs that join. A million ranks take about 7 GiB
    #[arg(long, value_delimiter = ',', default_value = "64,1024,16384,131072,1048576")]
    ranks: Vec<u32>,
    /// Leave out the collectives
    #[arg(long)]
    joins_only: bool,
}

fn main() -> rankwire::Result<()> {
    let (args, costs) = (Args::parse(), costs::measure()?);
    let mut report = Report::new("scale");
    let mut table = Table::new("Processor time, as measured", ["for each", "at each end"]);
    table.row(["message".into(), costs.message.into()]);
    table.row(["MiB".into(), costs.mebibyte.into()]);
    table.row(["connection".into(), costs.connection.into()]);
    report.add(table);
    if !args.joins_only {
        report.add(collectives(costs));
    }
    report.add(joins(&args.ranks, costs));
    Ok(())
}

fn scenario(nranks: u32, costs: Costs) -> Scenario {
    let calm = Scenario::calm((0..nranks).map(|rank| rank / RANKS_A_HOST));
    Scenario { costs, timeout: Duration::from_secs(600), ..calm }
}

fn joins(sizes: &[u32], costs: Costs) -> Table {
    let headers =
        ["ranks", "hosts", "simulated time", "of the target", "most links", "busiest NIC"];
    let mut table = Table::new("Joins, simulated", headers);
    for &nranks in sizes {
        // A rank that closed at once would compete with those that are still joining.
        let run = scenario(nranks, Costs { real_time: true, ..costs }).run(async |world| {
            world.sleep(Duration::from_secs(100)).await;
            Ok(())
        });
        run.assert_ok();
        let time =
            run.endings.iter().filter_map(|ending| ending.joined_at).max().unwrap_or_default();
        let links = run.endings.iter().map(|ending| ending.remote_links).max().unwrap_or_default();
        let target = TARGETS.iter().find(|target| target.0 == nranks);
        table.row([
            Cell::Count(nranks.into()),
            Cell::Count(nranks.div_ceil(RANKS_A_HOST).into()),
            time.into(),
            target.map_or(Cell::Empty, |target| Cell::AtMost(ratio(time, target.1), 1.0)),
            Cell::Count(links as u64),
            Cell::Bytes(run.busiest_nic),
        ]);
    }
    table
}

fn collectives(costs: Costs) -> Table {
    let headers = ["call", "ranks", "buffer", "simulated time", "busiest NIC", "in buffers"];
    let mut table = Table::new("Collectives on open links, simulated", headers);
    let cases: [(&str, Collective, &[u32], usize); 6] = [
        ("barrier", Collective::Barrier, &[64, 1024, 16_384, 131_072], 0),
        ("broadcast", Collective::Broadcast(1), &[64, 1024, 16_384, 131_072], 128),
        ("allgather", Collective::Allgather, &[64, 1024], 64 << 10),
        ("allgather", Collective::Allgather, &[64, 520, 1024], 65 << 15),
        ("broadcast", Collective::Broadcast(1), &[64, 520], 4 << 20),
        ("alltoall", Collective::Alltoall, &[64, 520, 1024], 130 << 10),
    ];
    for (name, collective, sizes, len) in cases {
        for &nranks in sizes {
            // The first call dials its links, so the figures are what a second one adds.
            let [once, twice] =
                [1, 2].map(|calls| repeat(scenario(nranks, costs), collective, len, calls));
            let load = twice.1.saturating_sub(once.1);
            table.row([
                name.into(),
                Cell::Count(nranks.into()),
                Cell::Bytes(len as u64),
                twice.0.into(),
                Cell::Bytes(load),
                if len == 0 { Cell::Empty } else { Cell::Ratio(load as f64 / len as f64) },
            ]);
        }
    }
    table
}

/// The longest that any rank takes over the last call, which all start together, and the load on
/// the busiest NIC over the whole job.
fn repeat(scenario: Scenario, collective: Collective, len: usize, calls: u32) -> (Duration, u64) {
    let longest = Shared::new(Duration::ZERO);
    let run = scenario.run(async |world| {
        let mut data = vec![0; len];
        for call in 1..=calls {
            let start = Duration::from_secs(100) * call;
            world.sleep(start - world.now()).await;
            data = world.collective(collective, data).await?;
            if call == calls {
                longest.set(longest.get().max(world.now() - start));
            }
        }
        world.sleep(Duration::from_secs(100)).await;
        Ok(())
    });
    run.assert_ok();
    (longest.get(), run.busiest_nic)
}
