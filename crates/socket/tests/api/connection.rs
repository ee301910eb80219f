use std::io::{IoSlice, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use crate::*;

#[test]
fn several_large_transfers_run_both_ways_at_once() {
    let data = pattern(8 << 20);
    let mut ends: Vec<_> = pairs().into_iter().flat_map(|(a, b)| [a, b]).collect();
    let mut buffers = vec![vec![0; data.len()]; ends.len()];
    let both = ends.iter_mut().zip(&mut buffers);
    let mut transfers: Vec<_> =
        both.map(|(end, buffer)| Transfer::new(end, &data, buffer)).collect();
    complete(&mut transfers, &soon()).unwrap();
    assert!(buffers.iter().all(|buffer| *buffer == data));
}

#[test]
fn progress_moves_an_offset_and_never_blocks() {
    for (mut a, mut b) in pairs() {
        let (data, mut got) = (pattern(16 << 20), vec![0; 16 << 20]);
        let (mut sent, mut received) = (0, 0);
        assert!(!a.progress_send(&data, &mut sent).unwrap() && sent > 0);
        while !b.progress_recv(&mut got, &mut received).unwrap() {
            a.progress_send(&data, &mut sent).unwrap();
        }
        assert!(got == data);
        assert_eq!(a.progress_send(b"x", &mut 2).unwrap_err().cause, Cause::InvalidArgument);
        assert_eq!(b.progress_recv(&mut [0], &mut 2).unwrap_err().cause, Cause::InvalidArgument);
    }
}

#[test]
fn a_half_close_ends_one_direction() {
    for (mut a, mut b) in pairs() {
        let mut word = [0; 4];
        assert_eq!(b.try_recv(&mut word, &soon()).unwrap(), Received::Blocked);
        a.send(b"ab", &soon()).unwrap();
        a.shutdown_write().unwrap();
        assert_says(&b.recv(&mut word, &soon()).unwrap_err(), Cause::PeerExited, "2 of 4 bytes");
        assert_eq!(b.try_recv(&mut word, &soon()).unwrap(), Received::Closed);
        b.send(b"back", &soon()).unwrap();
        a.recv(&mut word, &soon()).unwrap();
        assert_eq!(&word, b"back");
    }
}

#[test]
fn a_deadline_says_how_far_the_transfer_came() {
    for (mut a, _b) in pairs() {
        assert_says(&a.recv(&mut [0; 9], &within(20)).unwrap_err(), Cause::PeerStalled, "0 of 9");
    }
}

#[test]
fn cancel_ends_a_wait_and_can_be_cleared() {
    let (mut a, mut b) = pairs().remove(0);
    let cancel = Cancel::new();
    let deadline = soon().or_cancel(&cancel);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| a.recv(&mut [0], &deadline));
        std::thread::sleep(Duration::from_millis(20));
        cancel.set();
        assert_eq!(waiter.join().unwrap().unwrap_err().cause, Cause::Cancelled);
    });
    cancel.clear();
    b.send(b"x", &deadline).unwrap();
    a.recv(&mut [0], &deadline).unwrap();
}

#[test]
fn descriptors_pass_over_unix_sockets_only() {
    let [(tcp, _), (a, b), ..] = &mut pairs()[..] else { unreachable!() };
    let (mut near, far) = UnixStream::pair().unwrap();
    let byte = [IoSlice::new(b"x")];
    let refused = tcp.write_with_fds(&byte, &[far.as_fd()]).unwrap_err();
    assert_eq!(refused.cause, Cause::InvalidArgument);
    assert_eq!(a.write_with_fds(&byte, &[far.as_fd()]).unwrap(), 1);
    let (mut bytes, mut fds) = (Vec::new(), Vec::new());
    assert_eq!(b.read_with_fds(&mut bytes, &mut fds).unwrap(), Received::Bytes(1));
    UnixStream::from(fds.pop().unwrap()).write_all(b"y").unwrap();
    near.read_exact(&mut bytes).unwrap();
    assert_eq!(bytes, b"y");
    assert_eq!(b.peer_process().unwrap().pid, std::process::id());
}

#[test]
fn a_descriptor_can_be_given_up_and_adopted() {
    for (a, mut b) in pairs().into_iter().filter(|(a, _)| !a.is_encrypted()) {
        let peer = a.peer_addr();
        let mut a = Connection::adopt(a.into_fd().unwrap(), TYPE, &Tuning::default()).unwrap();
        assert_eq!((a.peer_addr(), b.local_addr()), (peer, peer));
        a.send(b"x", &soon()).unwrap();
        b.recv(&mut [0], &soon()).unwrap();
    }
    let file = std::fs::File::open("/dev/null").unwrap().into();
    let refused = Connection::adopt(file, TYPE, &Tuning::default()).unwrap_err();
    assert_eq!(refused.cause, Cause::InvalidArgument);
}

#[test]
fn unsent_counts_what_the_peer_has_not_got() {
    for (mut a, mut b) in pairs() {
        let (data, mut sent) = (pattern(16 << 20), 0);
        a.progress_send(&data, &mut sent).unwrap();
        assert!(a.unsent() > 0);
        complete(
            &mut [
                Transfer::new(&mut a, &[], &mut []),
                Transfer::new(&mut b, &[], &mut vec![0; sent]),
            ],
            &soon(),
        )
        .unwrap();
        // The reply carries the last acknowledgement.
        b.send(b"x", &soon()).unwrap();
        a.recv(&mut [0], &soon()).unwrap();
        assert_eq!(a.unsent(), 0);
    }
}
