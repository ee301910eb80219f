//! The reactor's hand-off between callers and the standby thread, under many interleavings.
//!
//! The reactor's own source is compiled here against [`kernel`], in place of the real locks, threads
//! and epoll. `SEEDS` sets how many interleavings each test tries.
#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]
#![allow(unreachable_pub, reason = "the modules stand in for those of a library")]

mod kernel;
#[allow(dead_code, reason = "the model does not use the whole of the reactor")]
#[path = "../../src/reactor/mod.rs"]
mod reactor;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rankwire_proto::{Cause, Error};
use shuttle::rand::Rng;
use shuttle::scheduler::{PctScheduler, RandomScheduler};

use self::kernel::thread::JoinHandle;
use self::kernel::*;
use self::reactor::{Driven, Reactor, WAKER_KEY};

/// The longest that the reactor may leave events unattended, after a burst of calls.
const NAP: Duration = Duration::from_millis(2);
/// Within a burst, within a nap, and longer than both.
const DELAYS: [Duration; 4] =
    [Duration::ZERO, Duration::from_micros(100), Duration::from_millis(1), LONG];
const LONG: Duration = Duration::from_millis(10);

/// Requests, each of which ends by a packet, by a timer, or by another thread's hand.
struct Requests {
    now: Instant,
    timers: BTreeMap<u64, Instant>,
    ended: BTreeMap<u64, Instant>,
    news: Vec<u64>,
}

impl Requests {
    fn end(&mut self, id: u64) {
        self.ended.insert(id, self.now);
        self.news.push(id);
    }
}

impl Driven for Requests {
    type Interest = u64;

    const NAME: &'static str = "model";

    fn read_clock(&mut self) {
        self.now = now();
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn deadline(&self) -> Option<Instant> {
        self.timers.values().copied().min()
    }

    fn advance(&mut self, events: &Events) {
        self.read_clock();
        let now = self.now;
        let due: Vec<_> =
            self.timers.extract_if(.., |_, at| *at <= now).map(|(id, _)| id).collect();
        for &id in events.0.iter().chain(&due).filter(|&&key| key != WAKER_KEY) {
            self.end(id);
        }
    }

    fn flush(&mut self) {}

    fn drain_news(&mut self, wake: impl FnMut(u64)) {
        self.news.drain(..).for_each(wake);
    }

    fn close(&mut self) {}
}

#[derive(Clone)]
struct Model {
    reactor: Arc<Reactor<Requests>>,
    cancel: Cancel,
    has_standby: bool,
    last_id: Arc<AtomicU64>,
}

impl Model {
    fn new(has_standby: bool, fault: Option<Lost>) -> Self {
        boot(fault);
        let cancel = Cancel::default();
        let requests = Requests {
            now: now(),
            timers: BTreeMap::new(),
            ended: BTreeMap::new(),
            news: Vec::new(),
        };
        let reactor =
            Arc::new(Reactor::new(requests, Poller::new(), Some(cancel.clone())).unwrap());
        if has_standby {
            reactor.start_standby("standby", false).unwrap();
        }
        Self { reactor, cancel, has_standby, last_id: Arc::default() }
    }

    fn spawn(&self, run: impl FnOnce(Self) + Send + 'static) -> JoinHandle {
        let model = self.clone();
        thread::spawn("caller", move || run(model)).unwrap()
    }

    /// Starts a request that is to end after `delay`.
    fn start(&self, delay: Duration) -> u64 {
        let id = self.last_id.fetch_add(1, SeqCst);
        match draw(3) {
            0 => drop(self.spawn(move |model| {
                pause(delay);
                model.reactor.poller().deliver(id);
            })),
            1 => drop(self.spawn(move |model| {
                pause(delay);
                model.reactor.lock().unwrap().end(id);
            })),
            _ => drop(self.reactor.lock().unwrap().timers.insert(id, now() + delay)),
        }
        id
    }

    /// Waits for a request. It may be late only if it was left to a standby thread that naps.
    fn call(&self) {
        let delay = any_delay();
        let due = now() + delay;
        let id = self.start(delay);
        let mut guard = self.reactor.lock().unwrap();
        let ended = guard.wait(id, None, |requests| requests.ended.get(&id).copied()).unwrap();
        expect(ended == Some(now()), "the caller is late");
        let slack = if self.has_standby && delay >= NAP { NAP } else { Duration::ZERO };
        expect(now() <= due + slack, "nobody drove for a waiting caller");
    }

    fn time_out(&self) {
        let until = now() + any_delay();
        let id = self.last_id.fetch_add(1, SeqCst);
        assert_eq!(self.reactor.lock().unwrap().wait(id, Some(until), |_| None::<()>), Ok(None));
        expect(now() == until, "the timeout is late");
    }

    /// Calls, polls and pauses at random, and leaves some requests to the standby thread.
    fn use_at_random(&self) {
        let mut unattended = Vec::new();
        for _ in 0..=draw(5) {
            match draw(6) {
                0 | 1 => self.call(),
                2 => self.time_out(),
                3 => pause(any_delay()),
                4 if self.has_standby => {
                    let delay = any_delay();
                    unattended.push((self.start(delay), now() + delay));
                }
                _ => self.reactor.lock().unwrap().poll_once().unwrap(),
            }
        }
        pause(3 * LONG);
        let guard = self.reactor.lock().unwrap();
        for (id, due) in unattended {
            let is_in_time = guard.ended.get(&id).is_some_and(|&ended| ended <= due + NAP);
            expect(is_in_time, "the standby thread did not drive");
        }
    }
}

fn draw(choices: usize) -> usize {
    shuttle::rand::thread_rng().gen_range(0..choices)
}

fn any_delay() -> Duration {
    DELAYS[draw(DELAYS.len())]
}

/// Tries interleavings at random, and then by priorities, which finds those that need few switches.
fn explore(run: impl Fn() + Copy + Send + Sync + 'static) {
    let runs = std::env::var("SEEDS").map_or(1000, |seeds| seeds.parse().unwrap()) / 2;
    let run = move || {
        run();
        verdict();
    };
    let mut config = shuttle::Config::new();
    config.failure_persistence = shuttle::FailurePersistence::Print;
    config.stack_size = 256 << 10;
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, runs), config.clone()).run(run);
    shuttle::Runner::new(PctScheduler::new_from_seed(1, 4, runs), config).run(run);
}

fn callers_share_a_reactor(has_standby: bool, fault: Option<Lost>) {
    let model = Model::new(has_standby, fault);
    let callers: Vec<_> = (0..=draw(3)).map(|_| model.spawn(|it| it.use_at_random())).collect();
    callers.into_iter().for_each(JoinHandle::join);
    model.reactor.lock().unwrap().close();
    assert_eq!(Arc::strong_count(&model.reactor), 1, "the standby thread outlives the close");
}

/// Has `end` strike while three callers wait or are about to, and checks that all fail at once.
fn every_wait_ends(cause: Cause, end: fn(&Model)) {
    let model = Model::new(draw(2) == 0, None);
    let ends = now() + any_delay();
    let callers = [0, 1, 2].map(|id| {
        model.spawn(move |model| {
            pause(any_delay().min(ends - now()));
            let result = model.reactor.lock().and_then(|mut it| it.wait(id, None, |_| None::<()>));
            assert_eq!(result.map_err(|error| error.cause), Err(cause));
            expect(now() == ends, "the wait ends late");
        })
    });
    pause(ends - now());
    end(&model);
    callers.into_iter().for_each(JoinHandle::join);
    if let Ok(mut guard) = model.reactor.lock() {
        guard.close();
    }
}

#[test]
fn callers_and_the_standby_thread_lose_no_wake_up() {
    explore(|| callers_share_a_reactor(true, None));
}

#[test]
fn callers_with_no_standby_thread_lose_no_wake_up() {
    explore(|| callers_share_a_reactor(false, None));
}

#[test]
fn the_cancel_flag_ends_every_wait_at_once() {
    explore(|| every_wait_ends(Cause::Cancelled, |model| model.cancel.set()));
}

#[test]
fn a_close_ends_every_wait_at_once() {
    explore(|| every_wait_ends(Cause::InvalidArgument, |it| it.reactor.lock().unwrap().close()));
}

#[test]
fn a_breakdown_ends_every_wait_at_once() {
    explore(|| {
        every_wait_ends(Cause::System, |model| {
            model.reactor.lock().unwrap().break_down(Error::new(Cause::System, "a fault"));
        });
    });
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_model_notices_a_driver_that_is_not_woken() {
    explore(|| callers_share_a_reactor(true, Some(Lost::Wakers)));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_model_notices_a_parked_caller_that_is_not_woken() {
    explore(|| callers_share_a_reactor(true, Some(Lost::Notifications)));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_model_notices_a_standby_thread_that_is_not_woken() {
    explore(|| callers_share_a_reactor(true, Some(Lost::Watches)));
}
