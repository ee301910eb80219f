//! Both ends of a connection in one event loop.

use std::hint::black_box;
use std::time::Instant;

use rankwire::socket::{
    Bind, Connection, Credentials, Dial, DialOptions, Events, ListenOptions, Listener, Poller,
    Result, SocketType, Target, random_bytes, random_key,
};
use rankwire_proto::handshake::{Admission, Answer, Answering, Dialled, Dialling};

use crate::Kind;

const TYPE: SocketType = SocketType::BOOTSTRAP;
const LISTENER: u64 = 0;
const DIALLED: u64 = 1;
const ACCEPTED: u64 = 2;

pub(crate) struct Rig {
    kind: Kind,
    admission: Admission,
    options: DialOptions,
    listener: Listener,
    target: Target,
    poller: Poller,
    events: Events,
}

impl Rig {
    pub(crate) fn new(kind: Kind) -> Result<Self> {
        let mut credentials = Credentials::keyed(random_key());
        if kind == Kind::Tls {
            credentials = credentials.encrypted()?;
        }
        let (listen, name) = (ListenOptions::new(credentials.clone(), TYPE), random_bytes::<16>());
        let mut listener = match kind {
            Kind::Tcp | Kind::Tls => Listener::bind(&Bind::at(([127, 0, 0, 1], 0).into()), &listen),
            Kind::Unix | Kind::Messages => Listener::bind_unix(&name, &listen),
        }?;
        let poller = Poller::new()?;
        listener.register(&poller, LISTENER)?;
        Ok(Self {
            kind,
            options: DialOptions::new(credentials.clone(), TYPE),
            admission: Admission { credentials, id: 0, types: vec![TYPE], encrypt: false },
            target: listener.local_addr().map_or(Target::unix(&name), Target::tcp),
            listener,
            poller,
            events: Events::with_capacity(8),
        })
    }

    pub(crate) fn once(&mut self) -> Result<()> {
        if self.kind == Kind::Messages {
            assert!(matches!(black_box(self.exchange_messages()), Some(Answer::Admit(_))));
            return Ok(());
        }
        // The accepted end closes first, so that no source port is left in TIME_WAIT.
        self.connect().map(|(dialled, accepted)| drop((accepted, dialled)))
    }

    /// The dialled end, and the accepted one.
    pub(crate) fn connect(&mut self) -> Result<(Connection, Connection)> {
        let mut dial = Dial::new([self.target.clone()], &self.options);
        dial.register(&self.poller, DIALLED)?;
        let mut dialled = dial.advance(None, Instant::now())?;
        loop {
            self.poller.wait(&mut self.events, None)?;
            let now = Instant::now();
            for event in self.events.iter() {
                if event.key() == LISTENER {
                    self.listener.advance(Some(&event), now);
                } else if dialled.is_none() {
                    dialled = dial.advance(Some(&event), now)?;
                    dialled.as_mut().map(Connection::flush).transpose()?;
                }
            }
            if let Some(mut accepted) = self.listener.take_connection() {
                accepted.register(&self.poller, ACCEPTED)?;
                return Ok((
                    dialled.expect("a listener admits only a dial that has won"),
                    accepted,
                ));
            }
        }
    }

    fn exchange_messages(&self) -> Option<Answer> {
        let (admission, mut answering) = (&self.admission, Answering::default());
        let mut dialling =
            Dialling::new(&admission.credentials, TYPE, (0, 0), false, random_bytes());
        let Answer::Reply(reply) = answering.receive(admission, dialling.hello(), random_bytes)?
        else {
            return None;
        };
        let Dialled::Accepted(proof) = dialling.receive(&reply)? else { return None };
        answering.receive(admission, &proof, random_bytes)
    }
}
