//! Tests that need the wire's own types. The simulator, in the repository's tests/, has the rest.

mod golden;
mod structure;
mod violations;

use std::time::Instant;

use super::net::Sender;
use super::wire::Control;
use super::{Action, Claim, Contact, LinkId, Machine, Node, PeerId, Report, Setup};
use crate::error::Party;

fn contact(rank: u32) -> Contact {
    Contact {
        id: PeerId { rank, nonce: 0xa0b0_c0d0 + rank },
        host: "gpu-1".into(),
        pid: 4000 + rank,
        addresses: ["192.0.2.7", "2001:db8::7"].map(|ip| ip.parse().unwrap()).into(),
        port: 40_000 + rank as u16,
        device_port: 41_000,
    }
}

/// A control message, in its frame.
fn encode(message: impl Into<Control>) -> Vec<u8> {
    let mut sender = Sender::new(false);
    sender.push_control(&message.into());
    sender.pop().unwrap().to_vec()
}

/// A leader and its follower, each with link 0 to the other, before they have said anything.
fn pair() -> [Node; 2] {
    let mut nodes = [0, 1].map(|rank| {
        let agreed = vec![("A".into(), "1".into())];
        let setup =
            Setup { me: contact(rank), nranks: 2, has_root: false, agreed, ..Setup::default() };
        Node::new(setup, Instant::now()).unwrap().0
    });
    nodes[0].handle_report(Report::HostName(Ok(Claim::Won { has_rival: false })));
    nodes[0].handle_accept(contact(1).id, None);
    nodes[1].handle_report(Report::HostName(Ok(Claim::Taken)));
    let mut actions = std::iter::from_fn(|| nodes[1].poll_action());
    assert!(actions.any(|action| matches!(action, Action::Dial(LinkId(0), _))));
    let (peer, party) = (contact(0).id, Party { pid: Some(4000), ..Party::default() });
    nodes[1].handle_report(Report::Connected { link: LinkId(0), peer, party, addresses: None });
    nodes
}
