use std::os::unix::net::UnixStream;

use rankwire_proxy::{Client, ClientOptions, Handle, Request, Service};
use rankwire_socket::{Connection, SocketType, Tuning};

use super::*;

fn random_request(rng: &mut fastrand::Rng) -> Vec<u8> {
    let long = vec![b'1'; MAX_KEY + 1];
    let fields: [&[u8]; 7] = [b"", b"a", b"b", b"-", b" 7", b"9223372036854775807", &long];
    let number = rng.choice([0, 1, 3, -1, i64::MIN, i64::MAX]).unwrap();
    let fields: Vec<_> = (0..rng.usize(..5)).filter_map(|_| rng.choice(fields)).collect();
    let mut bytes = Packet::encode(rng.u64(..4), number, fields.into_iter()).unwrap();
    let at = rng.usize(..bytes.len().min(40));
    match rng.u8(..10) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.u8(..),
        _ => {}
    }
    bytes
}

/// Requests that no client of ours makes: any command with any fields, whole or damaged.
#[test]
fn no_request_makes_it_panic_or_stop() {
    for seed in 0..8 {
        let (mut rng, (ours, theirs)) =
            (fastrand::Rng::with_seed(seed), UnixStream::pair().unwrap());
        let [ours, theirs] = [ours, theirs].map(|end| {
            Connection::adopt(end.into(), SocketType::PROXY, &Tuning::default()).unwrap()
        });
        let service = Service::new(Server::new(2)).unwrap().spawn().unwrap();
        service.control().adopt(theirs, 0);
        let client = Client::new(ours, ClientOptions::default()).unwrap();
        client.call(Request::init(&[])).unwrap();
        let start =
            |op, bytes: &[u8]| client.start(Request::new(Handle::LATEST, op, bytes)).unwrap();
        let calls: Vec<_> = (0..500)
            .map(|_| start(Op(Op::FIRST_CUSTOM.0 + rng.u32(..20)), &random_request(&mut rng)))
            .collect();
        let last = start(Command::Check.op(), &Packet::numbers(0, 0)).wait();
        assert_eq!(last.unwrap().bytes, number(1));
        let mut answered = 0;
        for mut call in calls {
            match call.poll() {
                Ok(reply) => {
                    answered += reply.iter().filter_map(|it| Packet::decode(&it.bytes)).count()
                }
                Err(error) => assert!(!error.summary.contains("panicked"), "seed {seed}: {error}"),
            }
        }
        assert!(answered > 250, "seed {seed}: {answered}");
    }
}
