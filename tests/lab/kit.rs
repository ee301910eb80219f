//! The kit does what other tests take for granted.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{env, fs, io, thread};

use rankwire_tests::{Host, Job, Lab, Program, Signal, built, wait_until};

fn listen(host: &Host) -> TcpListener {
    host.run(|| TcpListener::bind("[::]:7000")).unwrap()
}

fn dial(host: &Host, address: &str) -> io::Result<TcpStream> {
    // Shorter than the kernel's first retransmit, so a link that is not ready yet shows.
    host.run(|| TcpStream::connect_timeout(&address.parse().unwrap(), Duration::from_millis(500)))
}

fn is_alive(pid: &str) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

const START_DAEMON: &str = "setsid sleep 100 & echo $!";

#[test]
fn a_program_gets_only_the_environment_given() {
    let outcome = Program::new("env").env("A", "1").env("B", "2").without_env("B").run();
    let names: Vec<_> =
        outcome.stdout.lines().map(|line| line.split('=').next().unwrap()).collect();
    assert_eq!(names, ["A", "HOME", "PATH"]);
}

#[test]
fn a_process_can_be_watched_and_signalled() {
    let process =
        Program::new("sh").stdin("ulimit -n; exec sleep 100").under("prlimit --nofile=17").spawn();
    assert_eq!(process.wait_for_line("7"), "17");
    assert!(process.is_running());
    process.signal(Signal::SIGKILL);
    assert_eq!(process.wait().status.signal(), Some(9));
}

#[test]
#[should_panic(expected = "out of time for `sleep 100`")]
fn a_hang_fails_the_test() {
    Program::new("sleep").arg("100").spawn().wait_within(Duration::from_millis(10));
}

#[test]
fn the_command_and_the_c_libraries_are_built() {
    assert!(fs::read(built::command()).unwrap().starts_with(b"\x7fELF"));
    assert!(fs::read(built::shared_library()).unwrap().starts_with(b"\x7fELF"));
    assert!(fs::read(built::static_library()).unwrap().starts_with(b"!<arch>"));
}

#[test]
#[ignore = "needs root"]
fn a_cluster_is_ready_at_once() {
    let (v4, v6) = (Lab::new().cluster(32), Lab::new().cluster_v6(4));
    for (hosts, address) in [(v4, "10.0.0.1:7000"), (v6, "[fd00::1]:7000")] {
        let _listener = listen(&hosts[0]);
        for host in hosts.iter().rev() {
            dial(host, address).unwrap();
        }
        let resolved: Vec<_> = hosts[1].run(|| "node0:7000".to_socket_addrs()).unwrap().collect();
        assert_eq!(resolved, [address.parse::<SocketAddr>().unwrap()]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_has_only_its_own_network_and_files() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a"), lab.host("b"));
    a.add_nic("ib0", &lab.switch(), &["fe80::1/64"]);
    a.add_nic("eno1", &lab.switch(), &["10.1.0.1/24"]).unplug();
    a.add_bridge("docker0", &["172.17.0.1/16"]).write("/etc/only-on-a", "yes");
    assert_eq!(
        a.sh("cd /sys/class/net; echo *; cat ib0/carrier eno1/carrier"),
        "docker0 eno1 ib0 lo\n1\n0\n"
    );
    assert_eq!(a.sh("ip -o address | wc -l"), "5\n");
    assert_eq!(b.sh("ls /sys/class/net; ip route"), "lo\n");
    assert_eq!(a.read("/etc/only-on-a"), "yes");
    assert!(
        !fs::exists("/etc/only-on-a").unwrap() && !b.run(|| fs::exists("/etc/only-on-a")).unwrap()
    );
}

#[test]
#[ignore = "needs root"]
fn a_router_forwards_filters_and_translates() {
    let lab = Lab::new();
    let (a, b, router, left, right) =
        (lab.host("a"), lab.host("b"), lab.router("r"), lab.switch(), lab.switch());
    a.add_nic("eth0", &left, &["10.1.0.1/24", "fd01::1/64"]);
    b.add_nic("eth0", &right, &["10.2.0.1/24", "fd02::1/64"]);
    router.add_nic("left", &left, &["10.1.0.9/24", "fd01::9/64"]);
    router.add_nic("right", &right, &["10.2.0.9/24", "fd02::9/64"]);
    a.route("default via 10.1.0.9").route("default via fd01::9");
    b.route("default via 10.2.0.9").route("default via fd02::9");
    let _listener = listen(&b);
    dial(&a, "[fd02::1]:7000").unwrap();
    router.nat("prerouting", "tcp dport 80 dnat ip to 10.2.0.1:7000");
    dial(&a, "10.1.0.9:80").unwrap();
    router.filter("forward", "tcp dport 7000 reject with tcp reset");
    assert_eq!(dial(&a, "10.2.0.1:7000").unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
#[ignore = "needs root"]
fn a_link_counts_bytes_and_can_be_cut() {
    let hosts = Lab::new().cluster(2);
    let (listener, nic) = (listen(&hosts[0]), hosts[1].nic("eth0"));
    let mut stream = dial(&hosts[1], "10.0.0.1:7000").unwrap();
    stream.write_all(&[0; 10_000]).unwrap();
    listener.accept().unwrap().0.read_exact(&mut [0; 10_000]).unwrap();
    assert!(nic.sent_bytes() > 10_000 && nic.received_bytes() < 2_000);
    nic.cut();
    assert_eq!(dial(&hosts[1], "10.0.0.1:7000").unwrap_err().kind(), ErrorKind::TimedOut);
    nic.restore();
    dial(&hosts[1], "10.0.0.1:7000").unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_job_fills_hosts_in_order() {
    let program =
        |rank, nranks| Program::new("sh").stdin(format!("echo {rank}/{nranks} $(uname -n)"));
    let outcomes = Job::new(&Lab::new().cluster(2), 2, program).run_ok();
    let lines: Vec<_> = outcomes.iter().map(|outcome| outcome.stdout.trim()).collect();
    assert_eq!(lines, ["0/4 node0", "1/4 node0", "2/4 node1", "3/4 node1"]);
}

#[test]
#[ignore = "needs root"]
fn dropping_a_lab_ends_its_daemons_and_no_others() {
    let (dropped, kept) = (Lab::new().host("a"), Lab::new().host("b"));
    let (doomed, spared) = (dropped.sh(START_DAEMON), kept.sh(START_DAEMON));
    assert!(is_alive(doomed.trim()));
    drop(dropped);
    assert!(!is_alive(doomed.trim()) && is_alive(spared.trim()));
}

#[test]
#[ignore = "needs root"]
fn killing_a_test_ends_its_daemons() {
    if env::var_os("BE_KILLED").is_some() {
        let host = Lab::new().host("a");
        print!("daemon {}", host.sh(START_DAEMON));
        return thread::sleep(Duration::from_secs(100));
    }
    let this_test = "kit::killing_a_test_ends_its_daemons --exact --ignored --nocapture";
    let victim =
        Program::new(env::current_exe().unwrap()).words(this_test).env("BE_KILLED", "1").spawn();
    let line = victim.wait_for_line("daemon ");
    let daemon = line.rsplit(' ').next().unwrap();
    assert!(is_alive(daemon));
    victim.signal(Signal::SIGKILL);
    wait_until("the daemon is gone", || !is_alive(daemon));
}

#[test]
#[ignore = "needs root"]
fn the_thread_that_makes_a_lab_has_no_network() {
    let _lab = Lab::new();
    let interfaces = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let names: Vec<_> = interfaces.lines().filter_map(|line| line.split_once(':')).collect();
    assert_eq!(names.iter().map(|(name, _)| name.trim()).collect::<Vec<_>>(), ["lo"]);
}

#[test]
fn a_program_is_started_with_none_of_the_tests_descriptors() {
    // Unlike the standard library's, these would outlast an exec.
    let _inheritable = nix::unistd::pipe().unwrap();
    let listing = Program::new("sh").arg("-c").arg("ls /proc/$$/fd; exit").run();
    assert_eq!(listing.assert_ok().stdout, "0\n1\n2\n");
}
