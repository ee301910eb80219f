//! What the process around a group may do, and what a group leaves behind in it.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Barrier;
use std::time::Instant;

use nix::sys::signal::kill;
use nix::sys::wait::{WaitStatus, waitpid};
use rankwire_tests::{Usage, in_own_process, rain_signals, sys, wait_until};

use super::*;

const MEBIBYTES: usize = 1024;

#[test]
#[ignore = "needs root"]
fn signals_every_millisecond_change_no_byte_and_no_deadline() {
    const TIMEOUT: Duration = Duration::from_millis(700);
    fn assert_times_out(cause: Cause, wait: impl FnOnce() -> Option<Error>) {
        let started = Instant::now();
        let (error, waited) = (wait().unwrap(), started.elapsed());
        assert!(
            error.cause == cause && (TIMEOUT..TIMEOUT * 8).contains(&waited),
            "{waited:?}: {error}"
        );
    }

    in_own_process(MEBIBYTES, || {
        let (hosts, hasty) = (Lab::new().cluster(2), at_root().timeout(Some(TIMEOUT)));
        let ((), showers) = rain_signals(|| {
            on_hosts(&hosts, 2, |rank| {
                let group = Group::join(&at_root().encrypt(true), rank, 4).unwrap();
                (0..20).for_each(|round| exchange(&group, round, 1 << round));
            });
            let over = Barrier::new(2);
            on_hosts(&hosts, 1, |rank| {
                over.wait();
                let group = Group::join(&hasty, rank, 2).unwrap();
                if rank == 1 {
                    assert_times_out(Cause::PeerStalled, || group.barrier().err());
                }
                over.wait();
            });
            let join = |rank: u32| hosts[rank as usize].run(|| Group::join(&hasty, rank, 2).err());
            assert_times_out(Cause::Refused, || join(1));
            assert_times_out(Cause::MissingRanks, || join(0));
        });
        assert!(showers > 100);
    });
}

#[test]
#[ignore = "needs root"]
fn writing_to_a_dead_rank_raises_no_sigpipe() {
    in_own_process(MEBIBYTES, || {
        sys::expose_to_signals();
        let hosts = Lab::new().cluster(2);
        for (host, encrypt) in [(0, false), (1, false), (1, true)] {
            let config = at_root().encrypt(encrypt);
            let victim = hosts[host].run(|| {
                let config = config.clone();
                sys::fork(move || {
                    let group = Group::join(&config, 1, 2).unwrap();
                    (0..50).for_each(|_| _ = group.recv_vec(0, 0).unwrap());
                    kill(nix::unistd::getpid(), Signal::SIGKILL).unwrap();
                })
            });
            let group = hosts[0].run(|| Group::join(&config, 0, 2).unwrap());
            let flood = || (0..).find_map(|_: u32| group.send(1, 0, &[0; 4096]).err());
            let error = hosts[0].run(flood).unwrap();
            assert_says(&error, Cause::PeerExited, "rank 1");
            waitpid(victim, None).unwrap();
        }
    });
}

#[test]
fn children_that_are_forked_in_the_midst_of_calls_harm_no_group_and_can_make_their_own() {
    in_own_process(MEBIBYTES, || {
        local_job(3, |group| {
            for round in 0..20 {
                exchange(&group, round, 50_000);
                if group.rank() != 1 {
                    continue;
                }
                let mut request = group.irecv_vec(None, 7).unwrap();
                let child = sys::fork(|| {
                    for error in [group.barrier().unwrap_err(), request.wait().unwrap_err()] {
                        assert_says(&error, Cause::InvalidArgument, "fork");
                    }
                    group.abort("in a child");
                    _ = group.close();
                    local_job(2, |own| exchange(&own, 0, 8));
                });
                assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
            }
        });
    });
}

#[test]
#[ignore = "needs root"]
fn the_children_of_a_dead_rank_keep_neither_its_links_nor_its_ports() {
    in_own_process(MEBIBYTES, || {
        let hosts = Lab::new().cluster(2);
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let parent = hosts[0].run(|| {
            sys::fork(move || {
                let _group = Group::join(&at_root(), 0, 2).unwrap();
                let _next = Group::ijoin(&at_root().name("next"), 0, 2).unwrap();
                // The lab kills both when the test ends.
                sys::fork(|| thread::sleep(Duration::from_secs(60)));
                std::mem::forget(Command::new("sleep").arg("60").spawn());
                far.write_all(b"!").unwrap();
                thread::sleep(Duration::from_secs(60));
            })
        });
        let group = hosts[1].run(|| Group::join(&at_root(), 1, 2).unwrap());
        near.read_exact(&mut [0]).unwrap();
        Strangers::at(&hosts[0], ROOT_IP, RANK_ZEROS_LISTENERS);

        kill(parent, Signal::SIGKILL).unwrap();
        waitpid(parent, None).unwrap();
        assert_says(&hosts[1].run(|| group.barrier()).unwrap_err(), Cause::PeerExited, "rank 0");
        assert_eq!(Strangers::at(&hosts[0], ROOT_IP, 0).listeners, []);
        hosts[0].run(|| TcpListener::bind(ROOT)).unwrap();
    });
}

#[test]
fn a_thousand_rounds_of_init_and_close_leave_nothing_behind() {
    in_own_process(MEBIBYTES, || {
        let before = Usage::now();
        let after = |rounds: u64| {
            for round in 0..rounds {
                local_job(2, |group| match round % 4 {
                    0 => group.close().unwrap(),
                    1 => exchange(&group, round, 100),
                    2 => _ = group.send(1 - group.rank(), 0, b"never claimed"),
                    _ => group.abort("enough"),
                });
            }
            // The root of a unique id ends by itself, a moment after the join.
            wait_until("every thread ends", || Usage::now().threads == before.threads);
            Usage::now()
        };
        // The allocator's arenas, and whatever is set up once, come with the first rounds.
        let (warm, last) = (after(100), after(1000));
        assert_eq!(last.descriptors, before.descriptors);
        assert!(last.heap < warm.heap + 16_000, "{warm:?}, and then {last:?}");
    });
}
