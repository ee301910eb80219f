//! What someone on the path can see and change.

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, socket};
use std::os::fd::AsRawFd;

use super::*;

const MARKER: &[u8] = b"a marker that must stay secret";

fn credentials() -> [Credentials; 2] {
    let plain = Credentials::keyed(random_key());
    [plain.clone(), plain.encrypted().unwrap()]
}

#[test]
#[ignore = "needs root"]
fn a_capture_holds_the_marker_only_in_clear_text_and_never_the_key() {
    let net = Net::new(false);
    for credentials in credentials() {
        let open = || {
            socket(
                AddressFamily::Packet,
                SockType::Raw,
                SockFlag::SOCK_CLOEXEC,
                SockProtocol::EthAll,
            )
        };
        let tap = net.router.run(open).unwrap();
        let (mut a, mut b) = net.connect(&credentials, Tuning::default());
        let mut got = [0; MARKER.len()];
        a.send(MARKER, &soon()).unwrap();
        b.send_recv(MARKER, &mut got, &soon()).unwrap();
        a.recv(&mut got, &soon()).unwrap();

        let (mut capture, mut packet) = (Vec::new(), [0; 2048]);
        while let Ok(len) = recv(tap.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT) {
            capture.extend_from_slice(&packet[..len]);
        }
        let holds = |bytes: &[u8]| capture.windows(bytes.len()).any(|window| window == bytes);
        assert!(holds(b"rankwire") && !holds(credentials.key().unwrap().as_bytes()));
        assert_eq!(holds(MARKER), !credentials.is_encrypted());
    }
}

#[test]
#[ignore = "needs root"]
fn a_flipped_bit_is_an_error() {
    for credentials in credentials() {
        let net = Net::new(false);
        let (mut a, mut b) = net.connect(&credentials, Tuning::default());
        net.router.filter("forward", "meta length gt 500 @ih,800,16 set @ih,800,16 xor 1");
        a.send(&[0; 1000], &soon()).unwrap();
        let mut got = [0; 1000];
        let received = b.recv(&mut got, &soon());
        if credentials.is_encrypted() {
            for error in [received.unwrap_err(), a.recv(&mut [0], &soon()).unwrap_err()] {
                assert_says(&error, Cause::NotAPeer, "altered");
            }
        } else {
            assert_eq!(got.iter().map(|byte| byte.count_ones()).sum::<u32>(), 1);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_command_encrypts_with_a_strong_key_only() {
    let net = Net::new(true);
    let run = |host: &Host, verb: &str, key: &str| {
        let program = host.rankwire(&format!("{verb} {}", net.address()));
        program.env("RANKWIRE_ENCRYPT", "1").env("RANKWIRE_JOB_KEY", key).spawn()
    };
    run(&net.listener, "listen", "hunter2").wait().assert_cause("bad-setting");
    let key = "9f86d081884c7d659a2feaa0c55ad015";
    for end in [run(&net.listener, "listen", key), run(&net.dialler, "dial", key)] {
        assert_eq!(end.wait().assert_ok().json()["encrypted"], true);
    }
}
