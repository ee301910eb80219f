//! What `/proc` knows of processes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::sync::LazyLock;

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

/// Where this process's arguments are in its memory. It is empty if `/proc` does not tell.
pub(super) fn command_line() -> Range<usize> {
    fn read() -> Option<Range<usize>> {
        // `fs::read` would start with small reads, since the file reports no size.
        let mut stat = Vec::with_capacity(1024);
        File::open("/proc/self/stat").ok()?.read_to_end(&mut stat).ok()?;
        Some(field(&stat, ARGUMENTS_START)? as usize..field(&stat, ARGUMENTS_END)? as usize)
    }
    static RANGE: LazyLock<Range<usize>> = LazyLock::new(|| read().unwrap_or_default());
    RANGE.clone()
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
