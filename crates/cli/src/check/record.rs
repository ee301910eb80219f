//! What each rank contributes to the job's report.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rankwire::config::Setting;
use rankwire::{Cause, Error, Group, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// These keep a record small, since every rank receives them all.
const MOST_FINDINGS: usize = 4;
const LONGEST_VALUE: usize = 200;

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) host: String,
    pub(super) links: Vec<Link>,
    pub(super) variables: BTreeMap<String, String>,
    pub(super) findings: Vec<Error>,
}

/// A TCP connection, as the kernel sees it.
#[derive(Serialize, Deserialize)]
pub(super) struct Link {
    pub(super) peer: u32,
    pub(super) source: SocketAddr,
    pub(super) destination: SocketAddr,
    pub(super) interface: Option<String>,
}

impl Record {
    pub(super) fn of(group: &Group) -> Self {
        let links = group.links().into_iter().filter_map(|link| {
            let (source, destination) = link.addresses?;
            Some(Link { peer: link.peer?, source, destination, interface: link.interface })
        });
        // `--local` itself gives ranks different log filters.
        let variables = group.settings().variables().filter(|v| v.name() != Setting::Log.name());
        let variables = variables.map(|variable| {
            (variable.name().to_owned(), variable.value().chars().take(LONGEST_VALUE).collect())
        });
        Self {
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            links: links.collect(),
            variables: variables.collect(),
            findings: group.findings().into_iter().take(MOST_FINDINGS).collect(),
        }
    }
}

/// Every rank's `own`, if this rank `wants` them. They go over the links that are open already, so
/// that reporting changes nothing of what is reported.
pub(super) fn gather<T: Serialize + DeserializeOwned>(
    group: &Group,
    own: &T,
    wants: bool,
) -> Result<Vec<T>> {
    let unreadable = |why: postcard::Error| {
        Error::new(Cause::CallMismatch, format!("a rank's report cannot be read: {why}"))
            .with_likely("that rank is not this version of `rankwire check`")
    };
    let all = group.allgather_each(&postcard::to_stdvec(own).map_err(unreadable)?)?;
    let parse = |bytes: &Vec<u8>| postcard::from_bytes(bytes).map_err(unreadable);
    if wants { all.iter().map(parse).collect() } else { Ok(Vec::new()) }
}
