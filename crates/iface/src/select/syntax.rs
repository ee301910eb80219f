//! The syntax of `NCCL_SOCKET_IFNAME`, and the other things that people put there.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::typed::{ParseError, is_quote, unquote};
use crate::{Address, Interface};

/// Far more than any real value holds. It keeps selection linear in the number of interfaces.
const MAX_BYTES: usize = 4096;

/// One item of the list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Term {
    /// As typed, less its `^` and `=`.
    pub(super) text: String,
    pub(super) excludes: bool,
    pattern: Pattern,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Prefix,
    Exact,
    /// With `*` and `?`.
    Glob,
    Subnet(IpNet),
}

pub(super) fn parse(value: &str) -> Result<Vec<Term>, ParseError> {
    if value.len() > MAX_BYTES {
        return Err(ParseError(format!("it is longer than {MAX_BYTES} bytes")));
    }
    let words = value.split(|c: char| matches!(c, ',' | ';') || c.is_whitespace() || is_quote(c));
    let mut terms: Vec<Term> = Vec::new();
    // As in NCCL, the marks on the first item hold for the whole list.
    let (mut all_exclude, mut all_exact) = (false, false);
    // Marks wait here for their name, which may be past a space or a quote.
    let (mut caret, mut equals) = (false, false);
    for word in words.map(unquote) {
        let name = word.trim_start_matches(['^', '=']);
        let marks = &word[..word.len() - name.len()];
        caret |= marks.contains('^');
        equals |= marks.contains('=');
        if name.is_empty() {
            continue;
        }
        match terms.last() {
            None => {
                all_exclude = caret;
                all_exact = equals;
            }
            Some(last) if last.excludes && !all_exclude && !caret => {
                return Err(ParseError(format!(
                    "\"{name}\" after \"^{}\" could be wanted or excluded: put the wanted names \
                     first, and a ^ on each excluded one",
                    last.text
                )));
            }
            Some(_) => {}
        }
        terms.push(Term::parse(
            unquote(name),
            caret || all_exclude,
            equals || (all_exact && !caret),
        )?);
        caret = false;
        equals = false;
    }
    if caret || equals {
        return Err(ParseError("a ^ or = has no name after it".into()));
    }
    Ok(terms)
}

impl Term {
    fn parse(word: &str, excludes: bool, exact: bool) -> Result<Self, ParseError> {
        let term = |text: &str, pattern| Ok(Self { text: text.to_owned(), excludes, pattern });
        if let Some(subnet) = parse_subnet(word) {
            return term(word, Pattern::Subnet(subnet));
        }
        let dotted =
            word.contains('.') && word.bytes().all(|b| b.is_ascii_digit() || b"*.".contains(&b));
        if dotted || word.contains('/') || word.matches(':').count() > 1 {
            return Err(ParseError(format!(
                "\"{word}\" is neither an address nor a subnet such as 192.0.2.0/24"
            )));
        }
        // `ip link` shows a veth as "eth0@if12:".
        let name = word.split('@').next().unwrap_or(word).trim_end_matches(':');
        let odd = |c: char| c.is_control() || "^=[]{}()$|!\\<>".contains(c);
        if name.is_empty() || name.contains(odd) {
            return Err(ParseError(format!(
                "\"{word}\" is not an interface name, a prefix or a pattern with * and ?"
            )));
        }
        if name.contains(['*', '?']) {
            term(name, Pattern::Glob)
        } else if exact {
            term(name, Pattern::Exact)
        } else {
            term(name, Pattern::Prefix)
        }
    }

    /// Whether the term covers the whole of `interface`.
    pub(super) fn matches(&self, interface: &Interface) -> bool {
        self.matches_name(&interface.name)
            // Only in full: NCCL ignores these, so a prefix such as `en` must not select more here.
            || interface.altnames.contains(&self.text)
            || interface.rdma_devices.iter().any(|device| {
                // NCCL_IB_HCA's form, "mlx5_0:1", adds a port.
                let with_port = self.text.split_once(':').is_some_and(|(name, _)| name == device);
                with_port || self.matches_name(device)
            })
    }

    /// Whether the term picks out this one address, by its value or its alias.
    pub(super) fn matches_address(&self, address: &Address) -> bool {
        match &self.pattern {
            Pattern::Subnet(subnet) => subnet.contains(&address.ip),
            _ => address.label.as_ref().is_some_and(|label| self.matches_name(label)),
        }
    }

    /// Whether the term is the full name of `interface`.
    pub(super) fn is_full_name_of(&self, interface: &Interface) -> bool {
        self.text == interface.name
            || interface.altnames.contains(&self.text)
            || interface.rdma_devices.contains(&self.text)
    }

    pub(super) fn is_name(&self) -> bool {
        !matches!(self.pattern, Pattern::Subnet(_))
    }

    fn matches_name(&self, name: &str) -> bool {
        match self.pattern {
            Pattern::Prefix => name.starts_with(&self.text),
            Pattern::Exact => name == self.text,
            Pattern::Glob => glob(self.text.as_bytes(), name.as_bytes()),
            Pattern::Subnet(_) => false,
        }
    }
}

fn parse_subnet(word: &str) -> Option<IpNet> {
    let bare = word.trim_start_matches('[').trim_end_matches(']');
    let bare = bare.split('%').next().unwrap_or(bare);
    bare.parse::<IpAddr>().map(IpNet::from).ok().or_else(|| bare.parse().ok())
}

/// Whether `name` matches `pattern`. Only the latest `*` is ever widened, so no pattern takes
/// exponential time.
fn glob(pattern: &[u8], name: &[u8]) -> bool {
    let mut p = 0;
    let mut n = 0;
    // Where the pattern goes on after the latest `*`, and where in the name that `*` now ends.
    let mut star = None;
    while n < name.len() {
        match pattern.get(p) {
            Some(b'*') => {
                p += 1;
                star = Some((p, n));
            }
            Some(&c) if c == b'?' || c == name[n] => {
                p += 1;
                n += 1;
            }
            _ => {
                let Some((after_star, star_end)) = star else { return false };
                p = after_star;
                n = star_end + 1;
                star = Some((p, n));
            }
        }
    }
    pattern[p..].iter().all(|&c| c == b'*')
}
