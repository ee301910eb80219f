//! A process that runs out of descriptors. It lowers its limit, so it is a program of its own.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::sys::resource::{Resource, setrlimit};
use rankwire_proxy::*;
use rankwire_socket::*;

struct Counter;

impl Handler for Counter {
    type State = ();

    fn call(&mut self, (): &mut (), call: &mut Call) -> Result<Step, HandlerError> {
        Ok(Step::done(vec![call.fds().len() as u8]))
    }
}

#[test]
fn descriptors_that_do_not_fit_fail_their_own_call_alone() {
    setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
    let adopt =
        |end: UnixStream| Connection::adopt(end.into(), SocketType::PROXY, &Tuning::default());
    let ((near, far), mut service) = (UnixStream::pair().unwrap(), Service::new(Counter).unwrap());
    service.control().adopt(adopt(far).unwrap(), 0);
    let client = Client::new(adopt(near).unwrap(), ClientOptions::default()).unwrap();
    let file = File::open("/dev/null").unwrap();
    let fill = || std::iter::from_fn(|| file.try_clone().ok()).collect::<Vec<_>>();
    let free = fill().len();

    for (room, expected) in [(0, None), (2, None), (3, Some(3))] {
        let mut call = client.start(Request::init(b"").with_fds(&[file.as_fd(); 3])).unwrap();
        let mut filler = fill();
        filler.truncate(free - room);
        let answer = loop {
            service.progress(None).unwrap();
            if let Some(answer) = call.poll().transpose() {
                break answer.map(|reply| reply.bytes[0]).map_err(|error| error.cause);
            }
        };
        assert_eq!(answer, expected.ok_or(Cause::FdsExhausted));
    }
    assert_eq!(fill().len(), free);
}
