//! Tests that need the wire's own types. The simulator, in the repository's tests/, has the rest.

mod golden;
mod violations;

use std::time::Instant;

use super::{Contact, Machine, Node, PeerId, Setup};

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

/// A leader and its follower, each with link 0 to the other, before they have said anything.
fn pair() -> [Node; 2] {
    let mut nodes = [0, 1].map(|rank| {
        let agreed = vec![("A".into(), "1".into())];
        let setup = Setup { me: contact(rank), nranks: 2, timeout: None, agreed };
        Node::new(setup, Instant::now()).unwrap().0
    });
    nodes[0].lead_alone();
    nodes[0].handle_accept(contact(1).id);
    nodes[1].follow(contact(0).id, 4000);
    nodes
}
