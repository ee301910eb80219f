//! The net plugin's comms, over loopback.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic as the test does")]

mod sys;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rankwire_nccl::net::{Comm, Dials, Net};
use rankwire_socket::settings::{Environment, Setting, Sources};
use rankwire_socket::{Cause, Error, Result, SocketSettings};

use self::sys::{Buffer, allocations};

const KEY: &str = "RANKWIRE_JOB_KEY=4f1c9be27a60d3855e0b7cd2a91f6e43";
const LONGEST: usize = 1 << 20;

/// A transport on loopback, with settings such as `A=1 B=2`.
fn net(settings: &str) -> Result<Net> {
    let words = settings.split_whitespace().chain(["NCCL_SOCKET_IFNAME==lo"]);
    let variables =
        words.filter_map(|word| word.split_once('=')).map(|(n, v)| (n.into(), v.into()));
    let environment = Environment::Isolated(variables.collect());
    let sources = Sources::read(BTreeMap::new(), &environment, |_| false)?;
    let mut sockets = SocketSettings::default();
    for &setting in Setting::ALL {
        sources.setting(setting).map(|given| sockets.set(setting, given)).transpose()?;
    }
    Net::new(sockets, &sources)
}

/// Calls `step` as NCCL would, until it gives something.
fn spin<T>(mut step: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(result) = step()? {
            return Ok(result);
        }
        assert!(start.elapsed() < Duration::from_secs(120), "it is stuck");
        std::thread::yield_now();
    }
}

fn connect(from: &Net, to: &Net) -> Result<(Comm, Comm)> {
    let (mut listening, handle) = to.listen(0)?;
    let (dials, mut sender, mut receiver) = (Dials::default(), None, None);
    spin(|| {
        if sender.is_none() {
            sender = dials.connect(from, 0, &handle)?;
        }
        if receiver.is_none() {
            receiver = listening.accept()?;
        }
        Ok((sender.is_some() && receiver.is_some()).then_some(()))
    })?;
    Ok((sender.unwrap(), receiver.unwrap()))
}

fn pair(settings: &str) -> (Comm, Comm) {
    connect(&net(settings).unwrap(), &net(settings).unwrap()).unwrap()
}

/// Moves checked messages of random sizes, 8 at a time. It allocates only when it is made.
struct Traffic {
    rng: Rng,
    pattern: &'static [u8],
    zeros: Vec<u8>,
    free: Vec<Buffer>,
    sends: VecDeque<usize>,
    receives: VecDeque<(usize, Buffer, &'static [u8])>,
}

impl Traffic {
    fn new() -> Self {
        let mut rng = Rng::with_seed(1);
        let mut pattern = vec![0; 2 * LONGEST];
        rng.fill(&mut pattern);
        let free = (0..8).map(|_| Buffer::new(LONGEST)).collect();
        let (sends, receives) = (VecDeque::with_capacity(16), VecDeque::with_capacity(8));
        Self { rng, pattern: pattern.leak(), zeros: vec![0; LONGEST], free, sends, receives }
    }

    fn run(&mut self, sender: &Comm, receiver: &Comm, mut messages: usize) {
        let step = || {
            while messages > 0
                && self.sends.len() < 16
                && let Some(mut buffer) = self.free.pop()
            {
                let len = [0, self.rng.usize(..20_000), self.rng.usize(..LONGEST), LONGEST];
                let message =
                    &self.pattern[self.rng.usize(..LONGEST)..][..len[self.rng.usize(..4)]];
                self.sends.push_back(sender.send(message)?.unwrap());
                self.receives.push_back((
                    receiver.receive(buffer.lend())?.unwrap(),
                    buffer,
                    message,
                ));
                messages -= 1;
            }
            if let Some(&slot) = self.sends.front()
                && sender.test(slot)?.is_some()
            {
                self.sends.pop_front();
            }
            if let Some(&(slot, ..)) = self.receives.front()
                && let Some(len) = receiver.test(slot)?
            {
                let (_, mut buffer, message) = self.receives.pop_front().unwrap();
                let (filled, rest) = buffer.lend().split_at_mut(len);
                assert!(filled == message && *rest == self.zeros[len..], "wrong bytes");
                filled.copy_from_slice(&self.zeros[..len]);
                self.free.push(buffer);
            }
            Ok((messages == 0 && self.sends.is_empty() && self.receives.is_empty()).then_some(()))
        };
        spin(step).unwrap();
    }

    /// Runs until both ends have this many flows.
    fn widen(&mut self, sender: &Comm, receiver: &Comm, flows: usize) {
        let step = || {
            self.run(sender, receiver, 16);
            Ok(((sender.flows(), receiver.flows()) == (flows, flows)).then_some(()))
        };
        spin(step).unwrap();
    }
}

/// Small socket buffers leave the sender a backlog, however fast the receiver is.
const SMALL_BUFFERS: &str = "NCCL_SOCKET_SNDBUF=131072 NCCL_SOCKET_RCVBUF=131072";
const WIDTHS: [(&str, usize); 3] = [
    ("NCCL_NSOCKS_PERTHREAD=1", 1),
    ("NCCL_NSOCKS_PERTHREAD=5", 5),
    ("NCCL_SOCKET_NTHREADS=2 NCCL_NSOCKS_PERTHREAD=2", 5),
];

fn widened(settings: &str, flows: usize, traffic: &mut Traffic) -> (Comm, Comm) {
    let (sender, receiver) = pair(&format!("{settings} {SMALL_BUFFERS}"));
    traffic.widen(&sender, &receiver, flows);
    (sender, receiver)
}

#[test]
fn messages_arrive_whole_with_nothing_allocated() {
    let mut traffic = Traffic::new();
    for (settings, flows) in WIDTHS {
        let (sender, receiver) = widened(settings, flows, &mut traffic);
        let before = allocations();
        traffic.run(&sender, &receiver, 100);
        assert_eq!(allocations(), before, "{settings}");
    }
}

#[test]
fn encrypted_messages_arrive_whole() {
    let mut traffic = Traffic::new();
    for (settings, flows) in WIDTHS {
        let settings = format!("{settings} RANKWIRE_ENCRYPT=1 {KEY}");
        let (sender, receiver) = widened(&settings, flows, &mut traffic);
        traffic.run(&sender, &receiver, 30);
    }
}

#[test]
fn what_was_sent_before_a_close_arrives_and_then_the_close_is_named() {
    let mut traffic = Traffic::new();
    for (settings, flows) in WIDTHS {
        let (sender, receiver) = widened(settings, flows, &mut traffic);
        for message in traffic.pattern.chunks(1000).take(10) {
            let slot = sender.send(message).unwrap().unwrap();
            spin(|| sender.test(slot)).unwrap();
        }
        drop(sender);
        let mut buffer = Buffer::new(1000);
        for message in traffic.pattern.chunks(1000).take(10) {
            let slot = receiver.receive(buffer.lend()).unwrap().unwrap();
            spin(|| receiver.test(slot)).unwrap();
            assert_eq!(buffer.lend(), message);
        }
        let slot = receiver.receive(buffer.lend()).unwrap().unwrap();
        assert_eq!(spin(|| receiver.test(slot)).unwrap_err().cause, Cause::PeerExited);
    }
}

#[test]
fn a_sender_whose_receiver_has_gone_is_told() {
    let mut traffic = Traffic::new();
    for (settings, flows) in WIDTHS {
        let (sender, _) = widened(settings, flows, &mut traffic);
        let error = spin(|| {
            let slot = sender.send(traffic.pattern)?.unwrap();
            spin(|| sender.test(slot)).map(|_| None::<()>)
        });
        assert_eq!(error.unwrap_err().cause, Cause::PeerExited);
    }
}

#[test]
fn a_message_that_is_too_long_leaves_its_buffer_alone_and_fails_the_comm() {
    let (sender, receiver) = pair("");
    let mut buffer = Buffer::new(4);
    let slot = receiver.receive(buffer.lend()).unwrap().unwrap();
    sender.send(b"12345").unwrap();
    let error = spin(|| receiver.test(slot)).unwrap_err();
    assert_eq!((error.cause, &*buffer.lend()), (Cause::CallMismatch, &[0; 4][..]));
    assert_eq!(receiver.receive(buffer.lend()), Err(error));
}

#[test]
fn memory_that_is_deregistered_is_never_filled() {
    let (settings, flows) = WIDTHS[2];
    let (_sender, receiver) = widened(settings, flows, &mut Traffic::new());
    let (mut posted, other) = (Buffer::new(100), Buffer::new(100));
    let slot = receiver.receive(posted.lend()).unwrap().unwrap();
    receiver.release(&other.addresses());
    assert_eq!(receiver.test(slot), Ok(None));
    receiver.release(&posted.addresses());
    assert_eq!((receiver.flows(), receiver.test(slot).unwrap_err().cause), (0, Cause::Aborted));
}

#[test]
fn comms_that_share_a_listener_do_not_mix() {
    let (net, dials) = (net("").unwrap(), Dials::default());
    let listens: Vec<_> = (0..20).map(|_| net.listen(0).unwrap()).collect();
    // Nobody accepts yet, and the connects come in the other order.
    let mut senders = Vec::new();
    for (number, (_, handle)) in listens.iter().enumerate().rev() {
        let sender = spin(|| dials.connect(&net, 0, handle)).unwrap();
        sender.send(&[0; 20][..number]).unwrap();
        senders.push(sender);
    }
    for (number, (mut listening, _)) in listens.into_iter().enumerate() {
        let receiver = spin(|| listening.accept()).unwrap();
        let slot = receiver.receive(Buffer::new(20).lend()).unwrap().unwrap();
        assert_eq!(spin(|| receiver.test(slot)), Ok(number));
    }
}

#[test]
fn ends_that_cannot_work_together_say_why() {
    let failure = |from: &str, to: &str| -> Error {
        let from = net(&format!("{from} RANKWIRE_LINK_TIMEOUT=1"));
        from.and_then(|from| connect(&from, &net(to)?)).unwrap_err()
    };
    assert_eq!(failure(KEY, "RANKWIRE_JOB_KEY=another").cause, Cause::WrongJob);
    assert_eq!(failure(&format!("{KEY} RANKWIRE_ENCRYPT=1"), KEY).cause, Cause::SettingsMismatch);
    assert!(failure("", "RANKWIRE_ENCRYPT=1").to_string().contains("RANKWIRE_JOB_KEY"));
    assert!(failure("NCCL_SOCKET_NTHREADS=two", "").summary.contains("NCCL_SOCKET_NTHREADS"));
}

#[test]
fn an_accept_has_a_deadline() {
    let (mut listening, _) = net("RANKWIRE_TIMEOUT=50ms").unwrap().listen(0).unwrap();
    assert_eq!(spin(|| listening.accept()).unwrap_err().cause, Cause::NoAnswer);
}
