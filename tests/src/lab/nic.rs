use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::Host;
use super::reaper::Reaper;
use crate::wait_until;

/// An Ethernet switch: one link, for the NICs that are plugged into it.
#[derive(Clone)]
pub struct Switch(Host);

/// The switch's end of a NIC's cable.
#[derive(Clone)]
pub(super) struct Port {
    switch: Host,
    name: String,
}

/// A host's network interface.
#[derive(Clone)]
pub struct Nic {
    host: Host,
    name: String,
    port: Port,
}

impl Switch {
    pub(super) fn new(reaper: &Arc<Reaper>) -> Switch {
        let host = Host::new(reaper, "switch");
        // With no IPv6 it sends nothing of its own, which keeps byte counters quiet.
        host.sysctl("net.ipv6.conf.default.disable_ipv6", "1")
            .ip("link add br0 up type bridge mcast_snooping 0");
        Switch(host)
    }

    /// Runs an nftables script in the switch, where tables of the `bridge` family see all that it forwards.
    #[track_caller]
    pub fn nft(&self, script: &str) -> &Switch {
        self.0.nft(script);
        self
    }

    #[track_caller]
    pub(super) fn connect(&self, host: &Host, nic: &str, addresses: &[&str]) -> Port {
        static PORTS: AtomicU32 = AtomicU32::new(0);
        let name = format!("port{}", PORTS.fetch_add(1, Ordering::Relaxed));
        let switch = self.0.network_namespace();
        let cable =
            format!("link add name {nic} type veth peer name {name} netns {}", switch.display());
        host.ip(&format!("{cable}\n{}", bring_up(nic, addresses)));
        Port { switch: self.0.clone(), name }
    }
}

impl Nic {
    pub(super) fn new(host: &Host, name: &str, port: Port) -> Nic {
        Nic { host: host.clone(), name: name.into(), port }
    }

    /// Loses every packet, in both directions, with no sign on the host: the carrier stays.
    pub fn cut(&self) -> &Nic {
        self.set_port("nomaster")
    }

    /// Takes the carrier away.
    pub fn unplug(&self) -> &Nic {
        self.set_port("down").wait_for_carrier(false)
    }

    /// Ends a [`Nic::cut`] or a [`Nic::unplug`].
    pub fn restore(&self) -> &Nic {
        self.set_port("master br0 up").wait_for_carrier(true);
        let state = format!("/sys/class/net/{}/brport/state", self.port.name);
        const FORWARDING: &str = "3";
        wait_until("the switch forwards", || self.port.switch.read(&state).trim() == FORWARDING);
        self
    }

    /// Lets it send no faster than `rate`, such as `20mbit`.
    pub fn throttle(&self, rate: &str) -> &Nic {
        let tbf = format!("tbf rate {rate} burst 32kb latency 400ms");
        self.host.sh(&format!("tc qdisc add dev {} root {tbf}", self.name));
        self
    }

    /// Bytes sent so far, with their headers.
    pub fn sent_bytes(&self) -> u64 {
        self.attribute("statistics/tx_bytes").parse().expect("a counter is a number")
    }

    /// Bytes received so far, with their headers.
    pub fn received_bytes(&self) -> u64 {
        self.attribute("statistics/rx_bytes").parse().expect("a counter is a number")
    }

    fn set_port(&self, state: &str) -> &Nic {
        // The kernel acts on a change of carrier up to a second late, unless asked about the link.
        self.port
            .switch
            .ip(&format!("link set dev {0} {state}\nlink show dev {0}", self.port.name));
        self
    }

    fn wait_for_carrier(&self, present: bool) -> &Nic {
        wait_until(&format!("the carrier of {} on {:?} changes", self.name, self.host), || {
            let settled = (self.attribute("operstate") == "up") == present;
            if !settled {
                self.host.ip(&format!("link show dev {}", self.name));
            }
            settled
        });
        self
    }

    fn attribute(&self, file: &str) -> String {
        self.host.read(&format!("/sys/class/net/{}/{file}", self.name)).trim().to_owned()
    }
}

/// The `ip` commands that give an interface its addresses and set it up.
pub(super) fn bring_up(name: &str, addresses: &[&str]) -> String {
    let mut commands = String::new();
    let needs_link_local = addresses.iter().any(|address| address.contains(':'))
        && !addresses.iter().any(|address| address.starts_with("fe80:"));
    if !needs_link_local {
        let _ = writeln!(commands, "link set dev {name} addrgenmode none");
    }
    for address in addresses {
        let at_once = if address.contains(':') { "nodad" } else { "" };
        let _ = writeln!(commands, "address add {address} dev {name} {at_once}");
    }
    commands + &format!("link set dev {name} up\n")
}
