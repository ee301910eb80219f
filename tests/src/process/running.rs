use std::fs::{self, File};
use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use super::{Outcome, Program};
use crate::TIME_LIMIT;
use crate::sys::{path_of, without_descriptors};
use crate::wait::holds_in_time;

/// A program that was started. Dropping it kills it.
pub struct Process {
    program: Program,
    child: Child,
    _idle_stdin: Option<PipeWriter>,
    stdout: MemoryFile,
    stderr: MemoryFile,
    started: Instant,
    ended: Receiver<Instant>,
}

impl Process {
    #[track_caller]
    pub(super) fn start(program: &Program) -> Process {
        let (stdin, idle_stdin): (OwnedFd, _) = match &program.stdin {
            Some(input) => (MemoryFile::new(input).0.into(), None),
            None => io::pipe().map(|(from, to)| (from.into(), Some(to))).expect("a pipe opens"),
        };
        let (stdout, stderr) = (MemoryFile::new(b""), MemoryFile::new(b""));
        crate::sys::stop_ignoring_terminal_signals();
        let spawn = || {
            without_descriptors(|| {
                let mut command = program.command()?;
                command.stdin(File::open(path_of(&stdin))?);
                command.stdout(stdout.appender()).stderr(stderr.appender()).spawn()
            })
        };
        let started = Instant::now();
        let child = program.host.as_ref().map_or_else(spawn, |host| host.run(spawn));
        let child = child.unwrap_or_else(|error| panic!("cannot start {program}: {error}"));
        let (note_end, ended) = mpsc::channel();
        let process = Process {
            program: program.clone(),
            child,
            _idle_stdin: idle_stdin,
            stdout,
            stderr,
            started,
            ended,
        };
        let pid = process.id();
        thread::spawn(move || {
            // Leaves it unreaped, so that its number cannot pass to a process that we might then signal.
            while waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)
                == Err(Errno::EINTR)
            {}
            note_end.send(Instant::now())
        });
        process
    }

    /// Its process id, which is the same inside the lab.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Whether it has yet to end.
    pub fn is_running(&self) -> bool {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
        waitid(Id::Pid(self.id()), flags).is_ok_and(|status| status.pid().is_none())
    }

    /// Sends it a signal, such as `SIGKILL`, `SIGSTOP` or `SIGCONT`.
    pub fn signal(&self, signal: Signal) {
        kill(self.id(), signal).expect("an unreaped child can be signalled");
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// What it has logged so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits for a whole line that holds `text`, on stdout or stderr, and returns it.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        let find = |output: String| {
            let line = output
                .split_inclusive('\n')
                .find(|line| line.ends_with('\n') && line.contains(text));
            line.map(|line| line.trim_end().to_owned())
        };
        let line = || find(self.stdout()).or_else(|| find(self.stderr()));
        holds_in_time(|| line().is_some() || !self.is_running());
        let Some(line) = line() else {
            panic!("no line with {text:?} from {}", self.output_so_far())
        };
        line
    }

    /// Waits for its end, within [`TIME_LIMIT`].
    #[track_caller]
    pub fn wait(self) -> Outcome {
        self.wait_within(TIME_LIMIT)
    }

    /// Waits for its end. Past `limit`, kills it and panics with what it printed.
    #[track_caller]
    pub fn wait_within(mut self, limit: Duration) -> Outcome {
        let Ok(ended) = self.ended.recv_timeout(limit) else {
            panic!("out of time for {}", self.output_so_far())
        };
        Outcome {
            program: self.program.to_string(),
            pid: self.pid(),
            status: self.child.wait().expect("a child can be reaped"),
            stdout: self.stdout(),
            stderr: self.stderr(),
            elapsed: ended - self.started,
            ended,
        }
    }

    fn output_so_far(&self) -> String {
        format!("{}\n--- stdout\n{}--- stderr\n{}", self.program, self.stdout(), self.stderr())
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.pid().cast_signed())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Unlike a pipe it never fills, so hundreds of processes need nobody to read along.
struct MemoryFile(File);

impl MemoryFile {
    fn new(contents: &[u8]) -> MemoryFile {
        let file = MemoryFile(
            memfd_create("stdio", MFdFlags::MFD_CLOEXEC).expect("a descriptor is free").into(),
        );
        fs::write(path_of(&file.0), contents).expect("a memory file is writable");
        file
    }

    fn appender(&self) -> File {
        File::options().append(true).open(path_of(&self.0)).expect("a memory file opens")
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&fs::read(path_of(&self.0)).expect("a memory file is readable"))
            .into_owned()
    }
}
