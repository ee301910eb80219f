//! The socket core on the real kernel, through `rankwire listen` and `dial` and through its API.

mod encryption;
mod host;
mod link;
mod path;
mod reach;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rankwire::socket::*;
use rankwire_tests::{Host, Lab, Outcome};

/// Two hosts of one address family, with a router between them.
struct Net {
    dialler: Host,
    router: Host,
    listener: Host,
    is_ipv6: bool,
}

impl Net {
    /// Runs `test` for IPv4 and for IPv6, side by side.
    fn each(test: impl Fn(Net) + Sync) {
        std::thread::scope(|scope| {
            scope.spawn(|| test(Net::new(false)));
            test(Net::new(true));
        });
    }

    fn new(is_ipv6: bool) -> Net {
        let lab = Lab::new();
        let (dialler, router, listener) = (lab.host("a"), lab.router("r"), lab.host("b"));
        let net = Net { dialler, router, listener, is_ipv6 };
        let prefix = if is_ipv6 { 64 } else { 24 };
        for (subnet, host) in [(1, &net.dialler), (2, &net.listener)] {
            let (switch, cidr) = (lab.switch(), |n| format!("{}/{prefix}", net.ip(subnet, n)));
            host.add_nic("eth0", &switch, &[&cidr(1)]);
            net.router.add_nic(&format!("eth{subnet}"), &switch, &[&cidr(9)]);
            host.route(&format!("default via {}", net.ip(subnet, 9)));
        }
        net
    }

    /// The dialler is 1 on subnet 1, the listener is 1 on subnet 2, and the router is 9 on both.
    fn ip(&self, subnet: u8, host: u8) -> IpAddr {
        match self.is_ipv6 {
            true => format!("fd0{subnet}::{host}").parse().unwrap(),
            false => [10, subnet, 0, host].into(),
        }
    }

    fn address(&self) -> SocketAddr {
        (self.ip(2, 1), 7000).into()
    }

    fn dial(&self, address: SocketAddr, timeout: f64) -> Outcome {
        let outcome = self.dialler.rankwire(&format!("dial {address} --timeout {timeout}")).run();
        println!("{}", outcome.message());
        outcome
    }

    /// The dialled and the accepted end of a connection.
    fn connect(&self, credentials: &Credentials, tuning: Tuning) -> (Connection, Connection) {
        let listen = ListenOptions { tuning, ..ListenOptions::new(credentials.clone(), TYPE) };
        let dial = DialOptions { tuning, ..DialOptions::new(credentials.clone(), TYPE) };
        let address = self.address();
        let mut listener =
            self.listener.run(|| Listener::bind(&Bind::at(address), &listen)).unwrap();
        let dialled =
            self.dialler.spawn(move || Dial::new([address.into()], &dial).connect(&soon()));
        let accepted = listener.accept(&soon()).unwrap();
        (dialled.join().unwrap().unwrap(), accepted)
    }
}

const TYPE: SocketType = SocketType::BOOTSTRAP;

fn soon() -> Deadline {
    within(30.0)
}

fn within(seconds: f64) -> Deadline {
    Deadline::after(Duration::from_secs_f64(seconds))
}

fn options() -> (ListenOptions, DialOptions) {
    let credentials = Credentials::keyed(random_key());
    (ListenOptions::new(credentials.clone(), TYPE), DialOptions::new(credentials, TYPE))
}

#[track_caller]
fn assert_says(error: &Error, cause: Cause, text: &str) {
    println!("{error}");
    assert!(error.cause == cause && error.to_string().contains(text), "{error}");
}
