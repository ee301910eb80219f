//! The variables that decide what NCCL and Gloo pick, exactly as those libraries would read them.
//!
//! rankwire's own settings forgive quotes, spaces and `export`. NCCL does not, so they cannot serve.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rankwire_socket::sparing_stdio;
use serde::{Deserialize, Serialize};

const NAMES: [&str; 9] = [
    "GLOO_SOCKET_IFNAME",
    "NCCL_COMM_ID",
    "NCCL_ENV_PLUGIN",
    "NCCL_IB_DISABLE",
    "NCCL_IB_HCA",
    "NCCL_NET",
    "NCCL_NET_PLUGIN",
    "NCCL_SOCKET_FAMILY",
    "NCCL_SOCKET_IFNAME",
];

/// One rank's variables.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Variables(BTreeMap<String, String>);

impl Variables {
    /// Reads the environment, and then NCCL's files.
    pub(super) fn read() -> Self {
        let mut variables = Self::default();
        for name in NAMES {
            if let Some(value) = env::var_os(name) {
                variables.set(name, &value.to_string_lossy());
            }
        }
        let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
        let at_home = || env::var_os("HOME").map(|home| Path::new(&home).join(".nccl.conf"));
        let users = named.map(PathBuf::from).or_else(at_home);
        for path in users.into_iter().chain(["/etc/nccl.conf".into()]).filter(|p| p.is_file()) {
            let bytes = sparing_stdio(|| fs::read(&path)).unwrap_or_default();
            variables.add_file(&String::from_utf8_lossy(&bytes));
        }
        variables
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn set(&mut self, name: &str, value: &str) {
        self.0.insert(name.into(), value.into());
    }

    /// The value of a variable that lists interfaces. NCCL and PyTorch ignore one of a single letter.
    pub(super) fn interfaces(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| value.len() > 1)
    }

    fn add_file(&mut self, text: &str) {
        for (name, value) in text.lines().filter_map(|line| line.split_once('=')) {
            if name.starts_with("NCCL_") && NAMES.contains(&name) && self.get(name).is_none() {
                self.set(name, value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_strictly_as_nccl_reads_it() {
        let mut variables = Variables::default();
        variables.set("NCCL_NET", "");
        variables.add_file(
            "export NCCL_SOCKET_IFNAME=a\nNCCL_SOCKET_IFNAME =b\nNCCL_SOCKET_IFNAME=\"c\" # why\r\n\
             NCCL_SOCKET_IFNAME=d\nNCCL_NET=IB\nGLOO_SOCKET_IFNAME=e\n",
        );
        let values =
            ["NCCL_SOCKET_IFNAME", "NCCL_NET", "GLOO_SOCKET_IFNAME"].map(|n| variables.get(n));
        assert_eq!(values, [Some("\"c\" # why"), Some(""), None]);
    }
}
