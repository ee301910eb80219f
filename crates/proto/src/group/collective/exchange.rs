//! The part of a collective that rides the tree.
//!
//! A rank that has heard from all neighbours but one sends that one its side's share. A rank that
//! has heard from all sends the result to the others. So the halves meet wherever the last rank
//! arrives, each edge carries one frame each way, and two ranks need a single hop.

use std::ops::Range;

use bytes::Bytes;

use crate::group::wire::{Payload, Violation};

pub(super) struct Exchange {
    /// Sorted.
    unheard: Vec<u32>,
    /// The neighbour that has our share, and so needs no result.
    shared_with: Option<u32>,
    /// The parts of the buffer that our side has given, until they are shared.
    runs: Vec<Range<usize>>,
    /// The result as it came, to pass on with no copy.
    result: Option<Bytes>,
}

/// What an exchange has to send next.
#[derive(Debug, PartialEq)]
pub(super) enum Turn {
    Wait,
    Share(u32, Bytes),
    /// The buffer is whole, and goes to every neighbour but this one.
    Result {
        except: Option<u32>,
        bytes: Option<Bytes>,
    },
}

pub(super) const MISFIT: Violation = Violation("a frame that does not fit the call");

impl Exchange {
    /// `own` is this rank's part of the buffer.
    pub(super) fn new(neighbours: &[u32], own: Range<usize>) -> Self {
        let mut unheard = neighbours.to_vec();
        unheard.sort_unstable();
        let runs = if own.is_empty() { Vec::new() } else { vec![own] };
        Self { unheard, shared_with: None, runs, result: None }
    }

    pub(super) fn unheard(&self) -> &[u32] {
        &self.unheard
    }

    pub(super) fn has_shared(&self) -> bool {
        self.shared_with.is_some()
    }

    /// A share is runs of the buffer, each behind its offset and length.
    pub(super) fn take_share(
        &mut self,
        from: u32,
        mut share: &[u8],
        data: &mut [u8],
    ) -> Result<(), Violation> {
        self.hear(from)?;
        while !share.is_empty() {
            let run = place_run(&mut share, data).ok_or(Violation("a malformed share"))?;
            self.runs.push(run);
        }
        Ok(())
    }

    pub(super) fn take_result(
        &mut self,
        from: u32,
        result: Payload,
        data: &mut [u8],
    ) -> Result<(), Violation> {
        if self.shared_with != Some(from) {
            return Err(MISFIT);
        }
        self.hear(from)?;
        self.result = place_result(result, data)?;
        Ok(())
    }

    pub(super) fn next_turn(&mut self, data: &[u8]) -> Turn {
        match self.unheard[..] {
            [] => Turn::Result { except: self.shared_with, bytes: self.result.take() },
            [last] if self.shared_with.is_none() => {
                self.shared_with = Some(last);
                Turn::Share(last, self.encode_share(data).into())
            }
            _ => Turn::Wait,
        }
    }

    fn hear(&mut self, from: u32) -> Result<(), Violation> {
        self.unheard.remove(self.unheard.binary_search(&from).or(Err(MISFIT))?);
        Ok(())
    }

    fn encode_share(&mut self, data: &[u8]) -> Vec<u8> {
        self.runs.sort_unstable_by_key(|run| run.start);
        self.runs.dedup_by(|next, run| {
            let joins = next.start <= run.end;
            run.end = if joins { run.end.max(next.end) } else { run.end };
            joins
        });
        let mut share = Vec::with_capacity(self.runs.iter().map(|run| 8 + run.len()).sum());
        for run in self.runs.drain(..) {
            share.extend((run.start as u32).to_le_bytes());
            share.extend((run.len() as u32).to_le_bytes());
            share.extend_from_slice(&data[run]);
        }
        share
    }
}

/// Copies a whole result into `data`. Returns it if it can be passed on with no copy.
pub(super) fn place_result(result: Payload, data: &mut [u8]) -> Result<Option<Bytes>, Violation> {
    if result.len() != data.len() {
        return Err(MISFIT);
    }
    data.copy_from_slice(&result);
    Ok(if let Payload::Shared(bytes) = result { Some(bytes) } else { None })
}

fn place_run(share: &mut &[u8], data: &mut [u8]) -> Option<Range<usize>> {
    let mut number = || Some(u32::from_le_bytes(share.split_off(..4)?.try_into().ok()?) as usize);
    let (start, len) = (number()?, number().filter(|&len| len > 0)?);
    data.get_mut(start..start + len)?.copy_from_slice(share.split_off(..len)?);
    Some(start..start + len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_halves_meet_at_the_last_rank_to_arrive() {
        let mut data = [*b"a..", *b".b.", *b"..c"];
        let [mut first, mut middle, mut last] = [(&[1][..], 0..1), (&[0, 2], 1..2), (&[1], 2..3)]
            .map(|(next, own)| Exchange::new(next, own));
        assert_eq!(middle.next_turn(&data[1]), Turn::Wait);
        let Turn::Share(1, share) = first.next_turn(&data[0]) else {
            panic!("a leaf shares at once")
        };
        middle.take_share(0, &share, &mut data[1]).unwrap();
        assert!(middle.take_share(0, &share, &mut data[1]).is_err(), "it has heard from that one");
        let Turn::Share(2, share) = middle.next_turn(&data[1]) else { panic!("one is left") };
        assert_eq!(share.len(), 8 + 2, "runs that touch are merged");
        last.take_share(1, &share, &mut data[2]).unwrap();
        assert_eq!(
            (last.next_turn(&data[2]), &data[2]),
            (Turn::Result { except: None, bytes: None }, b"abc")
        );
    }
}
