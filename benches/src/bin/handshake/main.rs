//! What one connection costs: instructions and system calls, which noise cannot move, and time.

mod counts;
mod pair;

use clap::{Parser, ValueEnum};
use rankwire::socket::{Deadline, Result, Transfer, complete};
use rankwire_benches::{Cell, Report, Table, ratio, time_in_turn};

use self::pair::Rig;

/// What is set up, both ends included.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// The three messages, with no sockets.
    Messages,
    Unix,
    Tcp,
    Tls,
}

#[derive(Parser)]
struct Args {
    /// Only make this kind, `--count` times, for a tool that counts
    #[arg(long, hide = true)]
    only: Option<Kind>,
    #[arg(long, hide = true, default_value_t = 0)]
    count: u32,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(kind) = args.only {
        let mut rig = Rig::new(kind)?;
        return (0..args.count).try_for_each(|_| rig.once());
    }
    rankwire_tests::peers::install(&["system"]);
    let mut report = Report::new("handshake");
    report.add(set_up()?);
    report.add(encryption()?);
    Ok(())
}

fn set_up() -> Result<Table> {
    let kinds = [
        (Kind::Messages, "messages", "the handshake alone"),
        (Kind::Unix, "unix", "Unix"),
        (Kind::Tcp, "tcp", "TCP on loopback"),
        (Kind::Tls, "tls", "TCP with TLS"),
    ];
    let [messages, unix, tcp, tls] = kinds.map(|(kind, ..)| Rig::new(kind));
    let mut rivals = [messages?, unix?, tcp?, tls?]
        .map(|mut rig| move || rig.once().expect("a connection on this host"));
    let times = time_in_turn(rivals.each_mut().map(|rival| rival as _));

    let title =
        "Opening and closing one connection, both ends (instructions: user space, under valgrind)";
    let mut table = Table::new(title, ["case", "time", "instructions", "system calls"]);
    for ((_, word, label), time) in kinds.into_iter().zip(times) {
        let (instructions, calls) = (counts::instructions(word), counts::system_calls(word));
        table.row([label.into(), time.into(), Cell::Count(instructions), Cell::Count(calls)]);
    }
    Ok(table)
}

fn encryption() -> Result<Table> {
    let title = "One message over loopback, sent and received on one core";
    let mut table = Table::new(title, ["size", "clear", "encrypted", "cost"]);
    let mut pairs = [Rig::new(Kind::Tcp)?.connect()?, Rig::new(Kind::Tls)?.connect()?];
    for size in [64, 16 << 10, 16 << 20] {
        let mut rivals = pairs.each_mut().map(|(a, b)| {
            let (message, mut buffer) = (vec![1; size], vec![0; size]);
            move || {
                let ends =
                    &mut [Transfer::new(a, &message, &mut []), Transfer::new(b, &[], &mut buffer)];
                complete(ends, &Deadline::never()).expect("a transfer on this host");
            }
        });
        let [clear, encrypted] = time_in_turn(rivals.each_mut().map(|rival| rival as _));
        let cost = Cell::Ratio(ratio(encrypted, clear));
        table.row([Cell::Bytes(size as u64), clear.into(), encrypted.into(), cost]);
    }
    Ok(table)
}
