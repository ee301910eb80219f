use super::path;
use crate::{Host, Process, Program};

/// A real Slurm cluster on hosts of a lab, with its controller on the first. It stops when dropped.
pub struct Slurm {
    controller: Host,
    _daemons: Vec<Process>,
}

impl Slurm {
    /// Starts it on hosts that know each other's names, as those of [`Lab::cluster`](crate::Lab::cluster) do.
    /// As on a real cluster, they then have one key file.
    pub fn start(hosts: &[Host]) -> Slurm {
        for host in hosts {
            host.write("/etc/slurm/slurm.conf", configuration(hosts)).sh("mkdir /run/slurmd");
            // A host has no cgroups. This plugin looks for them only when a setting needs one.
            host.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n");
            host.give_key_file();
        }
        let controller = hosts[0].clone();
        // It crashes after a job with `-m arbitrary`, and must leave no core file in the checkout.
        let slurmctld = program("sbin/slurmctld-wlm").words("-D -i").under("prlimit --core=0");
        let mut daemons = vec![slurmctld.on(&controller).spawn()];
        daemons[0].wait_for_line("Running as primary controller");
        let slurmd =
            program("sbin/slurmd-wlm").words("-D -d").arg(path("slurm", "usr/sbin/slurmstepd-wlm"));
        daemons.extend(hosts.iter().map(|host| slurmd.clone().on(host).spawn()));
        for daemon in &daemons[1..] {
            daemon.wait_for_line("started on");
        }
        Slurm { controller, _daemons: daemons }
    }

    /// One of its commands, such as `command("srun").words("-n 4")`, on the controller's host.
    pub fn command(&self, name: &str) -> Program {
        program(&format!("bin/{name}")).on(&self.controller)
    }
}

const PLUGINS: &str = "usr/lib/x86_64-linux-gnu/slurm-wlm";

fn program(file: &str) -> Program {
    Program::new(path("slurm", &format!("usr/{file}")))
        .env("LD_LIBRARY_PATH", path("slurm", PLUGINS))
}

fn configuration(hosts: &[Host]) -> String {
    let nodes = hosts.iter().map(Host::name).collect::<Vec<_>>().join(",");
    format!(
        "ClusterName=lab
         SlurmctldHost={controller}
         PluginDir={plugins}
         AuthType=auth/none
         CredType=cred/none
         ProctrackType=proctrack/linuxproc
         StateSaveLocation=/run/slurmctld
         SlurmdSpoolDir=/run/slurmd
         SlurmdParameters=config_overrides
         NodeName={nodes} CPUs=16
         PartitionName=all Nodes=ALL Default=YES\n",
        controller = hosts[0].name(),
        plugins = path("slurm", PLUGINS).display(),
    )
}
