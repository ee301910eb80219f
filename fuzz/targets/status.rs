//! What `rankwire status` reads: the names of Unix sockets, which any user can choose, and a rank's
//! report.
#![no_main]

use arbitrary::Arbitrary;
use rankwire::status::{Address, Report};
use rankwire_fuzz::{assert_inert, assert_readable, peak_memory};
use rankwire_proto::RankSet;
use rankwire_proto::group::PeerId;

/// A line of `/proc/net/unix`.
#[derive(Arbitrary, Debug)]
enum Socket<'a> {
    Rank([u8; 5]),
    /// A rank's name, with other bytes from this place on.
    Lookalike([u8; 5], u8, &'a [u8]),
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let peak = peak_memory(|| match input.split_first() {
        Some((choice, bytes)) if choice % 2 == 0 => read_report(bytes),
        Some((_, bytes)) => {
            let sockets = Vec::arbitrary_take_rest(arbitrary::Unstructured::new(bytes));
            list_sockets(&sockets.unwrap_or_default());
        }
        None => {}
    });
    assert!(peak <= (1 << 16) + 512 * input.len(), "{peak} bytes");
});

fn list_sockets(sockets: &[Socket]) {
    let address = |numbers: [u8; 5]| {
        let [job, nranks, rank, nonce, pid] = numbers.map(u32::from);
        Address { job, nranks, id: PeerId { rank, nonce }, pid }
    };
    let mut table = Vec::new();
    for socket in sockets {
        table.extend(b"0000000000000000: 00000002 00000000 00010000 0001 01 4711 @");
        match *socket {
            Socket::Rank(numbers) => table.extend(address(numbers).name().bytes()),
            Socket::Lookalike(numbers, kept, rest) => {
                table.extend(address(numbers).name().bytes().take(kept.into()));
                table.extend(rest);
            }
        }
        table.push(b'\n');
    }
    let found = Address::all_in(&table);
    assert!(found.is_sorted_by_key(|it| (it.job, it.nranks, it.id.rank)));
    for socket in sockets {
        if let Socket::Rank(numbers) = *socket {
            assert_eq!(found.iter().filter(|&it| *it == address(numbers)).count(), 1);
        }
    }
}

fn read_report(bytes: &[u8]) {
    let Some(report) = Report::decode(bytes) else { return };
    let encoded = report.encode();
    assert_eq!(Report::decode(&encoded[4..]).expect("a report").encode(), encoded);
    for wait in &report.waits {
        show(&wait.ranks);
    }
    for error in report.troubles.iter().chain(&report.failure) {
        assert_readable(error);
        show(&error.ranks);
    }
}

fn show(ranks: &RankSet) {
    assert_eq!(ranks.len().min(9), ranks.iter().take(9).count());
    assert_inert(ranks);
    assert_inert(ranks.named());
}
