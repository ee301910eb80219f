//! The env plugin: NCCL asks it for every variable, and it answers for one.

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rankwire_proto::Result;
use rankwire_socket::SocketSettings;
use rankwire_socket::settings::Sources;

use crate::nics::{Nics, rdma_port};

/// The variable that the plugin answers for.
pub(crate) const VARIABLE: &CStr = c"NCCL_SOCKET_IFNAME";

/// Our choice of NICs, in NCCL's syntax.
///
/// Where NCCL needs one NIC, it takes the one with the kernel's lowest index among those listed,
/// and not the first. So it is told of the best alone there, and of all where it spreads data.
#[derive(Debug)]
pub(crate) struct Answers {
    best: CString,
    for_data: CString,
    /// NCCL's first question is for its bootstrap, which takes one NIC.
    is_bootstrap_next: AtomicBool,
}

impl Answers {
    pub(crate) fn load() -> Result<Self> {
        let nics = Nics::choose(&SocketSettings::load()?, &Sources::of_process()?)?;
        let names: Vec<_> = nics.all.iter().map(|nic| nic.name.as_str()).collect();
        let exactly = |names: &[&str]| {
            CString::new(format!("={}", names.join(","))).expect("an interface's name has no NUL")
        };
        // Beside RDMA, sockets only set up its connections, on one NIC.
        let for_data = if rdma_port().is_some() { &names[..1] } else { &names };
        // With NCCL_COMM_ID, the bootstrap goes by that address's subnet and does not ask.
        let bootstrap_asks = std::env::var_os("NCCL_COMM_ID").is_none();
        Ok(Self {
            best: exactly(&names[..1]),
            for_data: exactly(for_data),
            is_bootstrap_next: bootstrap_asks.into(),
        })
    }

    /// The value of [`VARIABLE`] for NCCL's next question.
    pub(crate) fn next(&self) -> &CStr {
        if self.is_bootstrap_next.swap(false, Relaxed) { &self.best } else { &self.for_data }
    }
}
