//! What is timed, at which sizes, and how often.

pub(crate) const LARGEST: usize = 256 << 20;
const EVERY_SIZE: &[usize] = &[0, 64, 4 << 10, 256 << 10, 16 << 20, LARGEST];
/// For a call that takes the same path as one that is timed at every size.
const TWO_SIZES: &[usize] = &[64, 16 << 20];
const PROXY_SIZES: &[usize] = &[0, 64, 4 << 10, 256 << 10, 16 << 20];

/// One way of making the calls.
pub(crate) trait Rival {
    /// Makes `call` on all of `data`. Where it has a sender or a root, that is `from`.
    fn run(&mut self, call: Call, from: u32, data: &mut Vec<u8>);
}

#[derive(Clone, Copy)]
pub(crate) enum Call {
    Barrier(Style),
    Broadcast(Style),
    Allgather(Style),
    Allgatherv(Style),
    Alltoall(Style),
    Message(Style),
    Socket,
    /// Rank 0 calls rank 1's proxy, which answers with no bytes.
    Proxy,
    Split,
    Among,
    Shrink,
    /// By no new ranks, with the id's making.
    Grow,
    /// With the id's making and its broadcast.
    Init,
    Select,
}

#[derive(Clone, Copy)]
pub(crate) enum Style {
    Blocking,
    Request,
}

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) call: Call,
    pub(crate) bytes: Option<usize>,
}

pub(crate) fn cases() -> impl Iterator<Item = Case> {
    use Style::{Blocking, Request};
    let calls: [(_, _, &[usize]); _] = [
        ("barrier", Call::Barrier(Blocking), &[]),
        ("broadcast", Call::Broadcast(Blocking), EVERY_SIZE),
        ("allgather", Call::Allgather(Blocking), EVERY_SIZE),
        ("allgatherv", Call::Allgatherv(Blocking), TWO_SIZES),
        ("alltoall", Call::Alltoall(Blocking), EVERY_SIZE),
        ("send, recv", Call::Message(Blocking), EVERY_SIZE),
        ("ibarrier", Call::Barrier(Request), &[]),
        ("ibroadcast", Call::Broadcast(Request), TWO_SIZES),
        ("iallgather", Call::Allgather(Request), TWO_SIZES),
        ("iallgatherv", Call::Allgatherv(Request), TWO_SIZES),
        ("ialltoall", Call::Alltoall(Request), TWO_SIZES),
        ("isend, irecv", Call::Message(Request), TWO_SIZES),
        ("socket send, recv", Call::Socket, &EVERY_SIZE[1..]),
        ("proxy call", Call::Proxy, PROXY_SIZES),
        ("split, close", Call::Split, &[]),
        ("among, close", Call::Among, &[]),
        ("shrink, close", Call::Shrink, &[]),
        ("grow, close", Call::Grow, &[]),
        ("init, close", Call::Init, &[]),
        ("select", Call::Select, &[]),
    ];
    calls.into_iter().flat_map(|(name, call, sizes)| {
        let sizes = sizes.iter().copied().map(Some).chain(sizes.is_empty().then_some(None));
        sizes.map(move |bytes| Case { name, call, bytes })
    })
}

impl Call {
    pub(crate) fn has_bare_twin(self) -> bool {
        !matches!(self, Self::Among | Self::Grow | Self::Init | Self::Select)
    }
}

impl Case {
    /// Even, so that each rank sends as often, and the last message comes to the rank that times.
    pub(crate) fn repeats(self) -> u32 {
        match self.call {
            Call::Grow | Call::Init | Call::Select => 10,
            _ => ((8 << 20) / self.bytes.unwrap_or(0).max(1)).clamp(1, 100) as u32 * 2,
        }
    }

    pub(crate) fn samples(self) -> usize {
        match self.bytes {
            Some(LARGEST) => 1,
            _ => 5,
        }
    }
}
