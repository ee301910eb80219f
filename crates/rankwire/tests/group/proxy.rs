use rankwire::proxy::{Call, Handler, HandlerError, Op, Request, Service, ServiceThread, Step};
use rankwire::{Cause, SocketType};

use super::*;

/// Says who serves, who calls and whether descriptors pass. It never finishes a connect.
struct Introducer(u32);

impl Handler for Introducer {
    type State = ();

    fn call(&mut self, (): &mut (), call: &mut Call) -> Result<Step, HandlerError> {
        let peer = call.peer();
        match call.op() {
            Op::CONNECT => Ok(Step::Again),
            Op::SETUP => Err("no such device".into()),
            _ => Ok(Step::done(vec![self.0 as u8, peer.id as u8, peer.passes_fds.into()])),
        }
    }
}

fn serve(group: &Group) -> ServiceThread {
    let service = Service::new(Introducer(group.rank())).unwrap().spawn().unwrap();
    group.serve_proxy(service.control()).unwrap();
    service
}

#[test]
fn every_rank_reaches_every_proxy_and_a_subgroup_shares_them() {
    job(4, |group| {
        let me = group.rank() as u8;
        let early = group.proxy(0).unwrap().start(Request::init(b"")).unwrap();
        group.barrier().unwrap();
        let _service = serve(&group);
        let handle = early.wait().unwrap().handle;
        let error = group.proxy(0).unwrap().call(Request::new(handle, Op::SETUP, b"")).unwrap_err();
        assert_eq!((error.cause, error.peer.rank), (Cause::RemoteError, Some(0)));
        assert!(error.summary.starts_with(&format!("setup from rank {me} to the proxy of rank 0")));

        let init = |group: &Group, rank| group.proxy(rank)?.call(Request::init(b""));
        (0..4).for_each(|rank| assert_eq!(init(&group, rank).unwrap().bytes, [rank as u8, me, 1]));
        let half = group.split(i32::from(me % 2), 0).unwrap().unwrap();
        assert_eq!(init(&half, 1).unwrap().bytes, [2 + me % 2, me, 1]);
        assert_eq!(init(&half, 2).unwrap_err().cause, Cause::InvalidArgument);
        group.barrier().unwrap();
    });
}

#[test]
fn a_groups_failure_ends_its_proxy_calls() {
    let ends = job(3, |group| {
        let (service, proxy) = (serve(&group), group.proxy(0).unwrap());
        let handle = proxy.call(Request::init(b"")).unwrap().handle;
        let call = proxy.start(Request::new(handle, Op::CONNECT, b"")).unwrap();
        if group.rank() == 2 {
            (0..2).for_each(|rank| drop(group.recv_vec(rank, 0).unwrap()));
            group.abort("out of memory");
        } else {
            group.send(2, 0, b"").unwrap();
        }
        (call.wait().unwrap_err(), service)
    });
    for (error, _) in ends {
        assert_eq!((error.cause, error.ranks.to_string()), (Cause::Aborted, "2".into()), "{error}");
        assert!(error.to_string().contains("out of memory"), "{error}");
    }
}

#[test]
fn a_service_that_has_stopped_can_be_replaced() {
    job(1, |group| {
        let init = || group.proxy(0)?.call(Request::init(b""));
        let first = serve(&group);
        init().unwrap();
        first.stop(Duration::from_secs(20)).unwrap();
        assert_eq!(init().unwrap_err().cause, Cause::PeerExited);
        group.stop_accepting(SocketType::PROXY).unwrap();
        let _second = serve(&group);
        init().unwrap();
    });
}
