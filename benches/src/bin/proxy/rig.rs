//! An echo service and a bare echo thread, on a chosen kind of socket and a chosen core.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use rankwire::proxy::*;
use rankwire::socket::*;
use rankwire_proto::proxy::{HEADER_LEN, Header, Kind};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Socket {
    Unix,
    Tcp,
}

struct Echo;

impl Handler for Echo {
    type State = ();

    fn call(&mut self, (): &mut (), call: &mut Call) -> Result<Step, HandlerError> {
        Ok(Step::done(call.take_bytes()))
    }
}

pub(crate) struct Proxy {
    _service: ServiceThread,
    target: Target,
    options: DialOptions,
}

impl Proxy {
    pub(crate) fn start(socket: Socket) -> Result<Self> {
        let credentials = Credentials::keyed(random_key());
        let options = ListenOptions::new(credentials.clone(), SocketType::PROXY);
        let name = random_bytes::<16>();
        let listener = match socket {
            Socket::Unix => Listener::bind_unix(&name, &options),
            Socket::Tcp => Listener::bind(&Bind::at(([127, 0, 0, 1], 0).into()), &options),
        }?;
        let target = listener.local_addr().map_or_else(|| Target::unix(&name), Target::tcp);
        let service = Service::new(Echo)?.spawn()?;
        service.control().listen(listener);
        Ok(Self {
            _service: service,
            target,
            options: DialOptions::new(credentials, SocketType::PROXY),
        })
    }

    pub(crate) fn client(&self) -> Result<(Client, Handle)> {
        let client = Client::dial(self.dial(), ClientOptions::default())?;
        let handle = client.call(Request::init(b""))?.handle;
        Ok((client, handle))
    }

    /// A client with one logical connection, of which only the descriptor is kept here.
    pub(crate) fn idle_client(&self) -> Result<OwnedFd> {
        let deadline = Deadline::after(Duration::from_secs(60));
        let mut connection = self.dial().connect(&deadline)?;
        let init = Header { op: Op::INIT, ..Header::new(Kind::Call, 1) };
        connection.send_recv(&init.encode(), &mut [0; HEADER_LEN], &deadline)?;
        connection.into_fd()
    }

    fn dial(&self) -> Dial {
        Dial::new([self.target.clone()], &self.options)
    }
}

/// Starts a thread that echoes messages of `len` bytes with blocking calls, and gives one round trip.
pub(crate) fn bare(socket: Socket, len: usize) -> std::io::Result<Box<dyn FnMut()>> {
    fn ping_pong<S: Read + Write + Send + 'static>(ends: (S, S), len: usize) -> Box<dyn FnMut()> {
        let ((mut near, mut far), mut here, mut there) = (ends, vec![1; len], vec![0; len]);
        std::thread::spawn(move || {
            while far.read_exact(&mut there).and_then(|()| far.write_all(&there)).is_ok() {}
        });
        Box::new(move || {
            near.write_all(&here).and_then(|()| near.read_exact(&mut here)).expect("an echo");
        })
    }
    if let Socket::Unix = socket {
        return Ok(ping_pong(UnixStream::pair()?, len));
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (near, far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    Ok(ping_pong((near, far), len))
}

/// The cores that this process may use.
pub(crate) fn cores() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).expect("the affinity can be read");
    (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect()
}

/// Holds this thread, and those that it starts from now on, to one core. Left to the scheduler, a
/// round trip takes either of two very different times.
pub(crate) fn pin(core: usize) {
    let mut only = CpuSet::new();
    only.set(core)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))
        .expect("a usable core");
}
