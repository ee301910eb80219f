//! The ports that the kernel could give a listener of NCCL's or Gloo's, which bind port 0.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::judge::NODE_PORTS;
use crate::{Cause, Error};

/// A message lists this many ranges of ports.
const RANGES_SHOWN: usize = 12;

/// A set of ports. It displays in the syntax of `ip_local_reserved_ports`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports(Vec<RangeInclusive<u16>>);

/// A host's `ip_local_port_range` and `ip_local_reserved_ports`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelPorts {
    range: RangeInclusive<u16>,
    reserved: Ports,
}

/// Ports that the kernel could hand out, and on which a listener never sees a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Captured {
    ports: Ports,
    /// What the host should reserve, with what it does already.
    to_reserve: Ports,
    /// Whether the search ran out of time, so that there may be more.
    is_partial: bool,
}

impl Ports {
    fn from_ranges(ranges: impl IntoIterator<Item = RangeInclusive<u16>>) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| *range.start());
        let mut merged: Vec<RangeInclusive<u16>> = Vec::new();
        for range in ranges {
            match merged.last_mut() {
                Some(last) if *range.start() <= last.end().saturating_add(1) => {
                    *last = *last.start()..=*last.end().max(range.end());
                }
                _ => merged.push(range),
            }
        }
        Self(merged)
    }

    fn contains(&self, port: u16) -> bool {
        let after = self.0.partition_point(|range| *range.end() < port);
        self.0.get(after).is_some_and(|range| range.contains(&port))
    }
}

impl KernelPorts {
    /// Reads the text of the two files in /proc/sys/net/ipv4.
    pub fn parse(range: &str, reserved: &str) -> Option<Self> {
        let between =
            |first: &str, last: &str| Some(first.parse().ok()?..=last.trim().parse().ok()?);
        let (first, last) = range.trim().split_once(char::is_whitespace)?;
        let items = reserved.trim().split(',').filter_map(|item| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            between(first, last)
        });
        Some(Self { range: between(first, last)?, reserved: Ports::from_ranges(items) })
    }

    /// The ports that the kernel could hand out, but for the [`node_ports`](Self::node_ports).
    pub fn other_ports(&self) -> impl Iterator<Item = u16> + '_ {
        self.free().filter(|port| !NODE_PORTS.contains(port))
    }

    /// Those that Kubernetes uses for NodePorts, and so the likeliest to be captured. The default
    /// range has none.
    pub fn node_ports(&self) -> impl Iterator<Item = u16> + '_ {
        let first = *NODE_PORTS.start().max(self.range.start());
        let last = *NODE_PORTS.end().min(self.range.end());
        (first..=last).filter(|&port| !self.reserved.contains(port))
    }

    /// `count` of them, evenly spread from the lowest to the highest.
    pub fn spread(&self, count: usize) -> Vec<u16> {
        let free: Vec<_> = self.free().collect();
        let place = |n: usize| n * free.len().saturating_sub(1) / (count - 1).max(1);
        let mut ports: Vec<_> = (0..count).filter_map(|n| free.get(place(n)).copied()).collect();
        ports.dedup();
        ports
    }

    /// The finding for these captured `ports`, if there are any.
    pub fn captured(&self, ports: &[u16], is_partial: bool) -> Option<Captured> {
        let single = || ports.iter().map(|&port| port..=port);
        // The next service that is made takes another NodePort.
        let node_ports = ports.iter().any(|port| NODE_PORTS.contains(port)).then_some(NODE_PORTS);
        let to_reserve = single().chain(node_ports).chain(self.reserved.0.iter().cloned());
        (!ports.is_empty()).then(|| Captured {
            ports: Ports::from_ranges(single()),
            to_reserve: Ports::from_ranges(to_reserve),
            is_partial,
        })
    }

    fn free(&self) -> impl Iterator<Item = u16> + '_ {
        self.range.clone().filter(|&port| !self.reserved.contains(port))
    }
}

impl Captured {
    /// Names the ports, and the command that keeps the kernel from handing them out.
    pub fn finding(&self) -> Error {
        let ranges = &self.ports.0;
        let shown = Ports(ranges.iter().take(RANGES_SHOWN).cloned().collect());
        let plural = if matches!(&ranges[..], [only] if only.len() == 1) { "" } else { "s" };
        let more = match (ranges.len() > RANGES_SHOWN, self.is_partial) {
            (true, _) => " and more",
            (false, true) => " and perhaps more",
            (false, false) => "",
        };
        let summary = format!(
            "a NAT or firewall rule captures port{plural} {shown}{more}, which the kernel could \
             give to a listener"
        );
        Error::new(Cause::PortHijacked, summary)
            .with_advice(format!("sysctl -w net.ipv4.ip_local_reserved_ports={}", self.to_reserve))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |range: &RangeInclusive<u16>| match range.len() {
            1 => range.start().to_string(),
            _ => format!("{}-{}", range.start(), range.end()),
        };
        f.write_str(&self.0.iter().map(show).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ports_that_the_kernel_hands_out_are_tried() {
        let default = KernelPorts::parse("32768\t60999\n", "\n").unwrap();
        assert_eq!((default.node_ports().count(), default.other_ports().count()), (0, 28232));
        let wide = KernelPorts::parse("1024\t65535\n", "1024,30000-32765,65535\n").unwrap();
        assert_eq!(wide.node_ports().collect::<Vec<_>>(), [32766, 32767]);
        assert_eq!(wide.other_ports().next(), Some(1025));
        assert_eq!(wide.spread(2), [1025, 65534]);
        assert_eq!(KernelPorts::parse("5 6", "").unwrap().spread(8), [5, 6]);
        assert_eq!(KernelPorts::parse("5 6", "5-6").unwrap().spread(8), []);
        assert_eq!(KernelPorts::parse("", ""), None);
    }

    #[test]
    fn the_mend_keeps_what_is_reserved_and_covers_every_node_port() {
        let ports = KernelPorts::parse("1024 65535", "8080,32768-32770").unwrap();
        let captured = ports.captured(&[31234, 65535, 31235], false).unwrap().finding();
        assert!(captured.summary.contains("ports 31234-31235,65535,"), "{captured}");
        assert!(captured.to_string().ends_with("ip_local_reserved_ports=8080,30000-32770,65535"));
        assert_eq!(ports.captured(&[], true), None);
    }
}
