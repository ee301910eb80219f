//! The unpacked Slurm runs a step across hosts of the lab.

use rankwire_tests::Lab;
use rankwire_tests::peers::Slurm;

#[test]
#[ignore = "needs root and Slurm"]
fn srun_places_tasks_on_both_hosts() {
    let slurm = Slurm::start(&Lab::new().cluster(2));
    let step =
        slurm.command("srun").words("-N 2 -n 2 sh -c").arg("echo $SLURM_PROCID $(uname -n)").run();
    let mut lines: Vec<_> = step.assert_ok().stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0 node0", "1 node1"]);
}
