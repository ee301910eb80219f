use super::*;
use crate::SocketType;

const CALLER: Caller = Caller { id: 3, socket_type: SocketType::PROXY };

fn keyed(byte: u8) -> Credentials {
    Credentials::keyed(JobKey::from_bytes([byte; 16]))
}

fn admission() -> Admission {
    Admission { credentials: keyed(1), id: 7, types: vec![SocketType::PROXY], encrypt: false }
}

fn dialling(credentials: &Credentials) -> Dialling {
    Dialling::new(credentials, CALLER.socket_type, (CALLER.id, 7), false, [0xaa; 16])
}

/// Feeds `bytes` in pieces of `step`, up to the first answer.
fn feed(
    answering: &mut Answering,
    to: &Admission,
    bytes: &[u8],
    step: usize,
    nonce: u8,
) -> Option<Answer> {
    bytes.chunks(step).find_map(|piece| answering.receive(to, piece, || [nonce; 16]))
}

/// The reply to `hello`, and the listener's state after it.
fn reply_to(to: &Admission, hello: &[u8], nonce: u8) -> (Answering, Message) {
    let mut answering = Answering::default();
    match feed(&mut answering, to, hello, MAX_MESSAGE_LEN, nonce) {
        Some(Answer::Reply(reply) | Answer::Refuse { reply, .. }) => (answering, reply),
        other => panic!("{other:?}"),
    }
}

fn proof_for(reply: &[u8]) -> Message {
    match dialling(&keyed(1)).receive(reply) {
        Some(Dialled::Accepted(proof)) => proof,
        other => panic!("{other:?}"),
    }
}

fn flipped(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len() * 8).map(|bit| {
        let mut bytes = bytes.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    })
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// If this fails, the wire format has changed, and so must `VERSION`. The MACs are those that
/// Python's `hmac` gives.
#[test]
fn golden_bytes() {
    let dialling = dialling(&keyed(1));
    let (_, reply) = reply_to(&admission(), dialling.hello(), 0xbb);
    let hello_fields = [
        "72616e6b77697265 02000000 524b573f 0300 0000 0300000000000000 0700000000000000",
        "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 00b429a1e4a1b10ceac59bf64cb018c2",
    ];
    let reply_fields = [
        "524b5721 0300 0000 00000000 0700000000000000",
        "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb cad3e662716eaa056cbeb9bea07a3409",
    ];
    assert_eq!(hex(dialling.hello()), hello_fields.concat().replace(' ', ""));
    assert_eq!(hex(&reply), reply_fields.concat().replace(' ', ""));
    assert_eq!(hex(&proof_for(&reply)), "c9179154a8850b88e2a5a241520557fa");
    assert_eq!(hex(JobKey::from_text("secret").as_bytes()), "37de86f314929bb2dfd221dd91dd962b");
    assert_eq!(
        hex(JobKey::from_bytes([1; 16]).derive(b"x").as_bytes()),
        "ecdcd0e505cf089b28a99ca3e5c1ece8"
    );
}

#[test]
#[cfg(target_endian = "little")]
fn golden_bytes_of_nccls_dialect() {
    let dialling = dialling(&Credentials::nccl(NCCL_MAGIC));
    assert_eq!((&*hex(dialling.hello()), dialling.wanted()), ("6c9d4bfcf2b94a5602000000", 0));
}

#[test]
fn succeeds_however_the_bytes_are_split() {
    for step in 1..=MAX_MESSAGE_LEN {
        let (mut dialling, mut answering) = (dialling(&keyed(1)), Answering::default());
        let answer = feed(&mut answering, &admission(), dialling.hello(), step, 1);
        let Some(Answer::Reply(reply)) = answer else { panic!("{answer:?}") };
        let dialled = reply.chunks(step).find_map(|piece| dialling.receive(piece));
        let Some(Dialled::Accepted(proof)) = dialled else { panic!("{dialled:?}") };
        let answer = feed(&mut answering, &admission(), &proof, step, 1);
        assert_eq!(answer, Some(Answer::Admit(CALLER)));
    }
}

#[test]
fn no_flipped_bit_gets_past_either_end() {
    let (to, hello) = (admission(), dialling(&keyed(1)).hello().to_vec());
    let (_, reply) = reply_to(&to, &hello, 1);
    for hello in flipped(&hello) {
        let answer = feed(&mut Answering::default(), &to, &hello, 1, 1);
        assert!(matches!(answer, Some(Answer::Foreign | Answer::Refuse { caller: None, .. })));
    }
    for reply in flipped(&reply) {
        let dialled = dialling(&keyed(1)).receive(&reply).unwrap();
        assert!(!matches!(dialled, Dialled::Accepted(_) | Dialled::Refused { proof: Some(_), .. }));
    }
    for proof in flipped(&proof_for(&reply)) {
        let answer = feed(&mut reply_to(&to, &hello, 1).0, &to, &proof, 1, 1);
        assert!(matches!(answer, Some(Answer::Refuse { caller: None, .. })));
    }
}

#[test]
fn a_recording_or_a_reflection_proves_nothing() {
    let (to, hello) = (admission(), dialling(&keyed(1)).hello().to_vec());
    let (_, old_reply) = reply_to(&to, &hello, 1);
    let (_, new_reply) = reply_to(&to, &hello, 2);
    for proof in [&proof_for(&old_reply), &new_reply[36..], &hello[52..]] {
        let answer = feed(&mut reply_to(&to, &hello, 2).0, &to, proof, 16, 2);
        assert!(matches!(answer, Some(Answer::Refuse { caller: None, .. })));
    }
    let mut fresh = Dialling::new(&keyed(1), CALLER.socket_type, (3, 7), false, [9; 16]);
    assert_eq!(fresh.receive(&old_reply), Some(Dialled::Unproven));
    assert_eq!(dialling(&keyed(1)).receive(&hello[..44]), Some(Dialled::Echo));
}

#[test]
fn both_ends_learn_each_refusal_and_whether_it_is_proven() {
    let ras = SocketType::RAS;
    let cases = [
        (Admission { credentials: keyed(1).with_magic(5), ..admission() }, Refusal::Magic, false),
        (Admission { credentials: keyed(2), ..admission() }, Refusal::Key, false),
        (Admission { id: 8, types: vec![ras], ..admission() }, Refusal::Id, true),
        (Admission { types: vec![ras], ..admission() }, Refusal::Type(ras), true),
        (Admission { encrypt: true, ..admission() }, Refusal::Encryption(true), true),
    ];
    for (to, expected, is_proven) in cases {
        let mut dialling = dialling(&keyed(1));
        let (mut answering, reply) = reply_to(&to, dialling.hello(), 1);
        let Some(Dialled::Refused { refusal, proof }) = dialling.receive(&reply) else { panic!() };
        assert_eq!((refusal, proof.is_some()), (expected, is_proven));
        match proof {
            Some(proof) => {
                let refuse =
                    Answer::Refuse { refusal, caller: Some(CALLER), reply: Message::default() };
                assert_eq!(feed(&mut answering, &to, &proof, 16, 1), Some(refuse));
            }
            None => assert_eq!(reply[12..], [0; 40], "a stranger gets no MAC to work on"),
        }
    }
}

#[test]
fn another_version_is_named_from_the_bytes_that_never_change() {
    let hello = b"rankwire\x02\0\0\0RKW?\x09\0";
    let answer = feed(&mut Answering::default(), &admission(), hello, 1, 1);
    let Some(Answer::Refuse { refusal, reply, .. }) = answer else { panic!("{answer:?}") };
    assert_eq!((refusal, &reply[..6]), (Refusal::Version(9), &b"RKW!\x03\0"[..]));
    let refused = Dialled::Refused { refusal, proof: None };
    assert_eq!(dialling(&keyed(1)).receive(b"RKW!\x09\0"), Some(refused));
}
