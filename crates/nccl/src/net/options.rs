//! The settings of the net plugin.

use std::time::Duration;

use rankwire_proto::{JobKey, Result, SocketType};
use rankwire_socket::settings::{Setting, Sources, values};
use rankwire_socket::{Credentials, DialOptions, ListenOptions, SocketSettings};

use crate::stream::MAX_FLOWS;

/// NCCL's limit.
const MAX_THREADS: usize = 16;

#[derive(Debug)]
pub(super) struct Options {
    sockets: SocketSettings,
    job_key: Option<JobKey>,
    /// `NCCL_SOCKET_NTHREADS`: the helper threads of each comm that has more than one flow.
    pub(super) threads: usize,
    /// `NCCL_NSOCKS_PERTHREAD` for each helper, and the first flow, which stays with NCCL's thread.
    /// With no helpers, `NCCL_NSOCKS_PERTHREAD` in all.
    pub(super) fixed_flows: Option<usize>,
}

impl Options {
    pub(super) fn new(sockets: SocketSettings, sources: &Sources) -> Result<Self> {
        let count = |name| match sources.variable(name) {
            // NCCL's own value for "choose for me" is -2.
            Some(given) if given.value() == "-2" => Ok(0),
            Some(given) => values::integer::<u32>(given.value()).map_err(|why| given.refuse(why)),
            None => Ok(0),
        };
        let threads = (count("NCCL_SOCKET_NTHREADS")? as usize).min(MAX_THREADS);
        let each = (count("NCCL_NSOCKS_PERTHREAD")? as usize).min(MAX_FLOWS);
        let job_key = sources.setting(Setting::JobKey).map(|key| JobKey::from_text(key.value()));
        let fixed_flows = match (threads, each) {
            (0, 0) => None,
            (0, each) => Some(each),
            (threads, each) => Some((1 + threads * each.max(1)).min(MAX_FLOWS)),
        };
        Ok(Self { sockets, job_key, threads, fixed_flows })
    }

    pub(super) fn listening(&self, secret: &[u8; JobKey::LEN]) -> ListenOptions {
        self.sockets.listen_options(self.credentials(secret), SocketType::NET_SOCKET)
    }

    pub(super) fn dialling(&self, secret: &[u8; JobKey::LEN]) -> DialOptions {
        self.sockets.dial_options(self.credentials(secret), SocketType::NET_SOCKET)
    }

    /// How long a peer's kernel may be silent.
    pub(super) fn link_timeout(&self) -> Duration {
        self.sockets.tuning.link_timeout
    }

    /// How long a peer whose kernel answers may take to make its own call.
    pub(super) fn timeout(&self) -> Duration {
        self.sockets.timeout.unwrap_or(Duration::MAX)
    }

    /// NCCL's bootstrap carries a handle's secret in the clear. That keeps strangers out, but not
    /// someone who reads the network, so encryption needs the job's key as well.
    fn credentials(&self, secret: &[u8; JobKey::LEN]) -> Credentials {
        Credentials::keyed(match &self.job_key {
            Some(job_key) => job_key.derive(secret),
            None => JobKey::from_parts(*secret, false),
        })
    }
}
