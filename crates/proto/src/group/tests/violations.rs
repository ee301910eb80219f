//! A proven peer that goes past a limit fails the group, before anything is allocated for it.

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::{encode, pair};
use crate::group::limits::*;
use crate::group::wire::{GroupMessage, Header, Kind, MailMessage};
use crate::group::{GroupId, LinkId, Machine, Node};
use crate::{Cause, Error};

/// Rank 0, once it has joined.
fn joined() -> Node {
    let [mut leader, mut follower] = pair();
    follower.poll_writable();
    leader.handle_bytes(LinkId(0), &follower.take_output(LinkId(0)).unwrap(), None);
    leader
}

/// How many times `send` is taken before the node says that the peer sent `what`.
fn tolerated(what: &str, send: impl Fn(&mut Node, u64)) -> usize {
    let mut node = joined();
    let count = (0..1 << 20).position(|number| {
        send(&mut node, number);
        node.failure(GroupId::WORLD).is_some()
    });
    let error = node.failure(GroupId::WORLD).expect("there is a limit");
    assert!(error.cause == Cause::NotAPeer && error.to_string().contains(what), "{error}");
    count.unwrap()
}

fn frame(node: &mut Node, header: Header, payload: &Bytes) {
    node.handle_bytes(LinkId(0), header.with_len(payload.len()).as_bytes(), None);
    node.handle_bytes(LinkId(0), payload, Some(payload));
}

fn offer(node: &mut Node, offer: u64, len: u64) {
    let offer = MailMessage::Offer { group: GroupId::WORLD, tag: 0, offer, len };
    node.handle_bytes(LinkId(0), &encode(offer), None);
}

#[test]
fn pushed_messages_stop_at_the_credit() {
    let (header, payload) = (Header::new(Kind::Message, GroupId::WORLD, 0), vec![0; 896].into());
    assert_eq!(tolerated("credit", |node, _| frame(node, header, &payload)), CREDIT_WINDOW / 1024);
}

#[test]
fn offers_stop_at_their_count_and_their_length() {
    assert_eq!(tolerated("offer", |node, number| offer(node, number, 1)), MAX_UNCLAIMED);
    assert_eq!(tolerated("offer", |node, number| offer(node, number, MAX_MESSAGE + number)), 1);
}

#[test]
fn frames_ahead_of_their_calls_stop_at_their_bytes_and_their_groups() {
    let payload = vec![0; (64 << 10) - 128].into();
    let ahead = |node: &mut Node, number| {
        frame(node, Header::new(Kind::Result, GroupId::WORLD, number), &payload)
    };
    assert_eq!(tolerated("ahead of time", ahead), MAX_EARLY >> 16);
    let elsewhere = |node: &mut Node, group| {
        frame(node, Header::new(Kind::Share, GroupId::from_number(group), 0), &Bytes::new())
    };
    assert_eq!(tolerated("too many groups", elsewhere), 2 * MAX_GROUPS);
}

#[test]
fn a_table_that_no_job_of_this_size_has_is_refused_at_its_header() {
    let header = Header::new(Kind::Table, GroupId::WORLD, 0).with_len(512 << 20);
    let [_, mut follower] = pair();
    follower.handle_bytes(LinkId(0), header.as_bytes(), None);
    assert_eq!(follower.failure(GroupId::WORLD).unwrap().cause, Cause::NotAPeer);
    let header = header.with_len(100);
    assert_eq!(
        tolerated("table", |node, _| node.handle_bytes(LinkId(0), header.as_bytes(), None)),
        0
    );
}

#[test]
fn a_table_from_below_is_refused_though_it_comes_in_one_read() {
    let [mut leader, _] = pair();
    let header = Header::new(Kind::Table, GroupId::WORLD, 0).with_len(1);
    leader.handle_bytes(LinkId(0), &[header.as_bytes(), &[0]].concat(), None);
    assert_eq!(leader.failure(GroupId::WORLD).unwrap().cause, Cause::NotAPeer);
}

#[test]
fn a_peers_error_names_only_ranks_of_the_job() {
    let mut node = joined();
    let error = Error::new(Cause::Aborted, "all").with_ranks(vec![(1, u32::MAX)].into());
    let fail = GroupMessage::Fail { group: GroupId::WORLD, error, dead: None };
    node.handle_bytes(LinkId(0), &encode(fail), None);
    assert_eq!(node.failure(GroupId::WORLD).unwrap().ranks.to_string(), "1");
}

#[test]
fn a_huge_length_is_refused_at_its_header() {
    for kind in 1..=10 {
        let mut header = Header::new(Kind::Control, GroupId::WORLD, 0).as_bytes().to_vec();
        header[..6].copy_from_slice(&[kind, 0, 0xff, 0xff, 0xff, 0xff]);
        assert_eq!(tolerated("too long", |node, _| node.handle_bytes(LinkId(0), &header, None)), 0);
    }
}
