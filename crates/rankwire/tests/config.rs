//! Settings from every source, with no use of the process's own environment.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic as the test does")]

use std::time::Duration;

use rankwire::config::{Launcher, Meeting, Setting, Source};
use rankwire::iface::Family;
use rankwire::socket::{Credentials, Retry, SocketType};
use rankwire::{Cause, Config, Result, Settings};

/// A config whose environment is these `NAME=value` words.
fn config(words: &str) -> Config {
    Config::isolated(words.split_whitespace().map(|word| word.split_once('=').unwrap()))
}

fn meeting(words: &str, nranks: u32) -> Result<Meeting> {
    config(words).load()?.meeting(nranks)
}

fn with_file(bytes: impl AsRef<[u8]>, words: &str) -> Result<Settings> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(".nccl.conf"), bytes).unwrap();
    config(&format!("HOME={} {words}", folder.path().display())).load()
}

fn value(settings: &Settings, setting: Setting) -> &str {
    settings.given(setting).unwrap().value()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, texts: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.cause, Cause::BadSetting, "{error}");
    assert!(texts.iter().all(|text| error.to_string().contains(text)), "{error}");
}

#[test]
fn code_beats_the_environment_which_beats_the_file() {
    let file = "RANKWIRE_IFNAME=file\nRANKWIRE_TIMEOUT=5\nRANKWIRE_TIMEOUT=6\n";
    let settings = with_file(file, "NCCL_SOCKET_IFNAME=env RANKWIRE_TIMEOUT=").unwrap();
    assert_eq!(value(&settings, Setting::Interfaces), "env");
    assert_eq!(settings.timeout(), Some(Duration::from_secs(5)));
    let source = settings.given(Setting::Timeout).unwrap().source();
    assert!(matches!(source, Source::File { line: 2, .. }));

    let twins = config("GLOO_SOCKET_IFNAME=gloo NCCL_SOCKET_IFNAME=nccl RANKWIRE_IFNAME=ours");
    assert_eq!(value(&twins.load().unwrap(), Setting::Interfaces), "ours");
    assert_eq!(value(&twins.interfaces("code").load().unwrap(), Setting::Interfaces), "code");
}

#[test]
fn nccls_raw_copy_of_a_line_does_not_beat_the_line() {
    let home = tempfile::tempdir().unwrap();
    let file = "NCCL_SOCKET_IFNAME=eth0  # fast\r\nRANKWIRE_TIMEOUT = 120\n";
    std::fs::write(home.path().join(".nccl.conf"), file).unwrap();
    let copies = file.lines().map(|line| line.split_once('=').unwrap());
    let config = Config::isolated(copies.chain([("HOME", home.path().to_str().unwrap())]));
    let settings = config.load().unwrap();
    assert_eq!(value(&settings, Setting::Interfaces), "eth0");
    assert_eq!(settings.timeout(), Some(Duration::from_secs(120)));
}

#[test]
fn an_empty_value_in_code_hides_every_other_source() {
    let home = tempfile::tempdir().unwrap();
    for &setting in Setting::ALL {
        for name in setting.names() {
            std::fs::write(home.path().join(".nccl.conf"), format!("{name}=[file")).unwrap();
            let around = config(&format!("HOME={} {name}=[environment", home.path().display()));
            let mut by_name = around.clone();
            by_name.set(name, "").unwrap();
            for config in [by_name, around.with(setting, "")] {
                let settings = config.load().unwrap();
                assert!(settings.given(setting).is_none() && settings.written_root().is_none());
            }
        }
    }
    let flagged = config("RANKWIRE_TIMEOUT=5").with_flag(Setting::Timeout, "--timeout", "");
    assert_eq!(flagged.load().unwrap().timeout(), Some(Duration::from_secs(5)));
}

#[test]
fn a_named_file_replaces_the_one_at_home() {
    let settings = with_file("RANKWIRE_TIMEOUT=5", "NCCL_CONF_FILE=/dev/null").unwrap();
    assert_eq!(settings.timeout(), Some(Duration::from_secs(600)));
    assert_refused(config("NCCL_CONF_FILE=/dev/zero").load(), &["/dev/zero", "1 MiB"]);
}

#[test]
fn the_ways_of_saving_a_file_all_read_alike() {
    let clean = "NCCL_SOCKET_IFNAME==eth0\nRANKWIRE_TIMEOUT=30\n";
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.to_owned(),
        clean.trim_end().to_owned(),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "  # why\n\n"),
        format!("\u{feff}{clean}"),
        format!("#NCCL_SOCKET_IFNAME=lo\n[net]\nNCCL_DEBUG=INFO\nFOO\n{clean}RANKWIRE_TIMEOUT=x"),
        "  NCCL_SOCKET_IFNAME = =eth0 \n\tRANKWIRE_TIMEOUT\t=\t30".to_owned(),
        "export NCCL_SOCKET_IFNAME=\"=eth0\"\nRANKWIRE_TIMEOUT='30'\nexport RANKWIRE_TIMEOUT"
            .into(),
        "NCCL_SOCKET_IFNAME=“=eth0”\nRANKWIRE_TIMEOUT=30\u{a0}".to_owned(),
    ];
    let latin1 = [b"# caf\xe9\n", clean.as_bytes()].concat();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
        let settings = with_file(&bytes, "").unwrap();
        let read = (value(&settings, Setting::Interfaces), settings.timeout().unwrap().as_secs());
        assert_eq!(read, ("=eth0", 30), "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_fault_in_a_file_is_reported_with_its_line() {
    assert_refused(with_file("\nRANKWIRE_TIMEOUT=soon", ""), &[".nccl.conf:2", "\"soon\""]);
    assert_refused(with_file("NCCL_SOCKET_IFNAME eth0", ""), &[".nccl.conf:1", "no ="]);
    assert_refused(with_file("RANKWIRE_KEY=x", ""), &[".nccl.conf:1", "is RANKWIRE_JOB_KEY"]);
}

#[test]
fn a_misspelt_name_is_refused_and_a_foreign_one_is_not() {
    assert_refused(config("RANKWIRE_TIMEOTU=1").load(), &["is RANKWIRE_TIMEOUT"]);
    assert_refused(config("RANKWIRE_SOCKET_IFNAME=eth0").load(), &["is RANKWIRE_IFNAME"]);
    assert_refused(config("RANKWIRE_TORHC=1").load(), &["is RANKWIRE_TORCH"]);
    assert_refused(with_file("RANKWIRE_TORCH=1", ""), &["only in the environment"]);
    config("RANKWIRE_PORT=tcp://10.0.0.1:80 RANKWIRE_SERVICE_HOST=x RANKWIRE_LIB=y RANKWIRE_TORCH=1 RANKWIRE_TORCH_AGENTS=z")
        .load()
        .unwrap();
}

#[test]
fn values_are_typed() {
    let settings = config(
        "NCCL_SOCKET_FAMILY=AF_INET6 NCCL_SOCKET_RCVBUF=0x1000 NCCL_SOCKET_SNDBUF=-1 \
         RANKWIRE_TIMEOUT=None RANKWIRE_LINK_TIMEOUT=1.5m RANKWIRE_PORT_RANGE=40000:40999 \
         RANKWIRE_ENCRYPT=true NCCL_SOCKET_RETRY_CNT=3",
    );
    let settings = settings.load().unwrap();
    assert_eq!(settings.family(), Some(Family::V6));
    let options = settings.dial_options(Credentials::magic_only(1), SocketType::PROXY);
    assert_eq!((options.tuning.receive_buffer, options.tuning.send_buffer), (Some(4096), None));
    assert_eq!(options.retry, Retry::Counted { count: 3, sleep: Duration::from_millis(100) });
    assert_eq!(
        (settings.timeout(), settings.link_timeout()),
        (None, Some(Duration::from_secs(90)))
    );
    assert_eq!((settings.port_range(), settings.encrypt()), (Some(40000..=40999), true));
}

#[test]
fn a_bad_value_is_quoted_with_its_source() {
    for word in [
        "RANKWIRE_TIMEOUT=0",
        "RANKWIRE_TIMEOUT=-1",
        "RANKWIRE_TIMEOUT=nan",
        "RANKWIRE_TIMEOUT=1,5",
        "RANKWIRE_PORT_RANGE=9-1",
        "RANKWIRE_PORT_RANGE=1-70000",
        "RANKWIRE_ENCRYPT=2",
        "RANKWIRE_ADVERTISE=127.0.0.1",
        "RANKWIRE_ADVERTISE=192.0.2.1:80",
        "NCCL_COMM_ID=192.0.2.300:1",
        "NCCL_SOCKET_FAMILY=AF_UNIX",
        "NCCL_SOCKET_RCVBUF=4294967296",
        "NCCL_SOCKET_RETRY_CNT=010",
        "NCCL_SOCKET_IFNAME=^",
    ] {
        let (name, value) = word.split_once('=').unwrap();
        assert_refused(
            config(word).load(),
            &[&format!("{name}=\"{value}\" (from the environment)")],
        );
        assert_refused(Config::new().set(name, value), &[name, "code"]);
    }
}

#[test]
fn a_key_is_never_shown() {
    let mut config = config("RANKWIRE_JOB_KEY=hunter2 NCCL_TLS_PSK=hunter2 RANKWIRE_ROOT=n:1");
    let settings = config.load().unwrap();
    let variables: Vec<_> = settings.variables().map(|given| given.value()).collect();
    let misspelt = config.set("RANKWIRE_JOB_KAY", "hunter2");
    let agreed = config.clone().must_agree_on_variable("RANKWIRE_JOB_KEY").load().unwrap_err();
    let config = config.job_key("hunter2");
    let shown =
        format!("{:?}", (&config, &settings, settings.meeting(2), variables, misspelt, agreed));
    assert!(shown.contains("RANKWIRE_JOB_KEY") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn agreed_settings_come_from_code_or_variables() {
    let config = config("NCCL_ALGO=Ring").must_agree("dtype", "bf16");
    let config = config.must_agree_on_variable("NCCL_PROTO").must_agree_on_variable("NCCL_ALGO");
    let expected = [("NCCL_ALGO", "Ring"), ("NCCL_PROTO", "(unset)"), ("dtype", "bf16")];
    assert_eq!(config.load().unwrap().agreed(), expected.map(|(n, v)| (n.into(), v.into())));
}

const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=gpu[01-02] \
                    SLURM_JOB_ID=77 SLURM_STEP_ID=0";
const HYDRA: &str = "PMI_RANK=2 PMI_SIZE=8 MPI_LOCALNRANKS=4";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4";
const TORCH: &str =
    "RANK=0 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=2001:db8::1 MASTER_PORT=29500";

const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none";

#[test]
fn the_real_launcher_gives_the_rank() {
    let container = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost";
    let one_task = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=gpu01";
    let one_process = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1";
    for (words, launcher, rank) in [
        (SRUN.into(), Launcher::Slurm, 3),
        (format!("{SRUN} {HYDRA}"), Launcher::Hydra, 2),
        (format!("{SRUN} {OPEN_MPI}"), Launcher::OpenMpi, 1),
        (format!("{SRUN} {TORCH}"), Launcher::Torch, 0),
        (format!("{one_task} {TORCH}"), Launcher::Torch, 0),
        (format!("{one_process} {TORCH}"), Launcher::Torch, 0),
        (format!("{OPEN_MPI} {TORCH} {TORCHRUN}"), Launcher::Torch, 0),
        (format!("{container} {SRUN}"), Launcher::Slurm, 3),
        (format!("{container} {HYDRA}"), Launcher::Hydra, 2),
        (format!("{container} {OPEN_MPI} {SRUN}"), Launcher::OpenMpi, 1),
        (format!("RANK=1 WORLD_SIZE=8 {OPEN_MPI}"), Launcher::Torch, 1),
    ] {
        let launch = config(&words).load().unwrap().launch().unwrap();
        let expected = (launcher, rank, Some(false));
        assert_eq!((launch.launcher, launch.rank, launch.one_host), expected, "{words}");
    }
    let launch = |words| config(words).load().unwrap().launch();
    assert_refused(launch("SLURM_PROCID=0 SLURM_JOB_ID=77"), &["SLURM_STEP_NUM_TASKS is not"]);
    assert_refused(launch("RANK=4 WORLD_SIZE=4"), &["RANK=\"4\"", "less than WORLD_SIZE"]);
}

#[test]
fn launchers_that_disagree_with_nothing_to_choose_by_are_both_named() {
    for (words, names) in [
        (format!("RANK=0 WORLD_SIZE=2 {OPEN_MPI}"), [" WORLD_SIZE=2", "SIZE=8 from mpirun"]),
        (format!("RANK=0 WORLD_SIZE=16 {HYDRA}"), [" WORLD_SIZE=16", "SIZE=8 from mpiexec"]),
        (format!("RANK=0 WORLD_SIZE=4 {SRUN}"), [" RANK=0", "SLURM_PROCID=3"]),
        (format!("RANK=0 WORLD_SIZE=1 {TORCHRUN} {OPEN_MPI}"), ["from torchrun", "from mpirun"]),
        (format!("PMI_RANK=0 PMI_SIZE=1 {SRUN}"), ["from mpiexec", "from srun"]),
    ] {
        assert_refused(config(&words).load().unwrap().launch(), &names);
    }
}

#[test]
fn the_key_has_the_identity_that_all_ranks_share() {
    let home = tempfile::tempdir().unwrap();
    let key = |words: String, nranks| {
        meeting(&format!("{words} HOME={}", home.path().display()), nranks).unwrap().key
    };
    let step = key(SRUN.into(), 4);
    assert_eq!(step, key(format!("{SRUN} SLURM_RESTART_COUNT=0"), 4));
    assert_ne!(step, key(format!("{SRUN} SLURM_RESTART_COUNT=1"), 4));
    assert_ne!(step, key(SRUN.replace("STEP_ID=0", "STEP_ID=1"), 4));

    // A step with fewer tasks than the job has ranks may be one of several.
    let in_job = key(format!("{SRUN} {TORCH}"), 8);
    assert_eq!(in_job, key(format!("{} {TORCH}", SRUN.replace("STEP_ID=0", "STEP_ID=1")), 8));
    assert_ne!(in_job, key(format!("{} {TORCH}", SRUN.replace("=77", "=78")), 8));

    assert_ne!(in_job, key(format!("{SRUN} {}", TORCH.replace("29500", "29501")), 8));

    let named = key(format!("{SRUN} {TORCH} TORCHELASTIC_RUN_ID=a"), 8);
    let unnamed = key(format!("{SRUN} {TORCH} {TORCHRUN}"), 8);
    assert_ne!(named, unnamed);
    // A batch script may run one node's torchrun itself, and the others by srun.
    assert_eq!(unnamed, key(format!("{TORCH} {TORCHRUN}"), 8));
    assert_eq!(
        named,
        key(format!("{TORCH} TORCHELASTIC_RUN_ID=a TORCHELASTIC_RESTART_COUNT=2"), 8)
    );
}

#[test]
fn the_first_task_starts_the_root_only_of_the_whole_step() {
    let words =
        format!("{SRUN} SLURM_NODEID=0 SLURM_LOCALID=0 MASTER_ADDR=gpu01 RANKWIRE_JOB_KEY=k");
    let starts =
        |words: &str, nranks| meeting(words, nranks).unwrap().root.unwrap().is_started_by(1);
    assert!(starts(&words, 4));
    assert!(!starts(&words, 2));
    assert!(!starts(&words.replace("ADDR=gpu01", "ADDR=gpu02"), 4));
    assert!(!starts(&format!("{words} RANKWIRE_ROOT=gpu01"), 4));
}

#[test]
fn ranks_share_their_first_port_whatever_their_keys() {
    let home = tempfile::tempdir().unwrap();
    let keys = ["RANKWIRE_JOB_KEY=a".into(), format!("HOME={}", home.path().display())];
    let mpirun = format!("{OPEN_MPI} PMIX_NAMESPACE=j@1 RANKWIRE_ROOT=node0");
    for (words, nranks) in [(SRUN, 4), (TORCH, 8), (&mpirun, 8)] {
        let ports = |key| meeting(&format!("{words} {key}"), nranks).unwrap().root.unwrap().ports;
        let [given, by_file] = keys.each_ref().map(ports);
        assert_eq!(given[0], by_file[0], "{words}");
    }
}

#[test]
fn a_port_is_used_as_written_or_else_derived() {
    let root = |words: &str, nranks| {
        meeting(&format!("{words} RANKWIRE_JOB_KEY=k"), nranks).unwrap().root.unwrap()
    };
    assert_eq!(root(&format!("{SRUN} NCCL_COMM_ID=node0:31000"), 4).ports, [31000]);
    // `srun --mpi=pmi2` sets PMI's variables too.
    for more in ["", "PMI_RANK=3 PMI_SIZE=4", "MASTER_ADDR=localhost"] {
        let words = format!("{SRUN} {more}");
        assert_eq!(root(&words, 4).target.to_string(), "gpu01");
    }
    let torch = format!("{TORCH} {SRUN}");
    let ports = root(&torch, 8).ports;
    assert!(ports.len() == 4 && ports.iter().all(|port| (1024..30000).contains(port)));
    assert_ne!(ports, root(&torch.replace("29500", "29501"), 8).ports);
    for low in [29499, 29500] {
        let ports = root(&format!("{torch} RANKWIRE_PORT_RANGE={low}-{}", low + 1), 8).ports;
        assert!(ports == [29499] || ports == [29501], "{ports:?}");
    }
}

#[test]
fn a_job_on_one_host_needs_neither_root_nor_key() {
    for words in [TORCH, OPEN_MPI, HYDRA].map(|words| words.replace("=4", "=8")) {
        let meeting = meeting(&words, 8).unwrap();
        assert!(meeting.root.is_none() && meeting.keyless && meeting.advice.is_none());
    }
    let unknown = meeting("RANKWIRE_ROOT=localhost:29500", 2).unwrap();
    assert!(unknown.root.is_none() && unknown.advice.unwrap().contains("means this host"));
}

#[test]
fn two_launches_with_one_standing_key_do_not_meet() {
    let key = |words: &str| meeting(&format!("{words} RANKWIRE_JOB_KEY=k"), 4).unwrap().key;
    for words in [SRUN.into(), SRUN.replace("[01-02]", "01")] {
        assert_ne!(key(&words), key(&words.replace("=77", "=78")));
    }
    // With a root of their own, the ranks may come from several launches.
    let rooted = format!("{SRUN} RANKWIRE_ROOT=head:1");
    assert_eq!(key(&rooted), key(&rooted.replace("=77", "=78")));
}

#[test]
fn with_no_key_any_name_for_this_host_is_the_same_place() {
    let label = |root| meeting(&format!("RANKWIRE_ROOT={root}"), 2).unwrap().label;
    assert_eq!(label("0.0.0.0:7"), label("localhost:7"));
    assert_ne!(label("localhost:8"), label("localhost:7"));
}

#[test]
fn a_job_across_hosts_is_told_the_flag_that_it_lacks() {
    assert_refused(
        meeting(TORCH, 8),
        &["no job key", "HOME is not set", "export RANKWIRE_JOB_KEY"],
    );
    assert_refused(meeting(HYDRA, 8), &["-genv RANKWIRE_ROOT "]);
    // A value on mpirun's command line would show in `ps`.
    let rooted = format!("{OPEN_MPI} RANKWIRE_ROOT=node0");
    assert_refused(meeting(&rooted, 8), &["-x RANKWIRE_JOB_KEY to mpirun"]);
    // The step is that of mpirun's daemons, whose first node is not rank 0's.
    assert_refused(meeting(&format!("{OPEN_MPI} {SRUN}"), 8), &["-x RANKWIRE_ROOT="]);
    assert_refused(meeting("RANKWIRE_ROOT=198.51.100.1:1", 2), &["export RANKWIRE_JOB_KEY"]);
}

#[test]
fn only_a_literal_address_of_this_host_is_bound_exactly() {
    let root = |address| config("").job_key("k").root(address).load()?.meeting(2);
    let bind = |address| root(address).unwrap().root.unwrap().bind().ip.map(|ip| ip.to_string());
    assert_eq!(bind("127.0.0.1:1").as_deref(), Some("127.0.0.1"));
    assert_eq!(["localhost:1", "0.0.0.0:1", "198.51.100.1:1"].map(bind), [None, None, None]);
    assert_eq!(root("0.0.0.0:7").unwrap().root.unwrap().targets()[0].to_string(), "127.0.0.1:7");
}
