//! A NAT rule takes a listener's port, as a Kubernetes NodePort does.

use std::net::TcpListener;

use rankwire::UniqueId;
use rankwire::proxy::{Call, Handler, HandlerError, Request, Service, Step};

use super::*;

const BOTH_HOOKS: &[&str] = &["prerouting", "output"];
const PREROUTING: &[&str] = &["prerouting"];
const BACKEND_PORT: u16 = 7000;

/// Where the captured connections go.
#[derive(Clone, Copy)]
enum Backend {
    Dead,
    Closed,
    /// Another program, which says nothing.
    Mute,
}

impl Cluster {
    fn capture(&self, host: usize, port: u16, hooks: &[&str], to: Backend) -> Option<TcpListener> {
        let address = match to {
            Backend::Dead => SocketAddr::new(self.ip(76), BACKEND_PORT),
            _ => SocketAddr::new(self.ip(host), BACKEND_PORT),
        };
        for hook in hooks {
            let rule = format!(
                "fib daddr type local tcp dport {port} dnat {} to {address}",
                self.family()
            );
            self.hosts[host].nat(hook, &rule);
        }
        let listen = || self.hosts[host].run(|| TcpListener::bind(address)).unwrap();
        matches!(to, Backend::Mute).then(listen)
    }

    fn port_of(&self, host: usize, process: &Process) -> u16 {
        let sockets = self.hosts[host].sh(&format!("ss -Hltnp 'sport != {ROOT_PORT}'"));
        let line = sockets.lines().find(|line| line.contains(&format!("pid={},", process.pid())));
        let address = line.unwrap().split_whitespace().nth(3).unwrap();
        address.rsplit(':').next().unwrap().parse().unwrap()
    }
}

/// Runs `test` for each kind of capture, side by side.
fn each_capture(test: impl Fn(Cluster, &[&str], Backend) + Sync) {
    let kinds = [
        (BOTH_HOOKS, Backend::Dead),
        (PREROUTING, Backend::Dead),
        (PREROUTING, Backend::Closed),
        (PREROUTING, Backend::Mute),
    ];
    scope(|scope| {
        for (hooks, backend) in kinds {
            let test = &test;
            scope.spawn(move || Cluster::each(2, |cluster| test(cluster, hooks, backend)));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn the_top_of_a_join_moves_and_the_check_passes_with_a_finding() {
    each_capture(|cluster, hooks, backend| {
        let job = cluster.check(1, "--timeout 20");
        let top = start_linked(&job, 0);
        let port = cluster.port_of(0, &top);
        let _backend = cluster.capture(0, port, hooks, backend);
        let findings = job.ranks[1].run().assert_ok().findings("port-hijacked");
        println!("{findings:?}");
        assert!(findings[0].contains(&format!("takes port {port}")), "{findings:?}");
        top.wait().assert_ok();
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_moves_after_the_join_and_its_callers_remember() {
    each_capture(|cluster, hooks, backend| {
        let ranks = cluster.join(2, &cluster.config(20.0));
        let port = ranks[0].listener_of(3).port();
        let _backend = cluster.capture(1, port, hooks, backend);
        let moved_to = ranks[1].connect(3).unwrap().port();
        assert_ne!(moved_to, port);
        let texts = [format!("takes port {port}"), format!("moved to port {moved_to}")];
        assert_error(
            &ranks[1].run(Group::findings)[0],
            Cause::PortHijacked,
            "3",
            &[&texts[0], &texts[1]],
        );

        ranks[0].send(3, b"hello").unwrap();
        assert_eq!(ranks[3].recv(0).unwrap(), b"hello");
        assert_eq!(ranks[1].connect(3).unwrap().port(), moved_to);
        assert_eq!(ranks[1].run(Group::findings).len(), 1);
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_with_no_port_to_move_to_is_relayed_to() {
    Cluster::each(3, |cluster| {
        cluster.capture(2, 30080, BOTH_HOOKS, Backend::Dead);
        let config = cluster.config(3.0).port_range(30080..=30080);
        let ranks = cluster.join(1, &config);
        let error = ranks[1].connect_by_relay(2);
        assert_error(&error, Cause::PortHijacked, "2", &["NodePort", "not even its own host"]);
        drop(ranks);

        cluster.capture(0, 30080, BOTH_HOOKS, Backend::Dead);
        let job = cluster.check(1, "--timeout 3").env("RANKWIRE_PORT_RANGE", "30080-30080");
        let ranks = [start_linked(&job, 0), job.ranks[1].spawn(), job.ranks[2].spawn()];
        assert_survives(
            &ranks.map(|it| it.wait()),
            "port-hijacked",
            &["NodePort", "rank 0 is alive"],
        );
    });
}

#[test]
#[ignore = "needs root"]
fn a_fixed_root_fails_by_address_and_by_name() {
    Cluster::each(2, |cluster| {
        cluster.capture(0, 30080, BOTH_HOOKS, Backend::Dead);
        let address = SocketAddr::new(cluster.ip(0), 30080).to_string();
        for root in [&address, "node0:30080"] {
            let mut job = Job::check(&cluster.hosts, 2, &format!("--root {root} --timeout 20"));
            job.ranks.truncate(1);
            let rank = &job.run()[0];
            assert_fails(rank, "port-hijacked", "", &[&address, root, "NodePort"]);
            assert!(rank.elapsed < SOON);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_fixed_root_captured_in_prerouting_alone_is_a_candidate_on_both_sides() {
    Cluster::each(2, |cluster| {
        cluster.capture(0, 30080, PREROUTING, Backend::Dead);
        let root = SocketAddr::new(cluster.ip(0), 30080);
        let ranks = Job::check(&cluster.hosts, 1, &format!("--root {root} --timeout 1.5")).run();
        assert_fails(&ranks[0], "missing-ranks", "1", &["NodePort"]);
        assert_fails(&ranks[1], "no-answer", "", &["NodePort"]);
    });
}

#[test]
#[ignore = "needs root"]
fn the_root_of_a_unique_id_leaves_a_captured_port_before_the_id_is_out() {
    Cluster::each(2, |cluster| {
        // The range's only port outside the NodePorts is taken first.
        cluster.capture(0, 29999, BOTH_HOOKS, Backend::Dead);
        let config = Config::isolated([("RANKWIRE_TIMEOUT", "20")]);
        let ranged = config.clone().port_range(29999..=30000);
        let id = cluster.hosts[0].run(|| UniqueId::new(&ranged)).unwrap();
        cluster.hosts[1].run(|| Group::init(&config, &id, 0, 1)?.close()).unwrap();
    });
}

struct Echo;

impl Handler for Echo {
    type State = ();

    fn call(&mut self, (): &mut (), call: &mut Call) -> Result<Step, HandlerError> {
        Ok(Step::done(call.take_bytes()))
    }
}

/// Rank 1 calls the proxy of rank 3, on the other host, whose port is captured.
fn call_captured_proxy(
    cluster: &Cluster,
    config: &Config,
    hooks: &[&str],
    backend: Backend,
    moves: bool,
) -> (u16, rankwire::Result<Vec<Error>>) {
    let ranks = cluster.join(2, config);
    let port = ranks[0].listener_of(3).port();
    let _backend = cluster.capture(1, port, hooks, backend);
    if !moves {
        cluster.hosts[1].filter("input", "tcp flags syn / syn,ack drop");
    }
    let service = Service::new(Echo).unwrap().spawn().unwrap();
    ranks[3].run(|group| group.serve_proxy(service.control())).unwrap();
    let reply = ranks[1].run(|group| group.proxy(3)?.call(Request::init(b"qp 7")));
    barrier(&ranks);
    (port, reply.inspect(|it| assert_eq!(it.bytes, b"qp 7")).map(|_| ranks[1].run(Group::findings)))
}

#[test]
#[ignore = "needs root"]
fn a_proxy_call_follows_its_rank_off_a_captured_port() {
    each_capture(|cluster, hooks, backend| {
        let (port, findings) =
            call_captured_proxy(&cluster, &cluster.config(20.0), hooks, backend, true);
        let text = format!("takes port {port}");
        assert_error(&findings.unwrap()[0], Cause::PortHijacked, "3", &[&text, "moved to port"]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_proxy_that_no_port_reaches_is_relayed_to_and_named_with_what_its_listener_sees() {
    Cluster::each(2, |cluster| {
        let config = cluster.config(3.0).port_range(30080..=30089);
        let (port, outcome) =
            call_captured_proxy(&cluster, &config, PREROUTING, Backend::Dead, false);
        let texts = ["relayed", &format!(":{port}"), "NodePort", "is alive"];
        assert_error(&outcome.unwrap()[0], Cause::PortHijacked, "3", &texts);
    });
}
