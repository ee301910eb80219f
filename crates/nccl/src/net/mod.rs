//! The net plugin, in safe Rust. NCCL calls each connection a comm, and it carries data one way.
//!
//! [`Net::listen`] gives a handle, which NCCL takes to the peer. There [`Dials::connect`], and here
//! [`Listening::accept`], are called until each gives its [`Comm`]. No call waits, and nothing
//! moves between calls unless the user has asked for helper threads.

mod acceptor;
mod comm;
mod connect;
mod device;
mod flows;
mod handle;
mod options;
mod receiver;
mod sender;
mod watchdog;
mod widening;

use std::sync::Arc;

use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::SocketSettings;
use rankwire_socket::settings::Sources;

pub use self::acceptor::Listening;
pub use self::comm::Comm;
pub use self::connect::Dials;
pub(crate) use self::device::Device;
pub use self::handle::HANDLE_LEN;
use self::options::Options;
use self::watchdog::Watchdog;
use crate::log;
use crate::nics::{Nics, rdma_port};

/// The transport's name, for `NCCL_NET`.
pub const NAME: &str = "rankwire";

/// The transport of one process: its settings and its NICs.
#[derive(Debug)]
pub struct Net {
    options: Arc<Options>,
    devices: Vec<Device>,
    watchdog: Arc<Watchdog>,
}

impl Net {
    /// Chooses the NICs. It opens no socket yet.
    pub fn new(settings: SocketSettings, sources: &Sources) -> Result<Self> {
        let nics = Nics::choose(&settings, sources)?;
        let names: Vec<_> =
            nics.all.iter().map(|it| format!("{}:{}", it.name, it.address)).collect();
        log::info(format_args!("using {}", names.join(" ")));
        let devices = nics.all.iter().map(|nic| Device::new(nic, &nics)).collect();
        Ok(Self {
            options: Arc::new(Options::new(settings, sources)?),
            devices,
            watchdog: Arc::default(),
        })
    }

    /// Gets ready for one connection on a device, and gives the handle that leads to it.
    pub fn listen(&self, device: usize) -> Result<(Listening, [u8; HANDLE_LEN])> {
        let acceptor = self.device(device)?.acceptor(&self.options)?;
        Ok(Listening::new(acceptor, self))
    }

    pub(crate) fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub(crate) fn device(&self, index: usize) -> Result<&Device> {
        self.devices.get(index).ok_or_else(|| Error::invalid(format!("there is no device {index}")))
    }
}

/// Why NCCL should use a transport of its own, if it should. A plugin outranks InfiniBand, and NCCL
/// would not say that it had passed that over.
pub(crate) fn reason_to_decline() -> Option<Error> {
    if std::env::var("NCCL_NET").is_ok_and(|name| name.eq_ignore_ascii_case(NAME)) {
        return None;
    }
    let port = rdma_port()?;
    let summary = "the net plugin is not used, because this host has RDMA and the plugin only TCP";
    Some(
        Error::new(Cause::BadSetting, summary)
            .with_note(format!("the RDMA port {port} is active"))
            .with_note(
                "NCCL's own transport carries the data, and no RANKWIRE_ setting applies to it",
            )
            .with_advice(
                "unset NCCL_NET_PLUGIN; or, to have TCP all the same, set NCCL_NET=rankwire",
            ),
    )
}
