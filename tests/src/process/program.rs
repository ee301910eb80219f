use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fmt, io};

use super::{Outcome, Process};
use crate::{Host, built};

/// The freshly built command with these words and `--json`, such as `rankwire("check --local 3")`.
///
/// For its output to people, use `Program::new(built::command())`.
pub fn rankwire(words: &str) -> Program {
    Program::new(built::command()).words(words).arg("--json")
}

/// A program to run. Its environment holds only the system's `PATH`, a `HOME` and what is added here.
#[derive(Clone)]
#[must_use = "a program does nothing until it is run or spawned"]
pub struct Program {
    path: OsString,
    args: Vec<OsString>,
    env: BTreeMap<String, OsString>,
    pub(super) stdin: Option<Vec<u8>>,
    pub(super) host: Option<Host>,
}

impl Program {
    /// A program on this machine, outside any lab.
    pub fn new(path: impl AsRef<OsStr>) -> Program {
        Program {
            path: path.as_ref().into(),
            args: Vec::new(),
            env: BTreeMap::new(),
            stdin: Some(Vec::new()),
            host: None,
        }
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("HOME", "/run/home")
    }

    /// Runs it on a host of a lab.
    pub fn on(mut self, host: &Host) -> Program {
        self.host = Some(host.clone());
        self
    }

    /// Adds one argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Program {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Program {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Adds the arguments that spaces part in `words`.
    pub fn words(self, words: &str) -> Program {
        self.args(words.split_whitespace())
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Program {
        self.env.insert(name.into(), value.as_ref().into());
        self
    }

    /// Unsets an environment variable.
    pub fn without_env(mut self, name: &str) -> Program {
        self.env.remove(name);
        self
    }

    /// Gives it this to read.
    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Program {
        self.stdin = Some(input.into());
        self
    }

    /// Gives it an input that stays empty and open, as a terminal's does.
    pub fn idle_stdin(mut self) -> Program {
        self.stdin = None;
        self
    }

    /// Runs it through another program, such as `prlimit --nofile=16` or `valgrind -q`.
    pub fn under(mut self, words: &str) -> Program {
        self.args.splice(..0, words.split_whitespace().map(OsString::from).chain([self.path]));
        self.path = self.args.remove(0);
        self
    }

    /// Starts it.
    #[track_caller]
    pub fn spawn(&self) -> Process {
        Process::start(self)
    }

    /// Runs it to its end, within [`TIME_LIMIT`](crate::TIME_LIMIT).
    #[track_caller]
    pub fn run(&self) -> Outcome {
        self.spawn().wait()
    }

    /// It has the program's full path, without which the standard library would fork to find it.
    pub(super) fn command(&self) -> io::Result<Command> {
        let path = if self.path.as_encoded_bytes().contains(&b'/') {
            Some(self.path.clone().into())
        } else {
            let folders = self.env.get("PATH").into_iter().flat_map(env::split_paths);
            folders.map(|folder| folder.join(&self.path)).find(|path| path.is_file())
        };
        let mut command = Command::new(path.ok_or(io::ErrorKind::NotFound)?);
        command.arg0(&self.path).args(&self.args).env_clear().envs(&self.env);
        Ok(command)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}", self.path.display())?;
        self.args.iter().try_for_each(|arg| write!(f, " {}", arg.display()))?;
        f.write_str("`")?;
        self.host.iter().try_for_each(|host| write!(f, " on {host:?}"))
    }
}
