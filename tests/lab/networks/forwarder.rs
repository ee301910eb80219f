//! A TCP forwarder, as `ssh -L` or a service mesh's sidecar is.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rankwire_tests::{Host, TIME_LIMIT};
use socket2::{Domain, SockRef, Socket, Type};

/// The firewall mark of a forwarder's own dials, so that a rule can spare them.
pub(super) const MARK: u32 = 7;

/// Accepts, dials onward, and hangs up if it cannot or when the connection is idle. Dropping it
/// ends the accepting.
pub(super) struct Forwarder {
    listener: TcpListener,
    acceptor: Option<JoinHandle<()>>,
}

impl Forwarder {
    /// Forwards from one fixed address to another.
    pub(super) fn tunnel(host: &Host, from: &str, to: &str) -> Self {
        Self::start(host, from, Some(to.parse().unwrap()), TIME_LIMIT)
    }

    /// Forwards each connection to where it was going before a rule redirected it to `port`.
    pub(super) fn sidecar(host: &Host, port: u16, idle: Duration) -> Self {
        Self::start(host, &format!("0.0.0.0:{port}"), None, idle)
    }

    fn start(host: &Host, from: &str, to: Option<SocketAddr>, idle: Duration) -> Self {
        let listener = host.run(|| TcpListener::bind(from)).unwrap();
        let accepting = listener.try_clone().unwrap();
        let acceptor = host.spawn(move || {
            while let Ok((near, _)) = accepting.accept() {
                // Any error just ends the connection, as it would in a real one.
                thread::spawn(move || forward(near, to, idle));
            }
        });
        Self { listener, acceptor: Some(acceptor) }
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        // This fails the `accept` that is waiting.
        SockRef::from(&self.listener).shutdown(Shutdown::Both).unwrap();
        self.acceptor.take().unwrap().join().unwrap();
    }
}

fn forward(near: TcpStream, to: Option<SocketAddr>, idle: Duration) -> io::Result<()> {
    let to = match to {
        Some(to) => to.into(),
        None => SockRef::from(&near).original_dst_v4()?,
    };
    let far = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    far.set_mark(MARK)?;
    far.connect_timeout(&to, TIME_LIMIT)?;
    let far = TcpStream::from(far);

    let (mut directions, mut buffer) = (vec![(&near, &far), (&far, &near)], vec![0; 1 << 16]);
    while !directions.is_empty() {
        let sources =
            directions.iter().map(|(from, _)| PollFd::new(from.as_fd(), PollFlags::POLLIN));
        let mut sources: Vec<_> = sources.collect();
        poll(&mut sources, PollTimeout::try_from(idle).unwrap())?;
        let Some(ready) = sources.iter().position(|source| source.any() == Some(true)) else {
            break;
        };
        let (mut from, mut to) = directions.remove(ready);
        match from.read(&mut buffer)? {
            0 => to.shutdown(Shutdown::Write)?,
            len => {
                to.write_all(&buffer[..len])?;
                directions.push((from, to));
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_sidecar_carries_both_directions_and_hangs_up_when_idle() {
    let hosts = rankwire_tests::Lab::new().cluster(2);
    let _sidecars = super::resumed::add_sidecars(&hosts, Duration::from_millis(200));
    let listener = hosts[0].run(|| TcpListener::bind("10.0.0.1:80")).unwrap();
    let mut client = hosts[1].run(|| TcpStream::connect("10.0.0.1:80")).unwrap();
    let (mut server, source) = listener.accept().unwrap();
    assert_eq!(source.ip().to_string(), "10.0.0.1", "it comes from the server's own sidecar");
    client.write_all(b"ping").unwrap();
    server.write_all(b"pong").unwrap();
    for (end, expected) in [(client, "pong"), (server, "ping")] {
        end.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        assert_eq!(io::read_to_string(end).unwrap(), expected);
    }
}
