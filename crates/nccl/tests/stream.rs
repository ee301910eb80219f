//! Seeded streams over flows that stall, and that take and give bytes in pieces of any size.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic as the test does")]

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};

use fastrand::Rng;
use rankwire_nccl::stream::*;
use rankwire_socket::sync::Mutex;
use rankwire_socket::{Cause, Received, Result};
use zerocopy::IntoBytes;

/// No message has this byte.
const UNTOUCHED: u8 = 0;

/// What the memory of all receive buffers must come to hold, and where it lies.
struct Image {
    address: usize,
    bytes: Vec<u8>,
}

/// One flow. It checks each byte that it is made to store in a receive buffer, as it stores it.
struct Pipe<'a> {
    rng: Rng,
    bytes: VecDeque<u8>,
    capacity: usize,
    is_direct: bool,
    image: &'a Image,
}

impl Pipe<'_> {
    fn piece(&mut self) -> usize {
        [0, 1, self.rng.usize(..40), self.rng.usize(..2000), usize::MAX][self.rng.usize(..5)]
    }
}

impl Sink for Pipe<'_> {
    fn write(&mut self, slices: &[IoSlice]) -> Result<usize> {
        let (before, room) = (self.bytes.len(), self.piece().min(self.capacity - self.bytes.len()));
        self.bytes.extend(slices.iter().flat_map(|slice| slice.iter()).take(room));
        Ok(self.bytes.len() - before)
    }

    fn flush(&mut self) -> Result<bool> {
        Ok(self.is_direct || self.rng.bool())
    }
}

impl Source for Pipe<'_> {
    fn read(&mut self, slices: &mut [IoSliceMut]) -> Result<Received> {
        let (before, count) = (self.bytes.len(), self.piece().min(self.bytes.len()));
        for place in slices.iter_mut().flat_map(|slice| slice.iter_mut()).take(count) {
            let byte = self.bytes.pop_front().unwrap();
            let at = std::ptr::from_mut(place).addr().wrapping_sub(self.image.address);
            if let Some(&right) = self.image.bytes.get(at) {
                assert!(self.is_direct, "a source that stores in any order was given a buffer");
                assert_ne!(right, UNTOUCHED, "a byte landed outside its message");
                assert_eq!((*place, byte), (UNTOUCHED, right), "a byte landed twice, or was wrong");
            }
            *place = byte;
        }
        Ok(match before - self.bytes.len() {
            0 => Received::Blocked,
            count => Received::Bytes(count),
        })
    }

    fn is_direct(&self) -> bool {
        self.is_direct
    }
}

/// Runs one stream for at most `steps`, and checks the receive buffers. Says whether it finished.
fn run(seed: u64, steps: usize) -> bool {
    let mut rng = Rng::with_seed(seed);
    let longest = [1, 300, 3000, 40_000][rng.usize(..4)];
    let messages: Vec<Vec<u8>> = (0..rng.usize(1..=(100_000 / longest).min(80)))
        .map(|_| {
            let len = [0, LINE, rng.usize(..=longest), rng.usize(..=longest)][rng.usize(..4)];
            (0..len).map(|_| rng.u8(1..)).collect()
        })
        .collect();
    let rooms: Vec<_> =
        messages.iter().map(|it| it.len() + rng.usize(..2) * rng.usize(..200)).collect();
    let mut memory = vec![UNTOUCHED; rooms.iter().sum()];
    let mut image = Image { address: memory.as_ptr().addr(), bytes: Vec::new() };
    for (message, room) in messages.iter().zip(&rooms) {
        image.bytes.extend(message.iter().copied().chain([UNTOUCHED; 200]).take(*room));
    }

    let done = transfer(&mut rng, steps, &messages, &rooms, &mut memory, &image);
    let whole = rooms[..done].iter().sum();
    assert!(
        memory[..whole] == image.bytes[..whole],
        "seed {seed}: a message that is done is wrong"
    );
    let is_clean = |(&byte, &right)| byte == right || byte == UNTOUCHED;
    assert!(memory.iter().zip(&image.bytes).all(is_clean), "seed {seed}: a stray byte");
    done == messages.len()
}

/// Takes random steps at both ends, and says how many messages were received.
fn transfer(
    rng: &mut Rng,
    steps: usize,
    messages: &[Vec<u8>],
    rooms: &[usize],
    mut memory: &mut [u8],
    image: &Image,
) -> usize {
    let first = [0, u32::MAX - 5, i32::MAX as u32 - 5][rng.usize(..3)];
    let (mut outbox, inbox) = (Outbox::starting_at(first), Mutex::new(Inbox::starting_at(first)));
    let (send_depth, receive_depth) = (rng.usize(1..=SLOTS), rng.usize(1..=SLOTS));
    let longest_chunk = [1, 1000, 100_000][rng.usize(..3)];
    let (is_direct, read_ahead) = (rng.bool(), [0, 100, 16 << 10][rng.usize(..3)]);
    let count = [1, 2, rng.usize(1..=MAX_FLOWS)][rng.usize(..3)];
    let mut flows: Vec<_> = (0..count)
        .map(|_| {
            let capacity = [50, 5000, 1 << 20][rng.usize(..3)];
            let pipe = Pipe { rng: rng.fork(), bytes: VecDeque::new(), capacity, is_direct, image };
            (Writer::default(), pipe, Reader::with_read_ahead(read_ahead))
        })
        .collect();

    let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
    let (mut sent, mut received) = (0, 0);
    for _ in 0..steps {
        let (next_send, next_receive) = (sent + sends.len(), received + receives.len());
        let index = rng.usize(..count);
        let (writer, pipe, reader) = &mut flows[index];
        match rng.u8(..8) {
            0 if next_send < messages.len() && sends.len() < send_depth => {
                sends.push_back(outbox.post(&messages[next_send]).unwrap());
            }
            1 if next_receive < rooms.len() && receives.len() < receive_depth => {
                let buffer = memory.split_off_mut(..rooms[next_receive]).unwrap();
                receives.push_back(inbox.lock().post(buffer).unwrap());
            }
            2..=4 => {
                if writer.is_idle() {
                    let limit = rng.usize(..=longest_chunk);
                    let cut = || outbox.cut(|_| rng.usize(..=longest_chunk));
                    writer.start(std::iter::from_fn(cut), limit);
                }
                writer.advance(pipe, |message| outbox.written(message)).unwrap();
            }
            // The first flow is slow, so that the others run far ahead of it.
            _ if index == 0 && count > 1 && rng.u8(..8) > 0 => {}
            _ => _ = reader.advance(pipe, &inbox).unwrap(),
        }
        if let Some(len) = sends.front().and_then(|&slot| outbox.take(slot)) {
            assert_eq!(len, messages[sent].len());
            sends.pop_front();
            sent += 1;
        }
        if let Some(len) = receives.front().and_then(|&slot| inbox.lock().take(slot)) {
            assert_eq!(len, messages[received].len());
            receives.pop_front();
            received += 1;
        }
        if (sent, received) == (messages.len(), messages.len()) {
            assert!(!outbox.has_backlog());
            break;
        }
    }
    received
}

#[test]
fn any_sizes_depths_flows_and_pieces_give_the_right_bytes() {
    for seed in 0..400 {
        assert!(run(seed, 20_000_000), "seed {seed} is stuck");
    }
}

#[test]
fn at_any_moment_a_buffer_holds_only_its_own_messages_bytes_in_their_place() {
    let unfinished = (1000..1600).filter(|&seed| !run(seed, 1 << (seed % 12))).count();
    assert!(unfinished > 300, "only {unfinished} streams were stopped part-way");
}

fn header(message: u32, message_len: u32, offset: u32, len: u32) -> Header {
    zerocopy::transmute!([message, message_len, offset, len].map(u32::to_le_bytes))
}

#[test]
fn golden_bytes() {
    let mut outbox = Outbox::starting_at(0x0102);
    outbox.post(&[7; 130]);
    outbox.cut(|_| LINE).unwrap();
    let expected = [2, 1, 0, 0, 130, 0, 0, 0, 128, 0, 0, 0, 2, 0, 0, 0];
    assert_eq!(outbox.cut(|_| LINE).unwrap().header.as_bytes(), expected);
}

#[test]
fn a_chunk_that_does_not_fit_gets_no_place() {
    for (bad, cause) in [
        (header(1, 1001, 0, 1), Cause::CallMismatch),
        (header(0, 600, 384, 128), Cause::NotAPeer),
        (header(0, 512, 128, 128), Cause::NotAPeer),
        (header(0, 512, 0, 256), Cause::NotAPeer),
        (header(0, 512, 384, 256), Cause::NotAPeer),
        (header(0, 512, 260, 4), Cause::NotAPeer),
        (header(0, 512, 256, 0), Cause::NotAPeer),
        (header(0, 512, u32::MAX - 127, 256), Cause::NotAPeer),
        (header(u32::MAX - 30, 8, 0, 8), Cause::NotAPeer),
    ] {
        let [first, second] = &mut [[0; 1000]; 2];
        let mut inbox = Inbox::default();
        inbox.post(first);
        inbox.post(second);
        assert_eq!(inbox.claim(&header(0, 512, 128, 128)).unwrap().unwrap().len(), 128);
        assert_eq!(inbox.claim(&bad).unwrap_err().cause, cause, "{bad:?}");
    }
}

#[test]
fn chunks_that_run_far_ahead_wait_for_the_earlier_ones() {
    const LINES: u32 = 1000;
    let mut buffer = vec![0; LINES as usize * LINE];
    let mut inbox = Inbox::default();
    inbox.post(&mut buffer);
    let mut claim = |line| inbox.claim(&header(0, LINES * 128, line * 128, 128)).unwrap().is_some();
    let waiting = (1..LINES).step_by(2).find(|&line| !claim(line)).unwrap();
    assert!(claim(0) && claim(waiting));
}

#[test]
fn only_so_many_messages_are_under_way() {
    let (mut outbox, mut inbox) = (Outbox::default(), Inbox::default());
    let posted: Vec<_> = (0..=SLOTS).map(|_| (outbox.post(&[]), inbox.post(&mut []))).collect();
    assert_eq!(posted[SLOTS - 1..], [(Some(SLOTS - 1), Some(SLOTS - 1)), (None, None)]);
}
