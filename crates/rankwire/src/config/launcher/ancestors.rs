//! What this process's ancestors show of the launchers that started it.

use std::fs;

use rankwire_socket::sparing_stdio;

use crate::config::Given;

/// How many launchers, daemons and wrapper scripts may stand above a rank.
const MOST_ANCESTORS: usize = 16;

/// How many ancestors in a row were started with all of `variables` as this process has them. The
/// launcher that set them is the next one up.
pub(super) fn generations_with(variables: [&Given; 2]) -> usize {
    let definitions = variables.map(|given| format!("{}={}", given.name(), given.value()));
    let has_all = |&pid: &u32| {
        let environment = read(pid, "environ").unwrap_or_default();
        definitions.iter().all(|wanted| environment.split('\0').any(|it| it == wanted))
    };
    ancestors().take_while(has_all).count()
}

/// The address of the mpiexec that started this process. MPICH names its job in no variable, but
/// every host's proxy has this on its command line.
pub(super) fn hydra_control_port() -> Option<String> {
    let is_proxy = |&pid: &u32| read(pid, "comm").is_some_and(|it| it.trim() == "hydra_pmi_proxy");
    let command = read(ancestors().find(is_proxy)?, "cmdline")?;
    command.split('\0').skip_while(|&word| word != "--control-port").nth(1).map(str::to_owned)
}

fn ancestors() -> impl Iterator<Item = u32> {
    let parent_of = |&pid: &u32| {
        let status = read(pid, "status")?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of).take(MOST_ANCESTORS)
}

fn read(pid: u32, file: &str) -> Option<String> {
    let bytes = sparing_stdio(|| fs::read(format!("/proc/{pid}/{file}"))).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
