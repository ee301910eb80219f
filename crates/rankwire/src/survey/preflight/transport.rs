//! What NCCL would send its data by, which decides how many interfaces its sockets need.

use std::path::Path;
use std::{env, fmt, fs};

use rankwire_iface::nccl_rdma_port;
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::sparing_stdio;

use super::variables::Variables;

/// NCCL's network transport. Each host decides alone, and all must come to the same.
pub(super) enum Transport {
    Socket,
    Rdma,
    /// rankwire's net plugin.
    Rankwire,
    /// Another plugin, which may decline and leave the data to sockets.
    Plugin,
    /// The plugin that `NCCL_NET` insists on.
    Named(String),
}

impl Transport {
    /// It fails if `NCCL_NET` insists on one that this host lacks.
    pub(super) fn of(variables: &Variables) -> Result<Self> {
        let has_rdma = || {
            nccl_rdma_port(|name| variables.get(name).unwrap_or_default().into()).is_some()
                && Path::new("/dev/infiniband").exists()
                && has_library("libibverbs.so")
        };
        let plugins = variables.get("NCCL_NET_PLUGIN");
        let has_ours = plugins.is_some_and(|plugins| plugins.contains("rankwire"));
        let has_other = || match plugins {
            Some(plugins) => plugins.split(',').any(has_plugin),
            None => has_library("libnccl-net.so"),
        };
        let Some(name) = variables.get("NCCL_NET") else {
            return Ok(match (has_rdma(), has_ours) {
                (_, false) if has_other() => Self::Plugin,
                // Ours gives way to RDMA.
                (true, _) => Self::Rdma,
                (false, true) => Self::Rankwire,
                (false, false) => Self::Socket,
            });
        };
        let found = match &*name.to_ascii_lowercase() {
            "socket" => Some(Self::Socket),
            "ib" => has_rdma().then_some(Self::Rdma),
            "rankwire" => has_ours.then_some(Self::Rankwire),
            other => has_other().then(|| Self::Named(other.into())),
        };
        found.ok_or_else(|| {
            let summary = format!("NCCL_NET=\"{name}\" names a transport that this host lacks");
            Error::new(Cause::BadSetting, summary).with_advice("unset NCCL_NET")
        })
    }
}

fn has_plugin(name: &str) -> bool {
    match name.contains('/') {
        true => Path::new(name).exists(),
        false if name.starts_with("lib") => has_library(name),
        false => has_library(&format!("libnccl-net-{name}.so")),
    }
}

/// Whether the dynamic loader knows a library whose name starts so. None is loaded to find out.
fn has_library(name: &str) -> bool {
    let cache = sparing_stdio(|| fs::read("/etc/ld.so.cache")).unwrap_or_default();
    let folders = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let is_in =
        |folder: &Path| ["", ".1"].iter().any(|v| folder.join(format!("{name}{v}")).exists());
    cache.split(|&byte| byte == 0 || byte == b'/').any(|entry| entry.starts_with(name.as_bytes()))
        || env::split_paths(&folders).any(|folder| is_in(&folder))
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Socket => "sockets",
            Self::Rdma => "RDMA",
            Self::Rankwire => "rankwire's net plugin",
            Self::Plugin => "a net plugin",
            Self::Named(name) => name,
        })
    }
}
