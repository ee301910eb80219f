//! Both sides of the handshake, in both dialects: nobody is admitted without the key, whoever has it
//! is, and nothing depends on how the bytes are split.
#![no_main]

use arbitrary::Arbitrary;
use rankwire_fuzz::assert_inert;
use rankwire_proto::handshake::{
    ANY_ID, Admission, Answer, Answering, Caller, Credentials, Dialled, Dialling, describe_bytes,
};
use rankwire_proto::{JobKey, SocketType};

#[derive(Arbitrary, Debug)]
struct Input {
    dialler: End,
    listener: End,
    wants_any: bool,
    piece: u8,
    /// Flipped on the path, in the hello, the reply and the proof: where, and which bits.
    flips: [Vec<(u8, u8)>; 3],
    /// What something with no key sends to either side.
    noise: Vec<u8>,
}

/// Few values, so that the two ends often agree.
#[derive(Arbitrary, Debug, PartialEq)]
struct End {
    key: bool,
    magic: bool,
    encrypt: bool,
    socket_type: bool,
    listener_id: bool,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let piece = usize::from(input.piece) + 1;
    assert_eq!(converse(&input, piece), converse(&input, usize::MAX));
    assert_eq!(hear_noise(&input, piece), hear_noise(&input, usize::MAX));
    speak_nccl(&input, piece);
    assert_inert(describe_bytes(&input.noise));
});

/// A real dialler and a real listener, so that the flipped bits get past the first checks.
fn converse(input: &Input, piece: usize) -> Vec<Answer> {
    let admission = input.listener.admission(input.listener.keyed());
    let (mut dialling, mut answering) = (input.dialling(), Answering::default());
    let mut intact = true;
    let mut carry = |message: &[u8], number: usize| {
        let mut bytes = message.to_vec();
        for &(at, bits) in &input.flips[number] {
            bytes[usize::from(at) % message.len()] ^= bits;
        }
        intact &= bytes == message;
        bytes
    };

    let hello = carry(dialling.hello(), 0);
    let mut answers = listen(&mut answering, &admission, &hello, piece, 1);
    let (Some(Answer::Reply(reply)) | Some(Answer::Refuse { reply, .. })) = answers.last() else {
        assert_eq!((answers.last(), intact), (Some(&Answer::Foreign), false));
        return answers;
    };
    let dialled = dial(&mut dialling, &carry(reply, 1), piece).expect("a whole reply");
    if let Dialled::Accepted(proof) | Dialled::Refused { proof: Some(proof), .. } = &dialled {
        assert_eq!(input.dialler.key, input.listener.key, "a proof for another job's listener");
        answers.extend(listen(&mut answering, &admission, &carry(proof, 2), piece, 1));
        let recording = [dialling.hello(), proof].concat();
        let replayed = listen(&mut Answering::default(), &admission, &recording, piece, 2);
        assert!(!replayed.iter().any(is_proven), "a recording passed");
    }

    let listener_id =
        if input.wants_any { input.dialler.listener_id } else { input.listener.listener_id };
    let is_welcome = intact && input.dialler == End { listener_id, ..input.listener };
    let caller = Caller { id: 7, socket_type: input.dialler.socket_type() };
    assert_eq!(answers.iter().any(|answer| matches!(answer, Answer::Admit(_))), is_welcome);
    assert!(!is_welcome || answers.last() == Some(&Answer::Admit(caller)));
    if let (true, Some(Answer::Refuse { refusal, .. })) = (intact, answers.last()) {
        let agrees = matches!(dialled, Dialled::Refused { refusal: told, .. } if told == *refusal);
        assert!(agrees, "the listener says {refusal:?}, and the dialler {dialled:?}");
    }
    answers
}

fn hear_noise(input: &Input, piece: usize) -> (Vec<Answer>, Option<Dialled>) {
    let admission = input.listener.admission(input.listener.keyed());
    let answers = listen(&mut Answering::default(), &admission, &input.noise, piece, 1);
    assert!(!answers.iter().any(is_proven), "noise passed for a dialler");
    let dialled = dial(&mut input.dialling(), &input.noise, piece);
    let is_listener =
        matches!(dialled, Some(Dialled::Accepted(_) | Dialled::Refused { proof: Some(_), .. }));
    assert!(!is_listener, "noise passed for a listener");
    // How much of a foreign protocol is quoted does depend on how much has come.
    (answers, dialled.map(|d| if matches!(d, Dialled::Foreign(_)) { Dialled::Echo } else { d }))
}

/// NCCL's hello is admitted by its own dialect alone, and that admits nothing else.
fn speak_nccl(input: &Input, piece: usize) {
    let credentials = Credentials::nccl(input.listener.magic.into());
    let socket_type = input.listener.socket_type();
    let hello = Dialling::new(&credentials, socket_type, (0, 0), false, [0; 16]).hello().to_vec();
    let admits = |credentials: Credentials, bytes: &[u8]| {
        let admission = input.listener.admission(credentials);
        let answers = listen(&mut Answering::default(), &admission, bytes, piece, 1);
        matches!(answers.last(), Some(Answer::Admit(_)))
    };
    let greeted = [&hello[..], &input.noise].concat();
    assert!(admits(credentials.clone(), &greeted) && !admits(input.listener.keyed(), &greeted));
    assert_eq!(admits(credentials, &input.noise), input.noise.starts_with(&hello));
}

fn listen(
    answering: &mut Answering,
    admission: &Admission,
    mut bytes: &[u8],
    piece: usize,
    nonce: u8,
) -> Vec<Answer> {
    let mut answers = Vec::new();
    while !bytes.is_empty() && matches!(answers.last(), None | Some(Answer::Reply(_))) {
        let front;
        (front, bytes) = bytes.split_at(answering.wanted(admission).min(piece).min(bytes.len()));
        assert!(!front.is_empty(), "the listener wants nothing, and has not decided");
        answers.extend(answering.receive(admission, front, || [nonce; 16]));
    }
    answers
}

fn dial(dialling: &mut Dialling, bytes: &[u8], piece: usize) -> Option<Dialled> {
    let wanted = &bytes[..dialling.wanted().min(bytes.len())];
    wanted.chunks(piece).find_map(|front| dialling.receive(front))
}

fn is_proven(answer: &Answer) -> bool {
    matches!(answer, Answer::Admit(_) | Answer::Refuse { caller: Some(_), .. })
}

impl Input {
    fn dialling(&self) -> Dialling {
        let end = &self.dialler;
        let wanted = if self.wants_any { ANY_ID } else { end.listener_id.into() };
        Dialling::new(&end.keyed(), end.socket_type(), (7, wanted), end.encrypt, [3; 16])
    }
}

impl End {
    fn keyed(&self) -> Credentials {
        Credentials::keyed(JobKey::from_bytes([self.key.into(); 16])).with_magic(self.magic.into())
    }

    fn socket_type(&self) -> SocketType {
        SocketType(1 + u32::from(self.socket_type))
    }

    fn admission(&self, credentials: Credentials) -> Admission {
        let (id, types) = (self.listener_id.into(), vec![self.socket_type()]);
        Admission { credentials, id, types, encrypt: self.encrypt }
    }
}
