//! A joining rank's way up: to its host's leader or, for a leader, to the root and then to a parent.

use std::net::IpAddr;

use crate::Error;
use crate::error::Party;
use crate::group::context::Context;
use crate::group::directory::root_party;
use crate::group::ids::PeerId;
use crate::group::wire::{Contact, Place, RootMessage, Violation};

const ROOT: PeerId = PeerId::ROOT;

pub(super) enum Uplink {
    /// The host's election is still going on.
    Unknown,
    /// A leader dials the root, and then waits for it to name a parent.
    Registering,
    Attaching {
        parent: PeerId,
        /// Why an earlier parent could not be reached.
        earlier_trouble: Option<Error>,
    },
    /// With `via_root`, the root goes on relaying.
    Attached {
        parent: PeerId,
        via_root: bool,
    },
    Top,
}

impl Uplink {
    /// The rank above us, once we have a route to it.
    pub(super) fn parent(&self) -> Option<PeerId> {
        if let Self::Attached { parent, .. } = *self { Some(parent) } else { None }
    }

    /// Whether what the root says, and its loss, still concern us.
    pub(super) fn needs_root(&self) -> bool {
        !matches!(self, Self::Attached { via_root: false, .. })
    }

    /// Who we wait for, and what is wrong with the way there.
    pub(super) fn blocked_on(&self, cx: &Context) -> (Party, Option<Error>) {
        match self {
            Self::Unknown => (
                Party { host: Some("the first rank on this host".into()), ..Party::default() },
                None,
            ),
            Self::Registering | Self::Top => (root_party(), cx.net().trouble(ROOT)),
            Self::Attaching { parent, earlier_trouble } => (
                cx.directory().party_of(*parent),
                cx.net().trouble(*parent).or_else(|| earlier_trouble.clone()),
            ),
            Self::Attached { parent, .. } => {
                (cx.directory().party_of(*parent), cx.net().trouble(*parent))
            }
        }
    }

    pub(super) fn register(&self, cx: &mut Context, root_address: Option<IpAddr>) {
        let me = cx.directory().me().clone();
        cx.net_mut().send(ROOT, RootMessage::Register(me, root_address));
    }

    /// Takes a message of the root's that is about our parent.
    pub(super) fn handle_root(
        &mut self,
        cx: &mut Context,
        message: RootMessage,
    ) -> Result<(), Violation> {
        match (message, &*self) {
            (RootMessage::SeenAt(ip), Self::Registering) => {
                let mut addresses = cx.directory().me().addresses.clone();
                addresses.insert(addresses.len().min(1), ip);
                cx.net_mut().directory_mut().set_addresses(addresses);
            }
            (RootMessage::Attach(parent), Self::Registering | Self::Attaching { .. }) => {
                self.turn_to(cx, parent)
            }
            (RootMessage::Relay(parent), Self::Registering | Self::Attaching { .. }) => {
                let id = parent.id;
                self.turn_to(cx, parent);
                cx.net_mut().send(ROOT, RootMessage::Relaying);
                cx.net_mut().relay_via_root(id);
            }
            (RootMessage::TopAnswers(answer), &Self::Attaching { parent, .. }) => {
                cx.net_mut().handle_answer(parent, &answer)
            }
            // These crossed our word that we have attached.
            (
                RootMessage::TopAnswers(_) | RootMessage::Attach(_) | RootMessage::Relay(_),
                Self::Attached { .. },
            ) => {}
            _ => return Err(Violation("a message that the root does not send")),
        }
        Ok(())
    }

    /// A channel has its first route. If it is the parent's, returns our place in the tree.
    pub(super) fn handle_connected(&mut self, cx: &Context, peer: PeerId) -> Option<Place> {
        if !matches!(*self, Self::Attaching { parent, .. } if parent == peer) {
            return None;
        }
        let via_root = cx.net().peer(peer)?.relay().is_some();
        *self = Self::Attached { parent: peer, via_root };
        Some(Place { leader: cx.rank(), parent: Some(peer.rank), via_root })
    }

    pub(super) fn handle_unreachable(&self, cx: &mut Context, peer: PeerId, trouble: Error) {
        if matches!(*self, Self::Attaching { parent, .. } if parent == peer) {
            cx.net_mut().send(ROOT, RootMessage::Unreachable(trouble));
        }
    }

    fn turn_to(&mut self, cx: &mut Context, contact: Contact) {
        let (parent, mut earlier_trouble) = (contact.id, None);
        if let Self::Attaching { parent: earlier, .. } = *self
            && earlier != parent
        {
            earlier_trouble = cx.net().trouble(earlier);
            cx.net_mut().forget(earlier);
        }
        cx.net_mut().directory_mut().add_neighbour(contact);
        cx.net_mut().join_tree(parent);
        *self = Self::Attaching { parent, earlier_trouble };
    }
}
