//! Launchers' variables as sites really set them, and who gets in by default.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::Duration;
use std::{fs, thread};

use rankwire::store::Store;
use rankwire::{Cause, Config};
use rankwire_tests::{
    Host, JOB_KEY, Job, Lab, Listening, Outcome, Program, Signal, Strangers, wait_until,
};

fn variables(words: &str) -> impl Iterator<Item = (&str, &str)> {
    words.split_whitespace().map(|word| word.split_once('=').unwrap())
}

/// A `check` with these `NAME=value` words in its environment, and no key.
fn launched(host: &Host, words: &str) -> Program {
    let program = host.rankwire("check").env("RANKWIRE_TIMEOUT", "30");
    variables(words).fold(program, |program, (name, value)| program.env(name, value))
}

fn run_all(ranks: impl IntoIterator<Item = Program>) -> Vec<Outcome> {
    Job { ranks: ranks.into_iter().collect() }.run()
}

fn two_hosts_with_one_key() -> Vec<Host> {
    let hosts = Lab::new().cluster(2);
    hosts.iter().for_each(|host| _ = host.give_key_file());
    hosts
}

fn torch(rank: usize, master: &str) -> String {
    format!("RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR={master} MASTER_PORT=29500")
}

/// A task of a step of `tasks` on two nodes.
fn srun(rank: usize, tasks: usize, node: usize, task: usize) -> String {
    format!(
        "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=node[0-1] SLURM_PROCID={rank} \
         SLURM_STEP_NUM_TASKS={tasks} SLURM_NODEID={node} SLURM_LOCALID={task}"
    )
}

#[test]
#[ignore = "needs root"]
fn rank_zero_need_not_be_on_the_steps_first_node() {
    let hosts = two_hosts_with_one_key();
    for master in ["", "MASTER_ADDR=node0", "MASTER_ADDR=localhost"] {
        let ranks = (0..4).map(|rank| {
            let node = 1 - rank / 2;
            launched(&hosts[node], &format!("{} {master}", srun(rank, 4, node, rank % 2)))
        });
        run_all(ranks).iter().for_each(|rank| assert_eq!(rank.assert_ok().json()["hosts"], 2));
    }
}

#[test]
#[ignore = "needs root"]
fn hosts_that_share_no_home_are_told_both_fixes() {
    const PATH: &str = "/run/home/.config/rankwire/key";
    let hosts = Lab::new().cluster(2);
    let rank = |rank: usize| launched(&hosts[rank], &srun(rank, 2, rank, 0));
    let first = rank(0).spawn();
    Strangers::at(&hosts[0], [10, 0, 0, 1], 4);
    let refused = rank(1).env("RANKWIRE_TIMEOUT", "2").run();
    refused.assert_cause("wrong-job").assert_mentions(&format!("copy {PATH}"));
    refused.assert_mentions("export RANKWIRE_JOB_KEY");

    let key = hosts[0].read(PATH);
    hosts[1].run(|| fs::write(PATH, key)).unwrap();
    rank(1).run().assert_ok();
    first.wait().assert_ok();
}

#[test]
#[ignore = "needs root"]
fn ranks_whose_keys_differ_are_told_so_on_two_hosts_and_on_one() {
    let hosts = two_hosts_with_one_key();
    let on_one_host = |rank| torch(rank, "localhost").replace("_SIZE=1", "_SIZE=2");
    for (host, words) in
        [(1, [0, 1].map(|rank| torch(rank, "10.0.0.1"))), (0, [0, 1].map(on_one_host))]
    {
        for second_key in ["RANKWIRE_JOB_KEY=another", ""] {
            let _first = launched(&hosts[0], &words[0]).env("RANKWIRE_JOB_KEY", JOB_KEY).spawn();
            Strangers::at(&hosts[0], [10, 0, 0, 1], 4);
            let words = format!("{} {second_key} RANKWIRE_TIMEOUT=1", words[1]);
            let second = launched(&hosts[host], &words).run();
            second.assert_cause("wrong-job").assert_mentions("RANKWIRE_JOB_KEY");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_master_that_is_loopback_on_every_host_is_named() {
    let hosts = two_hosts_with_one_key();
    for master in ["localhost", "127.0.0.1"] {
        for key in ["", "RANKWIRE_JOB_KEY=k"] {
            let words = |rank| format!("{} {key} RANKWIRE_TIMEOUT=1", torch(rank, master));
            for rank in run_all([0, 1].map(|rank| launched(&hosts[rank], &words(rank)))) {
                rank.assert_mentions("means this host");
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn nccls_retry_count_does_not_cut_the_wait_for_a_root_or_a_store() {
    let hosts = two_hosts_with_one_key();
    let words = |rank| format!("{} NCCL_SOCKET_RETRY_CNT=1 HOME=/run/home", torch(rank, "node0"));
    let config = |rank| Config::isolated(variables(&words(rank)));
    let (early, client) = (launched(&hosts[1], &words(1)).spawn(), config(1));
    let client = hosts[1].spawn(move || Store::connect(&client)?.add("n", 1));
    Strangers::at(&hosts[1], [10, 0, 0, 2], 3);
    // The one retry would come after 100 ms.
    thread::sleep(Duration::from_secs(1));
    let _server = hosts[0].run(|| Store::serve(&config(0))).unwrap();
    launched(&hosts[0], &words(0)).run().assert_ok();
    early.wait().assert_ok();
    assert_eq!(client.join().unwrap(), Ok(1));
}

fn store_config(words: &str) -> Config {
    Config::isolated(variables(&format!("{words} HOME=/run/home RANKWIRE_TIMEOUT=20")))
}

#[test]
#[ignore = "needs root"]
fn a_store_under_srun_is_served_on_the_first_node_to_all() {
    let hosts = two_hosts_with_one_key();
    let config = |node| store_config(&srun(node, 2, node, 0));
    let misplaced = hosts[1].run(|| Store::serve(&config(1))).unwrap_err();
    assert_eq!(misplaced.cause, Cause::BadSetting);
    assert!(misplaced.to_string().contains("SLURM_NODEID is 0"), "{misplaced}");
    let _server = hosts[0].run(|| Store::serve(&config(0))).unwrap();
    assert_eq!(hosts[1].run(|| Store::connect(&config(1))?.add("n", 1)), Ok(1));
}

#[test]
#[ignore = "needs root"]
fn a_store_leaves_nccl_its_port() {
    let hosts = two_hosts_with_one_key();
    let config = store_config("NCCL_COMM_ID=10.0.0.1:29400");
    let _server = hosts[0].run(|| Store::serve(&config)).unwrap();
    let _nccl = hosts[0].run(|| std::net::TcpListener::bind("10.0.0.1:29400")).unwrap();
    assert_eq!(hosts[1].run(|| Store::connect(&config)?.add("n", 1)), Ok(1));
}

#[test]
#[ignore = "needs root"]
fn a_store_at_a_written_port_serves_any_launch_and_any_name_for_its_host() {
    let hosts = two_hosts_with_one_key();
    let server = store_config(&srun(0, 2, 0, 0)).root("0.0.0.0:29400");
    let _server = hosts[0].run(|| Store::serve(&server)).unwrap();
    let add =
        |host: &Host, root| host.run(|| Store::connect(&store_config("").root(root))?.add("n", 1));
    assert_eq!(add(&hosts[1], "node0:29400"), Ok(1));
    assert_eq!(add(&hosts[0], "localhost:29400"), Ok(2));
}

#[test]
#[ignore = "needs root"]
fn a_key_file_that_its_user_cannot_read_is_named() {
    let host = two_hosts_with_one_key().remove(0);
    let error = host.run(|| {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        Store::serve(&store_config("RANKWIRE_ROOT=node0")).unwrap_err()
    });
    assert_eq!(error.cause, Cause::BadSetting);
    assert!(error.to_string().contains("rankwire/key cannot be read"), "{error}");
}

#[test]
#[ignore = "needs root"]
fn a_leader_that_is_stopped_for_long_still_leads_its_host() {
    let hosts = Lab::new().cluster(1);
    let job = Job::check(&hosts, 3, "--root 10.0.0.1:29500 --timeout 100");
    let leader = job.ranks[1].spawn();
    // Its Unix name, its port, its status socket and the host's name.
    Strangers::at(&hosts[0], [10, 0, 0, 1], 4);
    leader.signal(Signal::SIGSTOP);
    let others = [0, 2].map(|rank| job.ranks[rank].spawn());
    // Long enough for their dials to be renewed three times, at 10 s each.
    thread::sleep(Duration::from_secs(33));
    leader.signal(Signal::SIGCONT);
    for rank in others.into_iter().chain([leader]) {
        assert_eq!(rank.wait().assert_ok().json()["hosts"], 1);
    }
}

#[test]
#[ignore = "needs root"]
fn a_leader_that_hangs_up_before_and_after_a_stop_is_not_taken_for_a_stranger() {
    let hosts = Lab::new().cluster(1);
    let rank = Job::check(&hosts, 2, "--root 10.0.0.1:29500 --timeout 100").ranks.remove(1);
    let listeners = |count| Strangers::at(&hosts[0], [10, 0, 0, 1], count).listeners;
    let earlier = rank.spawn();
    let names = listeners(4);
    earlier.signal(Signal::SIGKILL);
    earlier.wait();

    // The test stands in for the leader. The next rank dials only the host's name among these.
    let hold = |listening: &Listening| {
        let Listening::Name(name) = listening else { return None };
        let holder =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        holder.set_nonblocking(true).unwrap();
        Some((listening.clone(), holder))
    };
    let holders: Vec<_> = hosts[0].run(|| names.iter().filter_map(hold).collect());
    let next_call = || {
        let mut call = None;
        wait_until("the rank dials its leader", || {
            call = holders.iter().find_map(|(name, it)| Some((name.clone(), it.accept().ok()?)));
            call.is_some()
        });
        call.unwrap()
    };
    let _rank = rank.spawn();
    drop(next_call());
    let (host_name, unanswered) = next_call();
    thread::sleep(Duration::from_secs(3));
    drop((holders, unanswered));
    assert!(listeners(4).contains(&host_name), "the rank has moved to another name");
}

#[test]
#[ignore = "needs root"]
fn a_rank_leaves_master_port_to_pytorch() {
    let host = Lab::new().cluster(1).remove(0);
    host.sysctl("net.ipv4.ip_local_port_range", "40000 40003");
    for range in ["", "RANKWIRE_PORT_RANGE=40000-40003"] {
        for port in 40000..=40003 {
            let words = format!("MASTER_PORT={port} RANKWIRE_JOB_KEY=k {range}");
            let config = store_config(&words).root("10.0.0.2:29400");
            let _rank = host.run(|| rankwire::Group::ijoin(&config, 1, 2)).unwrap();
            let listeners = Strangers::at(&host, [10, 0, 0, 1], 3).listeners;
            assert!(!listeners.contains(&Listening::Port(port)), "{listeners:?}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_key_file_is_strong_enough_to_encrypt() {
    let hosts = two_hosts_with_one_key();
    let words = |rank| format!("{} RANKWIRE_ENCRYPT=1 RANKWIRE_LOG=info", torch(rank, "node0"));
    for rank in run_all([0, 1].map(|rank| launched(&hosts[rank], &words(rank)))) {
        assert!(rank.assert_ok().stderr.contains(", encrypted"), "{rank:?}");
    }
}
