//! Where a store that has no group is served.

use rankwire_iface::Node;
use rankwire_proto::error::{Party, Phase};
use rankwire_proxy::ClientOptions;
use rankwire_socket::{Credentials, Dial, DialOptions, ListenOptions, Listener, Retry, Target};

use crate::config::{Admission, Meeting, RootAddress, STEP_NODES, unix_name};
use crate::{Cause, Error, Result, Settings, SocketType};

pub(super) struct Address {
    settings: Settings,
    meeting: Meeting,
    credentials: Credentials,
}

impl Address {
    pub(super) fn new(settings: Settings) -> Result<Self> {
        let meeting = settings.store_meeting()?;
        let credentials =
            settings.meeting_credentials(meeting.key.clone(), meeting.root.is_some())?;
        Ok(Self { settings, meeting, credentials })
    }

    /// The Unix names come first. They keep a second server from taking the next derived port,
    /// however it spells this host.
    pub(super) fn listen(&self) -> Result<Vec<Listener>> {
        let options = self.settings.listen_options(self.credentials.clone(), SocketType::PROXY);
        let options = ListenOptions { same_user: self.meeting.keyless, ..options };
        let root = self.meeting.root.as_ref();
        if let Some(root) = root
            && root.given.name() == STEP_NODES
            && root.is_here() == Some(false)
        {
            let why = format!("a store's clients dial {}, and this is another node", root.target);
            return Err(root.given.refuse(why).with_advice(
                "serve it where SLURM_NODEID is 0, or set RANKWIRE_ROOT to this host",
            ));
        }
        let ports = root.filter(|root| root.target.port.is_none()).map(|root| &root.ports);
        let lock = ports.map(|ports| unix_name(&self.meeting.key, &format!("ports {ports:?}")));
        let unix = [self.unix_name()].into_iter().chain(lock).map(|name| {
            Listener::try_bind_unix(&name, &options)?.ok_or_else(|| {
                Error::new(Cause::PortInUse, "a process on this host serves that store already")
                    .with_phase(Phase::Listen)
                    .with_note(format!(
                        "`ss -xlp` shows who holds @{}; if it is another user, set RANKWIRE_JOB_KEY",
                        name.escape_ascii()
                    ))
                    .with_advice(
                        "serve it once and connect from the others, or give this one a name",
                    )
            })
        });
        let tcp = root.iter().map(|root| Listener::bind(&root.bind(), &options));
        let mut listeners = unix.chain(tcp).collect::<Result<Vec<_>>>()?;
        listeners.extend(self.listen_for_same_user()?);
        Ok(listeners)
    }

    /// Clients that call this host `localhost` read no key file.
    fn listen_for_same_user(&self) -> Result<Option<Listener>> {
        if !matches!(self.meeting.admission, Admission::KeyFile { .. }) {
            return Ok(None);
        }
        let Meeting { key, label, .. } = self.settings.local_store_meeting()?;
        let name = unix_name(&key, &label);
        let options = self.settings.listen_options(Credentials::keyed(key), SocketType::PROXY);
        Listener::try_bind_unix(&name, &ListenOptions { same_user: true, ..options })
    }

    /// On the server's own host, the root may be a NAT's address or a name that does not resolve.
    pub(super) fn dial(&self) -> Dial {
        self.dial_after(self.meeting.root.iter().flat_map(RootAddress::targets))
    }

    /// The server's dial to itself.
    pub(super) fn dial_self(&self) -> Dial {
        self.dial_after([])
    }

    pub(super) fn client_options(&self) -> ClientOptions {
        let local = Party { pid: Some(std::process::id()), ..Party::default() };
        let host = match self.meeting.root.as_ref().map(|root| &root.target.node) {
            Some(Node::Ip { ip, .. }) => ip.to_string(),
            Some(Node::Name(name)) => name.clone(),
            None => "this host".into(),
        };
        let peer = Party { host: Some(host), ..Party::default() };
        ClientOptions { local, peer, ..self.settings.client_options() }
    }

    /// Adds to the error of a dial what the socket cannot know.
    pub(super) fn explain(&self, mut error: Error) -> Error {
        if !matches!(error.cause, Cause::Refused | Cause::WrongJob) {
            return error;
        }
        let root = self.meeting.root.as_ref();
        error.evidence.notes.extend(root.map(|root| format!("the root is {}", root.given)));
        if error.cause == Cause::WrongJob && root.is_some() {
            return self.meeting.explain_key(error);
        }
        let has_port = root.is_some_and(|root| root.target.port.is_some());
        let alike = if has_port { "root, key and name" } else { "root, key, name and MASTER_PORT" };
        error
            .with_note(self.meeting.admission.to_string())
            .with_likely(format!("no process serves a store with the same {alike}"))
            .with_advice(self.meeting.advice.as_deref().unwrap_or("read the server's log"))
    }

    /// A dial that tries the Unix name when `targets` have failed or had their head start.
    fn dial_after(&self, targets: impl IntoIterator<Item = Target>) -> Dial {
        let options = self.settings.dial_options(self.credentials.clone(), SocketType::PROXY);
        let targets = targets.into_iter().chain([Target::unix(&self.unix_name())]);
        // NCCL's retry count is for a listener that exists, and the server may start much later.
        let retry = Retry::UntilDeadline;
        Dial::new(targets, &DialOptions { same_user: self.meeting.keyless, retry, ..options })
    }

    fn unix_name(&self) -> Vec<u8> {
        unix_name(&self.meeting.key, &self.meeting.label)
    }
}
