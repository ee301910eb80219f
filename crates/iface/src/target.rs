//! The address of a root or a peer, in every form that launch scripts produce.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::str::FromStr;

use crate::typed::{ParseError, is_decimal, looks_numeric, unquote};
use crate::{interface_index, interface_name};

/// The longest name that DNS allows.
const MAX_NAME: usize = 254;

/// A host and perhaps a port. Parsing never looks anything up.
///
/// ```
/// use rankwire_iface::Target;
///
/// let target: Target = "tcp://gpu[01-04,07]:29500".parse()?;
/// assert_eq!(target.to_string(), "gpu01:29500");
/// # Ok::<(), rankwire_iface::ParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// Which host.
    pub node: Node,
    /// The port, if one was written.
    pub port: Option<u16>,
}

/// A host, as it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    /// A literal address.
    Ip {
        /// The address.
        ip: IpAddr,
        /// What followed a `%`. It is only a hint, since it may be another host's name for the link.
        zone: Option<String>,
    },
    /// A name to resolve.
    Name(String),
}

impl FromStr for Target {
    type Err = ParseError;

    /// Parses an address to dial.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse_listen(text)?.with_real_port()
    }
}

impl Target {
    /// Parses an address to listen on, where port 0 asks for any free port.
    pub fn parse_listen(text: &str) -> Result<Self, ParseError> {
        let target = Self::parse(text)?;
        let text = unquote(text);
        match text.rsplit_once(':') {
            Some((head, port))
                if text.parse::<Ipv6Addr>().is_ok()
                    && head.parse::<Ipv6Addr>().is_ok()
                    && port.len() == 4
                    && is_decimal(port) =>
            {
                Err(ParseError(format!("it could mean [{head}]:{port} or [{text}]: write one")))
            }
            _ => Ok(target),
        }
    }

    /// Parses a value that is not expected to have a port, such as `MASTER_ADDR`'s. An IPv6
    /// address then needs no brackets, whatever it ends in.
    pub fn parse_host(text: &str) -> Result<Self, ParseError> {
        Self::parse(text)?.with_real_port()
    }

    /// The address, if it was written as a literal.
    pub fn ip(&self) -> Option<IpAddr> {
        match self.node {
            Node::Ip { ip, .. } => Some(ip),
            Node::Name(_) => None,
        }
    }

    /// The index of the interface that the zone names, if this host has one of that name or number.
    pub fn zone_index(&self) -> Option<u32> {
        let Node::Ip { zone: Some(zone), .. } = &self.node else { return None };
        let by_number = || zone.parse().ok().filter(|&index| interface_name(index).is_some());
        interface_index(zone).or_else(by_number)
    }

    /// The socket addresses, with port 0 if none was written. For a name this blocks in the
    /// system's resolver; for a literal it never does.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let port = self.port.unwrap_or(0);
        Ok(match &self.node {
            Node::Ip { ip: IpAddr::V6(ip), .. } if ip.is_unicast_link_local() => {
                vec![SocketAddrV6::new(*ip, port, 0, self.zone_index().unwrap_or(0)).into()]
            }
            Node::Ip { ip, .. } => vec![SocketAddr::new(*ip, port)],
            Node::Name(name) => (name.as_str(), port).to_socket_addrs()?.collect(),
        })
    }

    fn parse(text: &str) -> Result<Self, ParseError> {
        let text = match unquote(text).split_once("://") {
            Some(("tcp", rest)) => rest.trim_end_matches('/'),
            Some((scheme, _)) => return Err(ParseError(format!("{scheme}:// is not tcp://"))),
            None => unquote(text),
        };
        let (node, port) = if let Some(rest) = text.strip_prefix('[') {
            let (literal, rest) = rest.split_once(']').ok_or_else(|| error("a [ has no ]"))?;
            let port = rest.strip_prefix(':');
            if port.is_none() && !rest.is_empty() {
                return Err(error("only :PORT may follow the ]"));
            }
            (parse_literal(literal)?, port)
        } else if text.matches(':').count() > 1 {
            let advice = |e| ParseError(format!("{e}; with a port, write [ADDRESS]:PORT"));
            (parse_literal(text).map_err(advice)?, None)
        } else {
            let (host, port) = text.split_once(':').map_or((text, None), |(h, p)| (h, Some(p)));
            (parse_node(host)?, port)
        };
        Ok(Self { node, port: port.map(parse_port).transpose()? })
    }

    fn with_real_port(self) -> Result<Self, ParseError> {
        match self.port {
            Some(0) => Err(error("port 0 cannot be dialled: use one from 1 to 65535")),
            _ => Ok(self),
        }
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        let zone = match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => Some(v6.scope_id().to_string()),
            _ => None,
        };
        Self { node: Node::Ip { ip: address.ip(), zone }, port: Some(address.port()) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.node {
            Node::Ip { ip, zone: Some(zone) } => write!(f, "[{ip}%{zone}]"),
            Node::Ip { ip: IpAddr::V6(ip), .. } => write!(f, "[{ip}]"),
            Node::Ip { ip, .. } => write!(f, "{ip}"),
            Node::Name(name) => f.write_str(name),
        }?;
        if let Some(port) = self.port {
            write!(f, ":{port}")?;
        }
        Ok(())
    }
}

fn parse_port(text: &str) -> Result<u16, ParseError> {
    match text.parse() {
        Ok(port) if is_decimal(text) => Ok(port),
        _ => Err(ParseError(format!("the port \"{text}\" is not a number from 1 to 65535"))),
    }
}

fn parse_literal(text: &str) -> Result<Node, ParseError> {
    let (address, zone) = text.split_once('%').map_or((text, None), |(a, zone)| (a, Some(zone)));
    let odd_zone = zone.is_some_and(|zone| zone.is_empty() || !zone.chars().all(is_name_char));
    let ip = match address.parse::<IpAddr>() {
        Ok(ip) if !odd_zone => ip.to_canonical(),
        _ => return Err(ParseError(format!("\"{text}\" is not a valid IP address"))),
    };
    if ip.is_multicast() || ip == IpAddr::from([255; 4]) {
        return Err(ParseError(format!("{ip} is not the address of one host")));
    }
    let zone = if ip.is_ipv6() { zone.map(str::to_owned) } else { None };
    Ok(Node::Ip { ip, zone })
}

fn parse_node(text: &str) -> Result<Node, ParseError> {
    let name = first_node(text).ok_or_else(|| error("it is not a valid Slurm node list"))?;
    if looks_numeric(&name) {
        return parse_literal(&name);
    }
    if name.is_empty() {
        return Err(error("it has no host"));
    }
    let labels_ok = name.strip_suffix('.').unwrap_or(&name).split('.').all(|l| !l.is_empty());
    if name.len() > MAX_NAME || !labels_ok || !name.chars().all(is_name_char) {
        return Err(error("it is neither one IP address nor one host name"));
    }
    Ok(Node::Name(name))
}

/// The first name of a Slurm node list such as `rack[1-2]-gpu[01-04,07],login`. A plain name is a
/// list of one.
fn first_node(mut list: &str) -> Option<String> {
    let mut name = String::new();
    while let Some(at) = list.find(['[', ',']) {
        name.push_str(&list[..at]);
        let Some(rest) = list[at..].strip_prefix('[') else { return Some(name) };
        let (ranges, rest) = rest.split_once(']')?;
        let mut numbers = ranges.split([',', '-']);
        if !numbers.clone().all(is_decimal) {
            return None;
        }
        name.push_str(numbers.next()?);
        list = rest;
    }
    Some(name + list)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn error(text: &str) -> ParseError {
    ParseError(text.to_owned())
}
