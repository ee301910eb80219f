//! What passes between a state machine and its driver, which owns the sockets and the clock.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use bytes::Bytes;

use super::ids::{GroupId, LinkId, PeerId};
use super::wire::Contact;
use crate::error::Party;
use crate::judge::{DialEvidence, LinkSample, ListenerReport};
use crate::{Error, SocketType};

/// A state machine, as its driver sees it. Call [`set_time`](Self::set_time) before any input, and
/// after any input
///
/// 1. carry out each [`poll_action`](Self::poll_action), and only then
/// 2. call [`transmit`](Self::transmit) for each [`poll_writable`](Self::poll_writable),
///
/// and repeat both until neither has more, ending with the first. The handshake is the driver's job: a machine sees a link
/// only once both ends are proven. Input for a closed link is ignored.
pub trait Machine {
    /// Moves the machine's clock on. If it had asked to be woken much earlier, the process was
    /// suspended, and the time since then counts against no peer.
    fn set_time(&mut self, now: Instant);

    /// When [`handle_timeout`](Self::handle_timeout) is next needed.
    fn poll_timeout(&self) -> Option<Instant>;

    /// Does the next thing that is due, and returns whether there was one. Feed the machine what
    /// its links hold first, or a process that was stopped would take its peers for silent.
    fn handle_timeout(&mut self) -> bool;

    /// A caller has passed the handshake, from this address or on a Unix socket.
    fn handle_accept(&mut self, caller: PeerId, address: Option<SocketAddr>) -> LinkId;

    /// Bytes have arrived. If they are part of `owner`, payloads are kept with no copy.
    fn handle_bytes(&mut self, link: LinkId, bytes: &[u8], owner: Option<&Bytes>);

    /// If the link's next bytes are many and bound for a caller's buffer, has `read` put them
    /// there, and returns how many it read.
    fn read_in_place(
        &mut self,
        _link: LinkId,
        _read: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        None
    }

    /// Whether the link must be left unread until [`Action::Resume`].
    fn is_paused(&self, _link: LinkId) -> bool {
        false
    }

    /// Anything else that the kernel has shown.
    fn handle_report(&mut self, report: Report);

    /// The next thing for the driver to do.
    fn poll_action(&mut self) -> Option<Action>;

    /// A link that has gained something to write.
    fn poll_writable(&mut self) -> Option<LinkId>;

    /// Offers the link's bytes to `write`, which returns how many it took, until it takes none.
    /// In that case, call this again once the link has room.
    fn transmit(&mut self, link: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize);
}

/// Something that a machine needs its driver to do.
#[derive(Debug)]
pub enum Action {
    /// Try to bind this host's Unix name of this number. Reply with [`Report::HostName`].
    BindHostName(u32),
    /// Dial, with retries, until told to close. Report [`Report::Connected`], and
    /// [`Report::Dialling`] when an attempt first fails and when the dial gives up.
    Dial(LinkId, Box<Target>),
    /// Have a dial try this as well.
    AddTarget(LinkId, Box<Target>),
    /// Reply with [`Report::Dialling`].
    InspectDial(LinkId),
    /// Reply with [`Report::Sample`], if the kernel gives one.
    SampleLink(LinkId),
    /// Reply with [`Report::Unacknowledged`].
    CheckDelivery(LinkId),
    /// Drop the dial or the connection.
    Close(LinkId),
    /// Drop the connection and what it has not sent, so that its peer is told at once.
    Reset(LinkId),
    /// Make a pair of sockets, and use one as `link`. The other stands for a connection to `peer`:
    /// the one that the dial `ticket` was for or, with none, one that `peer` has opened.
    Pair {
        /// Our end.
        link: LinkId,
        /// The rank at the far end.
        peer: PeerId,
        /// What the connection is for.
        socket_type: SocketType,
        /// The caller's dial.
        ticket: Option<LinkId>,
    },
    /// Read a link that was paused.
    Resume(LinkId),
    /// Shut down the link's writes.
    Shutdown(LinkId),
    /// Have this host try our listener at this address, unless it has. Reply with
    /// [`Report::Listener`].
    InspectListener(Option<IpAddr>),
    /// Listen on one more port. Reply with [`Report::Port`].
    OpenPort,
    /// Reply with [`Report::Starved`] if the process cannot open a descriptor.
    CheckDescriptors,
    /// Close the root's listener, or the host's Unix name, which the next join may want at once.
    StopListening,
    /// Listen at the root's address again, if it is free.
    ListenAgain,
    /// Close every listener. This rank has left, and would not tell a caller why.
    CloseListeners,
    /// The group has failed, which ends the driver's own waits on it.
    Failed(GroupId),
    /// Something was wrong, and was worked around.
    Finding(Error),
    /// A wait is long, though still within its deadline.
    LongWait(Error),
    /// Something went wrong that fails no call.
    Warn(Error),
}

/// Whom to dial.
#[derive(Clone, Debug)]
pub enum Target {
    /// The holder of this host's Unix name of this number. It gets one attempt.
    HostName(u32),
    /// The root, which must answer as this id if there is one.
    Root(Option<PeerId>, Segments),
    /// The root, at the addresses that work only on its own host.
    RootAtHome {
        /// Its name has no address.
        is_unresolved: bool,
    },
    /// A rank.
    Rank {
        /// Who it is, and where it listens.
        contact: Contact,
        /// It is on this host, at its Unix socket.
        is_local: bool,
        /// What the connection is for.
        socket_type: SocketType,
        /// If that rank is part-way through dialling us, reply with [`Report::Crossing`] instead.
        gives_way: bool,
        /// How large its packets may be.
        segments: Segments,
    },
}

/// The most bytes in one TCP segment, or `None` for what the route allows.
pub type Segments = Option<u16>;

/// What the kernel has shown.
#[derive(Debug)]
pub enum Report {
    /// What came of [`Action::BindHostName`].
    HostName(Result<Claim, Error>),
    /// A dial has passed the handshake.
    Connected {
        /// The dial.
        link: LinkId,
        /// Who answered it.
        peer: PeerId,
        /// Its address or, on a Unix socket, its process id.
        party: Party,
        /// For a dial of the root: the addresses to advertise, now that one is known to work.
        addresses: Option<Result<Vec<IpAddr>, Error>>,
    },
    /// The dial was not started, because its peer's own is nearly through.
    Crossing(LinkId),
    /// Where a dial stands.
    Dialling(LinkId, Box<DialState>),
    /// What `TCP_INFO` shows, with our end of the link and the peer's.
    Sample(LinkId, Box<(LinkSample, Party, Party)>),
    /// The peer's host has all that was written to the link, but for this many bytes at most. Say
    /// so before the link's end, too.
    Unacknowledged(LinkId, u64),
    /// The link has ended: by the peer closing it, or else with this error.
    Ended(LinkId, Option<Error>),
    /// What our listener sees.
    Listener(ListenerReport),
    /// The port that [`Action::OpenPort`] opened, if it could.
    Port(Option<u16>),
    /// Whether any caller is part-way through its handshake.
    PendingCallers(bool),
    /// What a listener has found.
    Finding(Error),
    /// The process cannot open a descriptor.
    Starved(Error),
}

/// Who holds this host's name.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    /// We do.
    Won {
        /// Ranks of the same launch, with another key, have a leader here too.
        has_rival: bool,
    },
    /// Another process does.
    Taken,
}

/// A dial that has not connected.
#[derive(Debug)]
pub struct DialState {
    /// What its attempts have shown.
    pub evidence: DialEvidence,
    /// A socket has connected, and waits for the listener's reply.
    pub awaits_reply: bool,
    /// It makes no more attempts.
    pub is_over: bool,
    /// For a dial of the root: what the settings say about it.
    pub root: Option<RootFacts>,
}

/// Where the root's address is from, and what else may explain a dial of it.
#[derive(Debug, Default)]
pub struct RootFacts {
    /// Who starts the root, or `None` if it is that of a unique id.
    pub starter: Option<String>,
    /// Whether the settings put it on this host, if they say.
    pub is_here: Option<bool>,
    /// Lines of evidence.
    pub notes: Vec<String>,
    /// Advice that goes before any other.
    pub advice: Option<String>,
}
