//! Calls under `ulimit -v`. An allocation that is not checked aborts the test's process.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use rankwire::proxy::{
    Call, Client, ClientOptions, Handle, Handler, HandlerError, Op, Request, Service, Step,
};
use rankwire::socket::Tuning;
use rankwire::store::{MAX_VALUE, Store};
use rankwire_tests::wait_until;

use super::*;

/// Sets `ulimit -v` to what this process has now, and `mebibytes` more.
fn limit_memory_to_more_mebibytes(mebibytes: usize) {
    let mut text = [0; 32];
    let len = std::fs::File::open("/proc/self/statm").unwrap().read(&mut text).unwrap();
    let pages = str::from_utf8(&text[..len]).unwrap().split(' ').next().unwrap();
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap();
    let limit = pages.parse::<u64>().unwrap() * page as u64 + ((mebibytes as u64) << 20);
    setrlimit(Resource::RLIMIT_AS, limit, RLIM_INFINITY).unwrap();
}

/// Runs `serve` in a child that has `mebibytes` to spare from then on, while `test` runs here.
fn beside_server<S>(mebibytes: usize, serve: impl FnOnce() -> S, test: impl FnOnce()) {
    let (mut near, mut far) = UnixStream::pair().unwrap();
    let child = sys::fork(|| {
        let _server = serve();
        limit_memory_to_more_mebibytes(mebibytes);
        far.write_all(b"!").unwrap();
        far.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        far.read_exact(&mut [0]).unwrap();
    });
    drop(far);
    near.read_exact(&mut [0]).unwrap();
    test();
    near.write_all(b"!").unwrap();
    assert_succeeds(child);
}

fn with_store(mebibytes: usize, test: impl FnOnce(&Store)) {
    in_own_process(MEBIBYTES, || {
        let config = local();
        let serve = || Store::serve(&config).unwrap();
        beside_server(mebibytes, serve, || test(&Store::connect(&config).unwrap()));
    });
}

#[track_caller]
fn assert_ends_at_the_limit(attempt: impl FnMut(u32) -> Result<()>) {
    assert_fails((0..20_000_000).try_for_each(attempt), Cause::LimitExceeded, "");
}

#[test]
fn a_store_that_is_filled_refuses_and_goes_on_serving() {
    type Write = fn(&Store, &str, &[u8]) -> Result<()>;
    let writes: [Write; 3] = [
        |store, key, value| store.set(key, value),
        |store, key, value| store.append(&key[..1], value),
        |store, _, value| store.queue_push("queue", value),
    ];
    with_store(64, |store| {
        store.set("first", "kept").unwrap();
        for (write, len) in
            writes.into_iter().flat_map(|it| [24 << 20, 100_000].map(|len| (it, len)))
        {
            let value = vec![7; len];
            assert_ends_at_the_limit(|n| {
                write(store, &n.to_string(), &value)?;
                store.num_keys().map(drop)
            });
            assert_eq!(store.get("first").unwrap(), b"kept");
            for key in store.keys().unwrap().iter().filter(|key| *key != b"first") {
                assert!(store.delete_key(key).unwrap());
            }
            while store.queue_try_pop("queue").unwrap().is_some() {}
            store.set("again", [1; 1000]).unwrap();
            assert_eq!(store.get("again").unwrap().len(), 1000);
        }
    });
}

#[test]
fn a_store_that_is_filled_with_small_keys_or_waits_goes_on_serving() {
    with_store(24, |store| {
        store.set("first", vec![7; 1 << 20]).unwrap();
        assert_ends_at_the_limit(|n| {
            let entries: Vec<_> =
                many_keys(n, 1000).into_iter().map(|key| (key, [1; 200])).collect();
            store.multi_set(&entries)?;
            store.num_keys().map(drop)
        });
        assert_fails(store.multi_get(&["first"; 63]), Cause::LimitExceeded, "allocate");
        assert_fails(store.wait(&many_keys(u32::MAX, 100_000)), Cause::LimitExceeded, "memory");
        assert_eq!(store.get("first").unwrap().len(), 1 << 20);
    });
}

fn many_keys(batch: u32, count: u32) -> Vec<String> {
    (0..count).map(|n| format!("{batch}/{n}")).collect()
}

#[test]
fn a_store_client_with_no_memory_fails_only_that_call() {
    with_store(1024, |store| {
        let value = sys::zeros(MAX_VALUE.try_into().unwrap());
        store.set("long", value).unwrap();
        store.queue_push("queue", value).unwrap();
        let _ballast = take_all_but_mebibytes(16);
        let calls = [
            store.set("another", value),
            store.get("long").map(drop),
            store.queue_pop("queue").map(drop),
            store.compare_set("long", value, "").map(drop),
            store.multi_get(&["long"]).map(drop),
        ];
        calls.into_iter().for_each(|call| assert_fails(call, Cause::LimitExceeded, ""));
        assert_eq!((store.queue_len("queue"), store.num_keys()), (Ok(1), Ok(1)));
    });
}

/// `malloc` has address space in reserve, which a limit alone would leave usable.
fn take_all_but_mebibytes(mebibytes: usize) -> Vec<Vec<u8>> {
    let mut ballast = Vec::with_capacity(4096);
    limit_memory_to_more_mebibytes(0);
    loop {
        let mut block = Vec::new();
        if block.try_reserve_exact(1 << 20).is_err() {
            break;
        }
        ballast.push(block);
    }
    limit_memory_to_more_mebibytes(mebibytes);
    ballast
}

/// Answers `SETUP` with the length of its request, and never finishes any other call.
struct Hoarder;

impl Handler for Hoarder {
    type State = ();

    fn call(&mut self, _: &mut (), call: &mut Call) -> Result<Step, HandlerError> {
        Ok(match call.op() {
            Op::INIT | Op::SETUP => Step::done(call.bytes().len().to_string()),
            _ => Step::Again,
        })
    }
}

fn client_and_its_peer() -> (Client, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    let near = Connection::adopt(near.into(), SocketType::PROXY, &Tuning::default()).unwrap();
    (Client::new(near, ClientOptions::default()).unwrap(), far)
}

#[test]
fn a_proxy_with_no_memory_refuses_calls_and_goes_on() {
    in_own_process(MEBIBYTES, || {
        let (client, far) = client_and_its_peer();
        let serve = || {
            let service = Service::new(Hoarder).unwrap().spawn().unwrap();
            let far = Connection::adopt(far.into(), SocketType::PROXY, &Tuning::default());
            service.control().adopt(far.unwrap(), 0);
            (service, take_all_but_mebibytes(16))
        };
        beside_server(16, serve, || {
            let (handle, long) =
                (client.call(Request::init(b"")).unwrap().handle, vec![0; 64 << 20]);
            let setup = |bytes| client.call(Request::new(handle, Op::SETUP, bytes));
            assert_fails(setup(&long), Cause::LimitExceeded, "no memory");
            let start =
                |_| client.start(Request::new(handle, Op::CONNECT, &long[..20_000])).unwrap();
            let mut calls: Vec<_> = (0..6000).map(start).collect();
            assert_fails(calls.pop().unwrap().wait(), Cause::LimitExceeded, "no memory");
            drop(calls);
            wait_until("it serves again", || setup(b"12").is_ok_and(|reply| reply.bytes == b"2"));
        });
    });
}

#[test]
fn calls_that_pile_up_before_a_proxy_that_does_not_read_end_at_the_limit() {
    in_own_process(MEBIBYTES, || {
        let bytes = sys::zeros((64 << 20).try_into().unwrap());
        let _ballast = take_all_but_mebibytes(32);
        for len in [64 << 20, 100_000, 1000] {
            let (client, _far) = client_and_its_peer();
            let request = Request::new(Handle::LATEST, Op::SETUP, &bytes[..len]);
            assert_ends_at_the_limit(|_| client.start_post(request).map(drop));
        }
    });
}

#[test]
fn a_thread_that_has_no_room_for_its_stack_is_refused() {
    in_own_process(MEBIBYTES, || {
        let service = Service::new(Hoarder).unwrap();
        limit_memory_to_more_mebibytes(1);
        assert_fails(service.spawn(), Cause::LimitExceeded, "thread");
    });
}
