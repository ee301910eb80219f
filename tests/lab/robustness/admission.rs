//! Who may join, what they may learn, and what their words can do.

use std::io::Write;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use rankwire::printable;
use rankwire_tests::{Listening, Program, built, wait_until};

use super::*;

const NOBODY: u32 = 65534;
const FORGERY: &str = "x\x1b[2J\r\nok: forged\u{202e}";

fn hasty(config: Config) -> Config {
    config.timeout(Some(Duration::from_secs(1)))
}

/// Calls `work` on a thread of its own, which alone changes its user.
fn as_nobody<T: Send>(host: &Host, work: impl FnOnce() -> T + Send) -> T {
    host.run(|| {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(NOBODY)).unwrap();
        work()
    })
}

/// `last` joins a job of 2 whose rank 0 has been waiting, once `meanwhile` is over.
fn assert_undisturbed(host: &Host, config: &Config, last: &Host, meanwhile: impl FnOnce()) {
    let mut first = host.run(|| Group::ijoin(config, 0, 2)).unwrap();
    meanwhile();
    let _second = last.run(|| Group::join(config, 1, 2)).unwrap();
    host.run(|| first.wait()).unwrap();
}

#[test]
#[ignore = "needs root"]
fn the_wrong_key_or_none_keeps_a_rank_out_on_this_host_and_on_another() {
    let hosts = Lab::new().cluster(2);
    assert_undisturbed(&hosts[0], &at_root(), &hosts[1], || {
        let errors = on_hosts(&hosts, 2, |number| {
            let key = if number % 2 == 0 { "another job's key" } else { "" };
            Group::join(&hasty(at_root().job_key(key)), 1, 2).unwrap_err()
        });
        assert_says(&errors[0], Cause::WrongJob, ROOT);
        assert_says(&errors[1], Cause::MissingRanks, "RANKWIRE_JOB_KEY");
        assert_says(&errors[2], Cause::WrongJob, ROOT);
        assert_says(&errors[3], Cause::BadSetting, "RANKWIRE_JOB_KEY");
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_joins_with_the_key_and_never_without_one() {
    let host = Lab::new().cluster(1).remove(0);
    let keyless = patient().one_host();
    assert_undisturbed(&host, &keyless, &host, || {
        let error = as_nobody(&host, || Group::join(&hasty(keyless.clone()), 1, 2)).unwrap_err();
        assert_eq!(error.cause, Cause::MissingRanks, "{error}");

        // With no secret the key is no secret either, so the kernel's word must keep it out.
        let key = keyless.load().unwrap().meeting(2).unwrap().key;
        for listener in Strangers::at(&host, ROOT_IP, 2).listeners {
            use rankwire::socket::*;
            let Listening::Name(name) = listener else { panic!("a port, for a job with no key") };
            let options = DialOptions::new(Credentials::keyed(key.clone()), SocketType::BOOTSTRAP);
            let options = DialOptions { wanted: ANY_ID, retry: Retry::Never, ..options };
            let deadline = Deadline::after(Duration::from_secs(30));
            let dial = || Dial::new([Target::unix(name.as_bytes())], &options).connect(&deadline);
            assert_says(&as_nobody(&host, dial).unwrap_err(), Cause::WrongJob, "uid 65534");
        }
    });

    let mut first = host.run(|| Group::ijoin(&at_root(), 0, 2)).unwrap();
    let second = as_nobody(&host, || Group::join(&at_root(), 1, 2)).unwrap();
    assert_eq!((host.run(|| first.wait()).unwrap().host_count(), second.host_count()), (1, 1));
}

#[test]
#[ignore = "needs root"]
fn a_job_goes_round_another_user_who_holds_its_unix_names() {
    let hosts = Lab::new().cluster(1);
    let keyless = patient().one_host();
    let earlier = hosts[0].run(|| Group::ijoin(&keyless, 0, 2)).unwrap();
    let names = Strangers::at(&hosts[0], ROOT_IP, 2).listeners;
    drop(earlier);
    let squat = |listener: &Listening| {
        let Listening::Name(name) = listener else { panic!("a port, for a job with no key") };
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap()
    };
    let _mute: Vec<_> = as_nobody(&hosts[0], || names.iter().map(squat).collect());
    let config = keyless.timeout(Some(Duration::from_secs(10)));
    on_hosts(&hosts, 3, |rank| exchange(&Group::join(&config, rank, 3).unwrap(), 0, 8));
}

#[test]
#[ignore = "needs root"]
fn ranks_of_two_wire_versions_name_both() {
    let hosts = Lab::new().cluster(2);
    let job = check(&hosts, 1, "--timeout 2");
    let newer_root = hosts[0].run(|| TcpListener::bind(ROOT)).unwrap();
    newer_root.set_nonblocking(true).unwrap();
    let (rank, mut answered) = (job.ranks[1].spawn(), Vec::new());
    wait_until("the rank gives up", || {
        if let Ok((mut dialled, _)) = newer_root.accept() {
            _ = dialled.write_all(b"RKW!\x63\0");
            answered.push(dialled);
        }
        !rank.is_running()
    });
    rank.wait().assert_cause("wrong-version").assert_mentions("version 99");
    drop((newer_root, answered));

    let root = job.ranks[0].spawn();
    let strangers = Strangers::at(&hosts[0], ROOT_IP, RANK_ZEROS_LISTENERS);
    let _newer_rank = strangers.call(&Listening::Port(29500), b"rankwire\x01\0\0\0RKW?\x63\0");
    let root = root.wait();
    root.assert_cause("missing-ranks");
    assert!(
        root.stderr.contains("[wrong-version]") && root.stderr.contains("version 99"),
        "{root:?}"
    );
}

#[test]
fn a_unique_id_of_another_wire_version_is_refused_by_name() {
    let config = patient().interfaces("lo");
    let mut bytes = *UniqueId::new(&config).unwrap().as_bytes();
    bytes[1] = 99;
    let error = Group::init(&config, &UniqueId::from_bytes(bytes), 0, 2).unwrap_err();
    assert_says(&error, Cause::WrongVersion, "version 99");
}

#[test]
#[ignore = "needs root"]
fn the_key_is_in_no_output_whatever_goes_wrong() {
    let hosts = Lab::new().cluster(2);
    hosts[1].write("/etc/nccl.conf", format!("RANKWIRE_JOB_KEY={JOB_KEY}\n"));
    let job = check(&hosts, 1, "--timeout 1").env("RANKWIRE_LOG", "trace");
    let odd_rank = |name, value: &str| {
        job.clone().map(|rank, program| if rank == 1 { program.env(name, value) } else { program })
    };
    let jobs = [
        odd_rank("RANKWIRE_ENCRYPT", "1"),
        odd_rank("RANKWIRE_JOB_KEY", &format!("{JOB_KEY}0")),
        odd_rank("RANKWIRE_JOBKEY", JOB_KEY),
        odd_rank("NCCL_IB_DISABLE", "1"),
        odd_rank("RANKWIRE_JOB_KEY", ""),
    ];
    for rank in jobs.iter().flat_map(Job::run) {
        assert!(!format!("{rank:?}").contains(&JOB_KEY[..12]), "{rank:?}");
    }
}

#[test]
fn the_key_is_in_no_debug_output() {
    let config = patient().interfaces("lo").job_key(JOB_KEY);
    let (id, settings) = (UniqueId::new(&config).unwrap(), config.load().unwrap());
    let (meeting, group) = (settings.meeting(1).unwrap(), Group::init(&config, &id, 0, 1).unwrap());
    let credentials = settings.credentials(meeting.key.clone()).unwrap();
    let options = settings.dial_options(credentials, rankwire::SocketType::PROXY);
    let shown = format!("{:?}", (&config, id, &settings, &meeting, &group, options));
    assert!(!shown.contains(&JOB_KEY[..12]), "{shown}");
    for secret in [&meeting.key.as_bytes()[..4], &id.as_bytes()[4..8]] {
        assert!(!shown.contains(format!("{secret:?}").trim_matches(['[', ']'])), "{shown}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_peers_host_name_settings_and_reason_stay_text() {
    fn assert_inert(text: &str) {
        let is_inert = |line: &str| printable(line) == line && !line.starts_with("ok: forged");
        assert!(text.split('\n').all(is_inert), "{text}");
    }

    let hosts = Lab::new().cluster(2);
    hosts[1].run(|| nix::unistd::sethostname(FORGERY)).unwrap();
    let for_people = |rank: usize, nranks| {
        let words = format!("check --root {ROOT} --rank {rank} --nranks {nranks}");
        Program::new(built::command()).words(&words).env("RANKWIRE_LOG", "trace")
    };
    let job = Job::new(&hosts, 1, for_people);
    let differing = job.clone().map(|rank, program| program.env("NCCL_NET", &FORGERY[rank..]));
    for ranks in [job.run_ok(), differing.run()] {
        assert!(format!("{:?}", ranks[0]).contains("ok: forged"));
        ranks.iter().for_each(|rank| assert_inert(&format!("{}{}", rank.stdout, rank.stderr)));
    }

    let errors = on_hosts(&hosts, 1, |rank| {
        let group = Group::join(&at_root(), rank, 2).unwrap();
        if rank == 1 {
            group.abort(FORGERY);
        }
        let aborted = group.barrier().unwrap_err();
        assert_inert(&format!("{0} {0:?} {1:?}", group.party(1).unwrap(), group.links()));
        let config = at_root().must_agree(FORGERY, &FORGERY[rank as usize..]);
        [aborted, Group::join(&config, rank, 2).unwrap_err()]
    });
    assert_says(&errors[0][0], Cause::Aborted, "ok: forged");
    assert_says(&errors[0][1], Cause::SettingsMismatch, "ok: forged");
    errors.as_flattened().iter().for_each(|error| assert_inert(&format!("{error}\n{error:?}")));
}
