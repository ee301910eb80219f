//! What `/proc` knows of processes.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Fields of `/proc/PID/stat`, numbered as in proc(5).
const STATE: usize = 3;
const PARENT: usize = 4;
const ARGUMENTS_START: usize = 48;
const ARGUMENTS_END: usize = 49;

/// Sends `signal` to every process below `ancestor`, whatever its group or session.
pub(super) fn signal_descendants(ancestor: Pid, signal: Signal) {
    let mut children = children_by_parent();
    let mut pending = children.remove(&ancestor).unwrap_or_default();
    while let Some(pid) = pending.pop() {
        // It may have ended since.
        let _ = kill(pid, signal);
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
}

/// Gives this process another name and command line, so that `pkill -f rankwire` passes it by.
pub(super) fn rename(name: &CStr) {
    let overwrite_arguments = || {
        let stat = fs::read("/proc/self/stat").ok()?;
        let (start, end) = (field(&stat, ARGUMENTS_START)?, field(&stat, ARGUMENTS_END)?);
        let mut title = name.to_bytes().to_vec();
        title.resize(end.checked_sub(start + 1)? as usize, 0);
        File::options().write(true).open("/proc/self/mem").ok()?.write_all_at(&title, start).ok()
    };
    // Where a sandbox forbids either, the old name does little harm.
    let _ = (nix::sys::prctl::set_name(name), overwrite_arguments());
}

fn children_by_parent() -> BTreeMap<Pid, Vec<Pid>> {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    // The numbers in another pid namespace's /proc would name the wrong processes.
    if !fs::read_link("/proc/self").is_ok_and(|own| own == *std::process::id().to_string()) {
        return children;
    }
    let family = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let parent = field(&fs::read(entry.path().join("stat")).ok()?, PARENT)?;
        Some((Pid::from_raw(parent.try_into().ok()?), Pid::from_raw(pid)))
    };
    for (parent, child) in fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(family)
    {
        children.entry(parent).or_default().push(child);
    }
    children
}

/// The process's name comes before the state, in brackets, and may hold anything.
fn field(stat: &[u8], number: usize) -> Option<u64> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(number - STATE)?.parse().ok()
}
