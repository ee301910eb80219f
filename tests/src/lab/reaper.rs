use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, setns};

use super::namespaces::{on_new_thread, own, unshare};
use crate::sys::{path_of, without_descriptors};

/// Waits for a line or the end of its input, then kills all others in its IPC namespace. It goes
/// round again for whatever forked meanwhile.
const SCRIPT: &str = r#"
read -r _
while [ "$again" != no ]; do
  again=no
  for process in /proc/[0-9]*; do
    [ "$process" != /proc/$$ ] && [ "$process/ns/ipc" -ef /proc/$$/ns/ipc ] && kill -KILL "${process#/proc/}" && again=yes
  done
done"#;

/// A process that outlives the test just long enough to kill what the test started in the lab.
///
/// A lab's processes are known by the IPC namespace that they share: unlike a process group,
/// launchers and daemons do not leave it.
pub(super) struct Reaper {
    shell: Child,
    alarm: PipeWriter,
    ipc: File,
}

impl Reaper {
    pub(super) fn start() -> Reaper {
        on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWIPC);
            let (input, alarm) = io::pipe().expect("a pipe opens");
            let shell = without_descriptors(|| {
                Command::new("/bin/sh")
                    .args(["-c", SCRIPT])
                    .env_clear()
                    .stdin(File::open(path_of(&input))?)
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    // Out of reach of a Ctrl-C that ends the test.
                    .process_group(0)
                    .spawn()
            });
            Reaper { shell: shell.expect("sh starts"), alarm, ipc: own("ipc") }
        })
    }

    /// Puts whatever the calling thread starts from now on in this reaper's care.
    pub(super) fn adopt_thread(&self) {
        setns(&self.ipc, CloneFlags::CLONE_NEWIPC).expect("a thread can enter the lab");
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // A line, because a forked child may be keeping the pipe open.
        let _ = self.alarm.write_all(b"\n");
        let _ = self.shell.wait();
    }
}
