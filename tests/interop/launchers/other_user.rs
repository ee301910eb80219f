//! Another user gets into no job and no store, though it knows all that is public of the job.
//!
//! The job's last rank is a script. It first runs the rank's program as another user, with all of
//! the launcher's variables but Open MPI 4's key. That is more than `ps` and `squeue` show, and it
//! leads to the ports that /proc/net shows. Then it runs the same as the owner, who gets in.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use rankwire::store::Store;
use rankwire::{Config, Group};

use super::*;

const FOLDER: &str = "TEST_JOBS_FOLDER";

/// The test's program is opened first, since it may lie where the other user cannot look.
const SCRIPT: &str = r#"
cd "$TEST_JOBS_FOLDER"; export HOME=$PWD/owner
if [ "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}" = 1 ]; then
    until [ -e listening ]; do sleep 0.05; done
    cat /proc/[0-9]*/cmdline >commands 2>/dev/null
    printf %s "$OMPI_MCA_orte_precondition_transports" >launchers-key
    (
        unset OMPI_MCA_orte_precondition_transports
        export HOME=$PWD/other RANKWIRE_TIMEOUT=2
        setpriv --reuid=65534 --regid=65534 --clear-groups /proc/self/fd/9 "$@" 9<"$0"
    ) >other.log 2>&1
    exec "$0" "$@" >owner.log
fi
exec "$0" "$@" >first.log
"#;

/// If this process is a rank, does its part and says how that went.
fn ran_as_rank() -> bool {
    let Some(folder) = env::var_os(FOLDER) else { return false };
    let config = Config::new();
    if config.load().unwrap().launch().unwrap().rank == 0 {
        let store = Store::serve(&config).unwrap();
        let mut joining = Group::ifrom_launcher(&config).unwrap();
        fs::write(Path::new(&folder).join("listening"), "").unwrap();
        joining.wait().unwrap().barrier().unwrap();
        println!("clients: {}", store.add("clients", 0).unwrap());
        store.close(Duration::from_secs(20)).unwrap();
    } else {
        let used = Store::connect(&config).and_then(|store| store.add("clients", 1));
        let joined = Group::from_launcher(&config).and_then(|group| group.barrier());
        let show = |result: rankwire::Result<()>| result.map_or_else(|e| e.cause.name(), |()| "ok");
        println!("store: {}, join: {}", show(used.map(drop)), show(joined));
    }
    true
}

/// `launcher` starts two ranks, and `told` is what the other user gets.
fn assert_keeps_out(launcher: Program, told: &str) {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let read = |name: &str| String::from_utf8_lossy(&fs::read(path(name)).unwrap()).into_owned();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    ["owner", "other"].into_iter().for_each(|home| fs::create_dir(path(home)).unwrap());
    std::os::unix::fs::chown(path("other"), Some(65534), Some(65534)).unwrap();

    let job = launcher.arg("env").arg(format!("{FOLDER}={}", folder.path().display()));
    let job = job.words("RANKWIRE_TIMEOUT=40 sh -c").arg(SCRIPT).arg(env::current_exe().unwrap());
    job.words("--ignored --nocapture --exact")
        .arg(thread::current().name().unwrap())
        .run()
        .assert_ok();

    assert!(read("other.log").contains(told), "{}", read("other.log"));
    assert!(read("owner.log").contains("store: ok, join: ok"), "{}", read("owner.log"));
    assert!(read("first.log").contains("clients: 1"), "{}", read("first.log"));
    let key_file = fs::read_to_string(path("owner/.config/rankwire/key")).unwrap_or_default();
    for secret in [key_file.trim(), &read("launchers-key")] {
        assert!(secret.is_empty() || !read("commands").contains(secret), "`ps` shows the key");
    }
}

const ON_ONE_HOST: &str = "store: refused, join: missing-ranks";
const ACROSS_HOSTS: &str = "store: wrong-job, join: wrong-job";

#[test]
#[ignore = "needs root and Slurm"]
fn under_srun() {
    if ran_as_rank() {
        return;
    }
    let slurm = Slurm::start(&Lab::new().cluster(2));
    assert_keeps_out(slurm.command("srun").words("-N 1 -n 2"), ON_ONE_HOST);
    assert_keeps_out(slurm.command("srun").words("-N 2 -n 2"), ACROSS_HOSTS);
}

#[test]
#[ignore = "needs root and Open MPI"]
fn under_open_mpi() {
    if ran_as_rank() {
        return;
    }
    let hosts = two_hosts();
    for (mpirun, agent) in open_mpis(&hosts[0], 2).into_iter().zip(OPEN_MPI_AGENTS) {
        assert_keeps_out(mpirun.clone(), ON_ONE_HOST);
        let mpirun = mpirun.words(agent).words("/etc/remote-shell -H node0,node1");
        assert_keeps_out(mpirun.words("-x RANKWIRE_ROOT=node0"), ACROSS_HOSTS);
    }
}

#[test]
#[ignore = "needs root and MPICH"]
fn under_mpich() {
    if ran_as_rank() {
        return;
    }
    let hosts = two_hosts();
    let mpiexec = mpich(&hosts[0]).words("-n 2");
    assert_keeps_out(mpiexec.clone(), ON_ONE_HOST);
    let mpiexec =
        mpiexec.words("-launcher ssh -launcher-exec /etc/remote-shell -hosts node0,node1");
    assert_keeps_out(mpiexec.words("-genv RANKWIRE_ROOT node0"), ACROSS_HOSTS);
}
