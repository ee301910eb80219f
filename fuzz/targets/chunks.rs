//! The net plugin's framing: any chunks and any bytes, on any flows, in reads of any size.
//!
//! Nothing may panic. A message that is called done is whole, and the rest of its buffer is
//! untouched. While every chunk carries the bytes that its header says, no buffer ever holds
//! another byte, which is what NCCL's LL protocols need.
#![no_main]

use std::collections::VecDeque;
use std::io::{IoSliceMut, Read};

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use rankwire::socket::Received;
use rankwire::socket::sync::Mutex;
use rankwire_nccl::stream::{Inbox, Reader, Source};

const FLOWS: usize = 3;
const UNTOUCHED: u8 = 0;

#[derive(Arbitrary, Debug)]
struct Input {
    first_message: u32,
    read_ahead: u8,
    is_direct: bool,
    buffers: Vec<Length>,
    steps: Vec<Step>,
}

/// Most lengths are multiples of 64, so that chunks often fit together.
#[derive(Arbitrary, Debug, Clone, Copy)]
enum Length {
    Round(u8),
    Odd(u8, u8),
}

#[derive(Arbitrary, Debug)]
enum Step {
    Post,
    Chunk { flow: u8, message: i8, message_len: Length, offset: Length, len: Length },
    Noise { flow: u8, bytes: Vec<u8> },
    Read { flow: u8, at_most: u8 },
    Close { flow: u8 },
    Take,
}

impl Length {
    fn get(self) -> u32 {
        match self {
            Self::Round(units) => u32::from(units % 16) * 64,
            Self::Odd(units, more) => u32::from(units % 16) * 64 + u32::from(more),
        }
    }
}

#[derive(Default)]
struct Flow {
    bytes: VecDeque<u8>,
    at_most: usize,
    is_direct: bool,
    is_closed: bool,
}

impl Source for Flow {
    fn read(&mut self, slices: &mut [IoSliceMut]) -> rankwire::Result<Received> {
        let mut arrived = &*self.bytes.make_contiguous();
        arrived = &arrived[..arrived.len().min(self.at_most)];
        let count = arrived.read_vectored(slices).expect("a slice can be read");
        self.bytes.drain(..count);
        Ok(match count {
            0 if self.is_closed => Received::Closed,
            0 => Received::Blocked,
            count => Received::Bytes(count),
        })
    }

    fn is_direct(&self) -> bool {
        self.is_direct
    }
}

fn right_byte(message: u32, at: u32) -> u8 {
    (message.wrapping_mul(31).wrapping_add(at) % 255) as u8 + 1
}

/// The length of each message that was done, in order.
fn run(input: &Input, buffers: &mut [Vec<u8>]) -> Vec<usize> {
    let inbox = Mutex::new(Inbox::starting_at(input.first_message));
    let mut readers = [(); FLOWS].map(|()| Reader::with_read_ahead(input.read_ahead.into()));
    let mut flows = [(); FLOWS].map(|()| Flow { is_direct: input.is_direct, ..Flow::default() });
    let (mut unposted, mut slots, mut done) = (buffers.iter_mut(), VecDeque::new(), Vec::new());
    for step in &input.steps {
        match *step {
            Step::Post if slots.len() < rankwire_nccl::stream::SLOTS => {
                let post = |buffer| inbox.lock().post(buffer).expect("a slot is free");
                slots.extend(unposted.next().map(Vec::as_mut_slice).map(post));
            }
            Step::Post => {}
            Step::Chunk { flow, message, message_len, offset, len } => {
                let message = input.first_message.wrapping_add_signed(message.into());
                let (offset, len) = (offset.get(), len.get());
                let bytes = &mut flows[usize::from(flow) % FLOWS].bytes;
                bytes.extend(
                    [message, message_len.get(), offset, len].map(u32::to_le_bytes).concat(),
                );
                bytes.extend((offset..offset + len).map(|at| right_byte(message, at)));
            }
            Step::Noise { flow, ref bytes } => flows[usize::from(flow) % FLOWS].bytes.extend(bytes),
            Step::Close { flow } => flows[usize::from(flow) % FLOWS].is_closed = true,
            Step::Read { flow, at_most } => {
                let flow = usize::from(flow) % FLOWS;
                flows[flow].at_most = 1 + usize::from(at_most);
                if readers[flow].advance(&mut flows[flow], &inbox).is_err() {
                    break;
                }
            }
            Step::Take => {
                if let Some(len) = slots.front().and_then(|&slot| inbox.lock().take(slot)) {
                    slots.pop_front();
                    done.push(len);
                }
            }
        }
    }
    done
}

fuzz_target!(|input: Input| {
    let sized = |len: &Length| vec![UNTOUCHED; len.get() as usize];
    let mut buffers: Vec<_> = input.buffers.iter().map(sized).collect();
    let done = run(&input, &mut buffers);
    let has_noise = input.steps.iter().any(|step| matches!(step, Step::Noise { .. }));
    for (index, buffer) in buffers.iter().enumerate() {
        let message = input.first_message.wrapping_add(index as u32);
        for (at, &byte) in buffer.iter().enumerate() {
            let is_right = has_noise || byte == right_byte(message, at as u32);
            match done.get(index) {
                Some(&len) if at < len => assert!(is_right),
                Some(_) => assert_eq!(byte, UNTOUCHED),
                None => assert!(is_right || byte == UNTOUCHED),
            }
        }
    }
});
