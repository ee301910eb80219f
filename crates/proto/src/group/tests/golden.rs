//! Pins the wire format to golden.txt. A change to that file needs a new `handshake::VERSION`.

use std::time::Duration;

use super::{contact, pair};
use crate::error::{Icmp, Phase};
use crate::group::link::Outbox;
use crate::group::wire::{Blame, Call, CallKind, Control, Question, Topic};
use crate::group::{Answer, Buffer, Collective, GroupId, LinkId, Machine, Node};
use crate::judge::ListenerReport;
use crate::{Cause, Error};

#[test]
fn the_wire_format_is_unchanged() {
    let line = |(name, bytes): (String, Vec<u8>)| {
        format!("{name} {}\n", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let now: String = controls().into_iter().chain(conversation()).map(line).collect();
    assert!(now == include_str!("golden.txt"), "it is now:\n{now}");
}

/// One of each control message, in its frame.
fn controls() -> Vec<(String, Vec<u8>)> {
    let group = GroupId(0x0102);
    let error = || Error::new(Cause::PeerExited, "gone");
    let mut full = error().with_phase(Phase::Call).with_note("n").with_likely("l").with_advice("a");
    full = full.with_local(contact(1).party()).with_peer(contact(2).party());
    full.evidence.errno = Some(104);
    full.evidence.icmp = Some(Icmp { kind: 3, code: 13, sender: None });
    full.evidence.elapsed = Some(Duration::from_millis(1500));
    full.evidence.settings = vec!["S".into()];
    let call = Some(Call { kind: CallKind::Broadcast, root: 2, size: 9 });
    let question = |topic| Question { topic, depth: 8 };
    let [idle, silent, waiting, left] = [1, 2, 3, 4].map(|rank| [rank, 6, 7].into_iter().collect());
    let blame = Blame { idle, silent, waiting, left, trouble: Some(error()) };
    let listening = Answer::Listening { report: ListenerReport::default(), moved_to: Some(80) };
    let controls = [
        Control::Register(contact(1)),
        Control::Top { await_close: true },
        Control::Attach(contact(2)),
        Control::Attached,
        Control::Unreachable(error()),
        Control::Done,
        Control::Overdue,
        Control::Warning(error()),
        Control::Offer { group, tag: -2, offer: 3, len: 300 },
        Control::Pull { offer: 3, stream: 4 },
        Control::Taken { offer: 3 },
        Control::Credit(1 << 18),
        Control::Watch { group, ancestors: vec![GroupId::WORLD] },
        Control::Inquire(question(Topic::Call { group, number: 5, call })),
        Control::Inquire(question(Topic::Anyone(group))),
        Control::Heard,
        Control::Reply(question(Topic::Message), Box::new(blame)),
        Control::Ping,
        Control::Ask { origin: 1, target: 2 },
        Control::Answer { origin: 1, target: 2, answer: listening },
        Control::Answer { origin: 1, target: 2, answer: Answer::Left },
        Control::Answer { origin: 1, target: 2, answer: Answer::Unknown },
        Control::Fail { group, error: full, dead: Some(2) },
        Control::Aside("why".into()),
        Control::Leave(group),
        Control::Spare,
        Control::Goodbye,
        Control::RollCall { level: 2 },
        Control::Present(Some(error())),
        Control::WatchAll { group, ancestors: vec![GroupId::WORLD] },
        Control::Confirm(300),
        Control::Confirmed(300),
        Control::Collect(group),
        Control::Losses { group, errors: vec![error()] },
        Control::Undecided { group, error: error(), is_poll: true },
        Control::Decided { group, succeeded: true },
    ];
    let encode = |control: &Control| {
        let mut outbox = Outbox::default();
        outbox.push_control(control);
        let name = format!("{control:?}").chars().take_while(char::is_ascii_alphabetic).collect();
        (name, outbox.pop().unwrap().to_vec())
    };
    controls.iter().map(encode).collect()
}

/// What two ranks say to each other, which covers every other kind of frame.
fn conversation() -> Vec<(String, Vec<u8>)> {
    const WORLD: GroupId = GroupId::WORLD;
    let mut nodes = pair();
    let mut said = Vec::new();
    let mut step = |name: &str, call: &dyn Fn(&mut Node, u8)| {
        (0..).zip(&mut nodes).for_each(|(rank, node)| call(node, rank));
        for from in [1, 0, 1, 0, 1, 0] {
            while nodes[from].poll_writable().is_some() {}
            let mut bytes = Vec::new();
            nodes[from].transmit(LinkId(0), &mut |slices| {
                bytes.extend_from_slice(&slices[0]);
                slices[0].len()
            });
            nodes[1 - from].handle_bytes(LinkId(0), &bytes, None);
            // The rest of a large message is only its payload.
            bytes.truncate(if bytes.len() > 1000 { 40 } else { 1000 });
            said.extend((!bytes.is_empty()).then(|| (format!("{name}-from-{from}"), bytes)));
        }
    };
    let collective = |node: &mut Node, group, collective: Collective, data: &[u8]| {
        node.collective(group, collective, Buffer::Owned(data.into())).unwrap();
    };
    step("join", &|_, _| {});
    step("allgather", &|node, rank| collective(node, WORLD, Collective::Allgather, &[rank + 1; 4]));
    step("allgatherv", &|node, rank| {
        collective(node, WORLD, Collective::AllgatherV(&[1, 2]), &[rank + 1; 3])
    });
    step("broadcast", &|node, _| collective(node, WORLD, Collective::Broadcast(1), b"abc"));
    step("alltoall", &|node, rank| {
        collective(node, WORLD, Collective::Alltoall, &[rank, rank + 2])
    });
    step("split", &|node, rank| _ = node.split(WORLD, Some(-1), rank.into()).unwrap());
    step("shrink", &|node, _| _ = node.shrink(WORLD, &[]).unwrap());
    step("subset", &|node, _| {
        let (group, _) = node.subset(WORLD, &[1, 0]).unwrap();
        collective(node, group, Collective::Barrier, &[]);
    });
    for (name, len) in [("message", 2), ("large-message", 200_000)] {
        step(name, &|node, rank| match rank {
            0 => _ = node.receive(WORLD, None, -2, None).unwrap(),
            _ => _ = node.send(WORLD, 0, -2, Buffer::Owned(vec![7; len])).unwrap(),
        });
    }
    said
}
