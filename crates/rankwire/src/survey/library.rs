//! The libraries that a survey speaks for, and how each reads its variable.

use std::fmt;
use std::net::IpAddr;

use rankwire_iface::{Selector, Target};

use super::nics::{Nic, Nics};
use crate::Settings;
use crate::config::Source;

/// How many interfaces NCCL uses, and how many names it reads from a list.
pub(super) const NCCL_MAX_IFS: usize = 16;

/// A library that makes plain connections, from an interface or address that a variable gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Library {
    /// NCCL, by `NCCL_SOCKET_IFNAME`.
    Nccl,
    /// Gloo, by `GLOO_SOCKET_IFNAME`.
    Gloo,
    /// TensorPipe, by `TP_SOCKET_IFNAME`.
    TensorPipe,
    /// vLLM, by `VLLM_HOST_IP`.
    Vllm,
    /// SGLang, by `SGLANG_HOST_IP`.
    Sglang,
}

/// The libraries' variables at one moment, as the libraries will find them: quotes and all.
#[derive(Clone, Debug, Default)]
pub struct UserValues([String; Library::ALL.len()]);

/// A user's own value of a library's variable.
pub(super) struct Wish {
    pub(super) value: String,
    /// What it allows on this host, in the order in which the library would take it.
    pub(super) nics: Vec<Nic>,
    /// Whether the library itself reads the value as just `nics`. If not, it has to be rewritten.
    pub(super) verbatim: bool,
}

impl UserValues {
    /// Reads the process's environment.
    pub fn read() -> Self {
        let value = |library: Library| std::env::var_os(library.variable()).unwrap_or_default();
        Self(Library::ALL.map(|library| value(library).to_string_lossy().into_owned()))
    }
}

impl Library {
    /// Every library.
    pub const ALL: [Self; 5] = [Self::Nccl, Self::Gloo, Self::TensorPipe, Self::Vllm, Self::Sglang];

    /// The variable that it reads.
    pub const fn variable(self) -> &'static str {
        match self {
            Self::Nccl => "NCCL_SOCKET_IFNAME",
            Self::Gloo => "GLOO_SOCKET_IFNAME",
            Self::TensorPipe => "TP_SOCKET_IFNAME",
            Self::Vllm => "VLLM_HOST_IP",
            Self::Sglang => "SGLANG_HOST_IP",
        }
    }

    pub(super) fn takes_address(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }

    pub(super) fn wish(
        self,
        values: &UserValues,
        settings: &Settings,
        nics: &Nics,
    ) -> Option<Wish> {
        let value = &values.0[self as usize];
        if !rankwire_iface::unquote(value).is_empty() {
            return Some(self.read(value, nics));
        }
        // NCCL reads nccl.conf more strictly than we do, so a value from there is always exported.
        let given = settings.variables().find(|given| given.name() == self.variable())?;
        let is_in_file = self == Self::Nccl && matches!(given.source(), Source::File { .. });
        is_in_file.then(|| Wish { verbatim: false, ..self.read(given.value(), nics) })
    }

    /// The value that gives the library exactly `chosen`.
    pub(super) fn spell(self, chosen: &[Nic], nics: &Nics) -> String {
        if self.takes_address() {
            return chosen.iter().map(|nic| nic.ip.to_string()).collect();
        }
        let names = chosen.iter().map(|nic| &*nic.name).collect::<Vec<_>>().join(",");
        // Other programs read NCCL's variable as a plain name, so "=" is there only if it must be.
        let is_ambiguous = |nic: &Nic| nic.name.len() == 1 || nics.has_longer_name(&nic.name);
        match self == Self::Nccl && chosen.iter().any(is_ambiguous) {
            true => format!("={names}"),
            false => names,
        }
    }

    pub(super) fn read(self, value: &str, nics: &Nics) -> Wish {
        let (nics, verbatim) = match self.takes_address() {
            true => read_address(value, nics),
            false => self.read_names(value, nics),
        };
        Wish { value: value.into(), nics, verbatim }
    }

    /// What the library makes of the value comes first. Where that is nothing, as with a prefix for
    /// Gloo or a pattern for NCCL, the value is read as rankwire's own selector would read it.
    fn read_names(self, value: &str, nics: &Nics) -> (Vec<Nic>, bool) {
        let all = nics.for_library(self);
        let named = |name| all.iter().find(|nic| nic.name == name).cloned();
        let (mut literal, mut verbatim): (Vec<_>, _) = match self {
            Self::Nccl => {
                (all.iter().filter(|n| nccl_takes(value, &n.name)).cloned().collect(), true)
            }
            _ => {
                let names: Vec<_> = value.split(',').map(named).collect();
                let all_exist = names.iter().all(Option::is_some);
                (names.into_iter().flatten().collect(), all_exist)
            }
        };
        let selector = value.parse::<Selector>().ok();
        if let Some(selector) = &selector {
            verbatim &= literal.iter().all(|nic| nics.allows(selector, nic));
            literal.retain(|nic| nics.allows(selector, nic));
        }
        match selector {
            Some(selector) if literal.is_empty() => {
                (all.into_iter().filter(|nic| nics.allows(&selector, nic)).collect(), false)
            }
            // NCCL and PyTorch both ignore a value of one letter.
            _ => (literal, verbatim && value.len() > 1),
        }
    }

    /// How many interfaces the library takes from a user's `value` that has been rewritten.
    pub(super) fn most_interfaces(self, value: &str) -> usize {
        match self {
            Self::Nccl => usize::MAX,
            // Gloo opens every connection once for each name, so "eth" must not become four.
            Self::Gloo if !value.contains('^') => value.trim_matches(',').split(',').count(),
            _ => 1,
        }
    }
}

/// A name or a wildcard is the library's to resolve, and stays as it is.
fn read_address(value: &str, nics: &Nics) -> (Vec<Nic>, bool) {
    let ip = Target::parse_host(value).ok().and_then(|target| target.ip());
    match ip.filter(|ip| !ip.is_unspecified()) {
        Some(ip) => (nics.holding(ip).into_iter().collect(), value.parse::<IpAddr>().is_ok()),
        None => (vec![Nic::unknown()], true),
    }
}

/// NCCL's own matching: "^" and then "=" may lead a list of prefixes.
pub(super) fn nccl_takes(value: &str, name: &str) -> bool {
    let (excludes, list) = value.strip_prefix('^').map_or((false, value), |list| (true, list));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
    // What follows a colon is a port, which no interface has.
    let items = list.split(',').filter_map(|item| item.split(':').next());
    let mut items = items.filter(|item| !item.is_empty()).take(NCCL_MAX_IFS).peekable();
    let matches = |item| if exact { name == item } else { name.starts_with(item) };
    (items.peek().is_none() || items.any(matches)) != excludes
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nccl => "NCCL",
            Self::Gloo => "Gloo",
            Self::TensorPipe => "TensorPipe",
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
        })
    }
}
