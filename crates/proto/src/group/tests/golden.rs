//! Pins the wire format to golden.txt. A change to that file needs a new `handshake::VERSION`.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::{contact, encode, pair};
use crate::error::{Icmp, Phase};
use crate::group::wire::*;
use crate::group::{Buffer, Collective, GroupId, LinkId, Machine, Node};
use crate::judge::ListenerReport;
use crate::{Cause, Error, SocketType};

#[test]
fn the_wire_format_is_unchanged() {
    let line = |(name, bytes): (String, Vec<u8>)| {
        format!("{name} {}\n", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let now: String =
        controls().into_iter().chain(records()).chain(conversation()).map(line).collect();
    assert!(now == include_str!("golden.txt"), "it is now:\n{now}");
}

/// One of each control message, in its frame.
fn controls() -> Vec<(String, Vec<u8>)> {
    let group = GroupId::from_number(0x0102);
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
    let listening = || Answer::Listening { report: ListenerReport::default(), moved_to: Some(80) };
    let (ancestors, ip) = (|| vec![GroupId::WORLD], contact(1).addresses[0]);
    let (one, two) = (contact(1).id, contact(2).id);
    let answer = |answer| RouteMessage::Answer { origin: 1, target: 2, answer };
    let controls: [Control; _] = [
        ChannelMessage::Ack(300).into(),
        ChannelMessage::AckRequest.into(),
        ChannelMessage::Ping.into(),
        ChannelMessage::Goodbye.into(),
        ChannelMessage::Hangup(Some(error())).into(),
        RouteMessage::Ask { origin: 1, target: 2, cannot_dial: true }.into(),
        answer(listening()).into(),
        answer(Answer::Alive).into(),
        answer(Answer::Left).into(),
        answer(Answer::Unknown).into(),
        RouteMessage::Unroutable { origin: one, target: two, has_left: true }.into(),
        RouteMessage::Lost(two, error()).into(),
        TunnelMessage::Open(3, SocketType::BOOTSTRAP).into(),
        TunnelMessage::Credit(3, 1 << 16).into(),
        TunnelMessage::End(3).into(),
        TunnelMessage::Reset(3).into(),
        RootMessage::Register(contact(1), Some(ip)).into(),
        RootMessage::SeenAt(ip).into(),
        RootMessage::Top { await_close: true }.into(),
        RootMessage::Attach(contact(2)).into(),
        RootMessage::Unreachable(error()).into(),
        RootMessage::AskTop.into(),
        RootMessage::TopAnswers(listening()).into(),
        RootMessage::Relay(contact(2)).into(),
        RootMessage::Relaying.into(),
        RootMessage::Done.into(),
        RootMessage::Closed.into(),
        JoinMessage::Overdue.into(),
        JoinMessage::Heard.into(),
        JoinMessage::Warning(error()).into(),
        JoinMessage::RollCall { level: 2 }.into(),
        JoinMessage::Present(Some(error())).into(),
        MailMessage::Offer { group, tag: -2, offer: 3, len: 300 }.into(),
        MailMessage::Pull { offer: 3, stream: 4 }.into(),
        MailMessage::Taken { offer: 3 }.into(),
        MailMessage::Credit(1 << 18).into(),
        MailMessage::Collect(group).into(),
        StallMessage::Watch { group, ancestors: ancestors() }.into(),
        StallMessage::WatchAll { group, ancestors: ancestors() }.into(),
        StallMessage::Inquire(question(Topic::Call { group, number: 5, call })).into(),
        StallMessage::Inquire(question(Topic::Anyone(group))).into(),
        StallMessage::Heard.into(),
        StallMessage::Reply(question(Topic::Message), Box::new(blame)).into(),
        GroupMessage::Fail { group, error: full, dead: Some(2) }.into(),
        GroupMessage::Aside("why".into()).into(),
        GroupMessage::Leave(group).into(),
        ShrinkMessage::Losses { group, errors: vec![error()] }.into(),
        ShrinkMessage::Undecided { group, error: error(), is_poll: true }.into(),
        ShrinkMessage::Decided { group, succeeded: true }.into(),
    ];
    let name = |control: &Control| {
        let shown = format!("{control:?}").replacen('(', "-", 1);
        shown.chars().take_while(|&it| it.is_ascii_alphabetic() || it == '-').collect()
    };
    controls.into_iter().map(|control| (name(&control), encode(control))).collect()
}

/// What starts a TCP link, and a relayed frame's payload.
fn records() -> [(String, Vec<u8>); 2] {
    let position = Preamble { offset: 0x0102.into(), received: 0x0304.into() };
    let [from, to] = [1, 2].map(|rank| u64::from(contact(rank).id).into());
    let envelope = Envelope { from, to, position, wants_ack: 1 };
    [
        ("Preamble".into(), position.as_bytes().into()),
        ("Envelope".into(), envelope.as_bytes().into()),
    ]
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
