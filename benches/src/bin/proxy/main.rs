//! What a proxy call costs: beside a bare ping-pong, pipelined, and among many idle clients.

mod rig;

use std::collections::VecDeque;
use std::error::Error;

use rankwire::proxy::{Client, Handle, Op, Request};
use rankwire_benches::{Cell, Report, Table, ratio, time_in_turn};

use self::rig::{Proxy, Socket, bare, cores, pin};

const SMALL: usize = 32;
const IN_FLIGHT: usize = 1024;
const IDLE_CLIENTS: u64 = 8000;

fn main() -> Result<(), Box<dyn Error>> {
    let (mut report, cores) = (Report::new("proxy"), cores());
    let headers = ["socket", "cores", "bytes", "bare", "proxy", "cost"];
    let mut trips = Table::new("A call's round trip", headers);
    let headers = ["socket", "cores", "one at a time", "pipelined", "gain"];
    let mut pipelines = Table::new(format!("A small call, with {IN_FLIGHT} in flight"), headers);
    let headers = ["socket", "alone", "in the crowd", "cost", "memory a client", "of 4 KiB"];
    let mut crowds = Table::new(format!("Among {IDLE_CLIENTS} idle clients"), headers);
    let mut kept = Vec::new();

    for socket in [Socket::Unix, Socket::Tcp] {
        let name = || Cell::Text(format!("{socket:?}"));
        pin(cores[0]);
        let (quiet, crowded) = (Proxy::start(socket)?, Proxy::start(socket)?);
        let (alone, among) = (quiet.client()?, crowded.client()?);
        let before = resident_bytes()?;
        let idle: Vec<_> =
            (0..IDLE_CLIENTS).map(|_| crowded.idle_client()).collect::<Result<_, _>>()?;
        let each = resident_bytes()?.saturating_sub(before) / IDLE_CLIENTS;
        let [alone, among] =
            time_in_turn([&mut || call(&alone, &[1; SMALL]), &mut || call(&among, &[1; SMALL])]);
        let (cost, share) = (ratio(among, alone), each as f64 / 4096.0);
        let memory = [Cell::Bytes(each), Cell::AtMost(share, 1.0)];
        crowds.row(
            [name(), alone.into(), among.into(), Cell::AtMost(cost, 1.2)].into_iter().chain(memory),
        );
        // Its thread keeps its heap, so that the next crowd cannot hide in freed memory.
        kept.push((quiet, crowded));
        drop(idle);

        for (&server_core, used) in cores.iter().zip(1..=2) {
            for len in [SMALL, 4 << 10, 1 << 20] {
                pin(server_core);
                let (proxy, mut ping_pong) = (Proxy::start(socket)?, bare(socket, len)?);
                pin(cores[0]);
                let (client, bytes) = (proxy.client()?, vec![1; len]);
                let [bare, ours] = time_in_turn([&mut ping_pong, &mut || call(&client, &bytes)]);
                let cost = ratio(ours, bare);
                let cost = if len == SMALL { Cell::AtMost(cost, 1.3) } else { Cell::Ratio(cost) };
                let (used, size) = (|| Cell::Count(used), Cell::Bytes(len as u64));
                trips.row([name(), used(), size, bare.into(), ours.into(), cost]);
                if len == SMALL {
                    let [one, all] =
                        time_in_turn([&mut || call(&client, &bytes), &mut || pipeline(&client)]);
                    let each = all / (8 * IN_FLIGHT) as u32;
                    let gain = Cell::AtLeast(ratio(one, each), 10.0);
                    pipelines.row([name(), used(), one.into(), each.into(), gain]);
                }
            }
        }
    }

    for table in [trips, pipelines, crowds] {
        report.add(table);
    }
    Ok(())
}

fn call((client, handle): &(Client, Handle), bytes: &[u8]) {
    let reply = client.call(Request::new(*handle, Op::SETUP, bytes)).expect("the call succeeds");
    assert_eq!(reply.bytes.len(), bytes.len());
}

fn pipeline((client, handle): &(Client, Handle)) {
    let request = Request::new(*handle, Op::SETUP, &[1; SMALL]);
    let mut window = VecDeque::new();
    // The window moves by half its size, since a wait sends whatever is queued.
    for step in 0..17 {
        if step < 16 {
            window.extend((0..IN_FLIGHT / 2).map(|_| client.queue(request).expect("it is queued")));
        }
        for pending in window.drain(..if step == 0 { 0 } else { IN_FLIGHT / 2 }) {
            assert_eq!(pending.wait().expect("the call succeeds").bytes.len(), SMALL);
        }
    }
}

fn resident_bytes() -> Result<u64, Box<dyn Error>> {
    let status = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix("Anonymous:")).ok_or("no figure")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? * 1024)
}
