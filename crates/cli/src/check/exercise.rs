//! The calls that the check makes. Every byte that arrives is compared with what was sent.

use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use memmap2::{Advice, MmapMut};
use rankwire::proxy::{Call, Handler, HandlerError, Op, Request, Step};
use rankwire::{Cause, Error, Group, Result};

/// The join, a barrier, the survey, and those of [`run`].
const STEPS: u64 = 8;
const MESSAGE_BYTES: usize = 1024;
const PAIR_BYTES: usize = 8;
const HOLD_PERIOD: Duration = Duration::from_millis(100);

/// Each step's name, and how long it took on this rank.
pub(super) type Timings = Vec<(&'static str, Duration)>;

/// Times the steps, and shows their progress.
pub(super) struct Steps {
    bar: ProgressBar,
    timings: Timings,
}

/// What each rank sends: a window of its own onto one run of noise, so that checking is a `memcmp`.
struct Pattern(MmapMut);

/// The proxy that each rank serves. It sends back what it is given.
pub(super) struct Echo;

impl Handler for Echo {
    type State = ();

    fn call(&mut self, (): &mut (), call: &mut Call) -> Result<Step, HandlerError> {
        Ok(Step::done(call.take_bytes()))
    }
}

impl Steps {
    pub(super) fn new(visible: bool) -> Self {
        let bar = if visible { ProgressBar::new(STEPS) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{spinner} {bar:24} {msg} ({elapsed})");
        bar.set_style(style.expect("the template is valid"));
        if visible {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self { bar: bar.with_finish(ProgressFinish::AndClear), timings: Vec::new() }
    }

    pub(super) fn time<T>(
        &mut self,
        name: &'static str,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.bar.set_message(name);
        let start = Instant::now();
        let value = step()?;
        self.timings.push((name, start.elapsed()));
        self.bar.inc(1);
        Ok(value)
    }

    /// A way for a long step to say what it is doing.
    pub(super) fn commentary(&self) -> impl FnMut(&str) + use<> {
        let bar = self.bar.clone();
        move |text| bar.set_message(text.to_owned())
    }

    pub(super) fn finish(self) -> Timings {
        self.bar.finish_and_clear();
        self.timings
    }
}

pub(super) fn run(group: &Group, bytes: usize, steps: &mut Steps) -> Result<()> {
    let (rank, nranks) = (group.rank(), group.size());
    let mut all = zeroed(bytes.saturating_mul(nranks as usize))?;
    let pattern = Pattern::new(nranks, bytes.max(MESSAGE_BYTES))?;

    let last = nranks - 1;
    let mut message = pattern.of(rank, MESSAGE_BYTES).to_vec();
    steps.time("broadcast", || group.broadcast(last, &mut message))?;
    pattern.verify("broadcast", last, &message)?;

    all[rank as usize * bytes..][..bytes].copy_from_slice(pattern.of(rank, bytes));
    steps.time("allgather", || group.allgather(&mut all))?;
    for (block, from) in all.chunks(bytes.max(1)).zip(0..) {
        pattern.verify("allgather", from, block)?;
    }
    drop(all);

    let pair = |from: u32, to: u32| -> [u8; PAIR_BYTES] {
        (u64::from(from) << 32 | u64::from(to)).to_le_bytes()
    };
    let mut pairs: Vec<u8> = (0..nranks).flat_map(|to| pair(rank, to)).collect();
    steps.time("alltoall", || group.alltoall(&mut pairs))?;
    for (received, from) in pairs.chunks(PAIR_BYTES).zip(0..) {
        verify("alltoall", from, received, &pair(from, rank))?;
    }

    let (next, previous) = ((rank + 1) % nranks, (rank + last) % nranks);
    steps.time("neighbours", || {
        for (tag, to, from) in [(0, next, previous), (1, previous, next)] {
            group.send(to, tag, pattern.of(rank, MESSAGE_BYTES))?;
            message.fill(0);
            group.recv(from, tag, &mut message)?;
            pattern.verify("message", from, &message)?;
        }
        Ok(())
    })?;

    steps.time("proxy", || {
        let (proxy, sent) = (group.proxy(next)?, pattern.of(rank, MESSAGE_BYTES));
        let handle = proxy.call(Request::init(b""))?.handle;
        let reply = proxy.call(Request::new(handle, Op::SETUP, sent))?;
        verify("proxy reply", next, &reply.bytes, sent)?;
        proxy.call(Request::close(handle)).map(drop)
    })
}

/// Every rank makes the same number of barriers, and one that was held up catches up.
pub(super) fn hold(group: &Group, time: Duration) -> Result<()> {
    let (start, count) = (Instant::now(), time.div_duration_f64(HOLD_PERIOD).ceil() as u32);
    if count > 0 {
        tracing::info!("holding for {time:?}");
    }
    (1..=count).try_for_each(|tick| {
        thread::sleep((HOLD_PERIOD * tick).saturating_sub(start.elapsed()));
        group.barrier()
    })
}

impl Pattern {
    fn new(nranks: u32, bytes: usize) -> Result<Self> {
        let mut noise = zeroed(bytes.saturating_add(nranks as usize))?;
        fastrand::Rng::with_seed(0).fill(&mut noise);
        Ok(Self(noise))
    }

    fn of(&self, rank: u32, bytes: usize) -> &[u8] {
        &self.0[rank as usize..][..bytes]
    }

    fn verify(&self, what: &str, from: u32, received: &[u8]) -> Result<()> {
        verify(what, from, received, self.of(from, received.len()))
    }
}

fn verify(what: &str, from: u32, received: &[u8], sent: &[u8]) -> Result<()> {
    if received == sent {
        return Ok(());
    }
    Err(Error::new(Cause::System, format!("the {what} from rank {from} arrived with wrong bytes"))
        .with_likely("a NIC, a driver or a middlebox corrupts data that TCP's checksum lets pass"))
}

fn zeroed(bytes: usize) -> Result<MmapMut> {
    let buffer = MmapMut::map_anon(bytes).map_err(|_| {
        Error::new(Cause::LimitExceeded, format!("cannot allocate {bytes} bytes for the allgather"))
            .with_advice("lower --bytes: every rank holds that many from every rank")
    })?;
    // Small pages work too, at the price of more faults.
    let _ = buffer.advise(Advice::HugePage);
    Ok(buffer)
}
