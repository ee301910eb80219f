use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::{fmt, fs};

use super::namespaces::{Namespaces, on_new_thread};
use super::nic::{self, Nic, Port, Switch};
use super::reaper::Reaper;
use crate::Program;

pub(super) const LOCALHOST: &str = "127.0.0.1 localhost\n::1 localhost\n";

/// A machine of the lab, with its own network, name, `/etc`, `/run` and `/dev/shm`. Clones are the same host.
#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    name: String,
    namespaces: Namespaces,
    ports: Mutex<HashMap<String, Port>>,
    reaper: Arc<Reaper>,
}

/// Running things.
impl Host {
    /// Calls `work` on a thread inside this host, and waits. Sockets and threads made there stay inside.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_new_thread(|| {
            self.enter();
            work()
        })
    }

    /// As [`Host::run`], without waiting.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let host = self.clone();
        thread::spawn(move || {
            host.enter();
            work()
        })
    }

    /// A program to run on this host.
    pub fn program(&self, path: impl AsRef<OsStr>) -> Program {
        Program::new(path).on(self)
    }

    /// [`rankwire`](crate::rankwire) on this host.
    pub fn rankwire(&self, words: &str) -> Program {
        crate::rankwire(words).on(self)
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.program("sh").args(["-ec", script]).run().assert_ok().stdout.clone()
    }

    /// A path by which another process can `setns` into this host's network.
    pub fn network_namespace(&self) -> PathBuf {
        self.0.namespaces.network_path()
    }

    fn enter(&self) {
        self.0.reaper.adopt_thread();
        self.0.namespaces.enter();
    }
}

/// Setting it up.
impl Host {
    pub(super) fn new(reaper: &Arc<Reaper>, name: &str) -> Host {
        let namespaces = Namespaces::new();
        let host = Host(Arc::new(Inner {
            name: name.into(),
            namespaces,
            ports: Mutex::default(),
            reaper: reaper.clone(),
        }));
        host.run(|| nix::unistd::sethostname(name)).expect("the host name is valid");
        host.write("/etc/hosts", LOCALHOST).write("/etc/resolv.conf", "nameserver 127.0.0.1\n");
        host.write("/etc/nccl.conf", "");
        // New namespaces inherit the machine's filter, and new IPv6 addresses would take 2 s to become usable.
        host.sysctl("net.ipv4.conf.all.rp_filter", "0")
            .sysctl("net.ipv4.conf.default.rp_filter", "0");
        host.sysctl("net.ipv6.conf.default.accept_dad", "0").ip("link set lo up");
        host
    }

    /// Its host name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Adds a NIC, plugged in and running, with addresses such as `10.0.0.1/24`, `fd00::1/64` or `fe80::1/64`.
    ///
    /// It has no others, except that IPv6 needs a link-local address and gets one if none is given.
    #[track_caller]
    pub fn add_nic(&self, name: &str, switch: &Switch, addresses: &[&str]) -> Nic {
        let port = switch.connect(self, name, addresses);
        self.ports().insert(name.into(), port);
        let nic = self.nic(name);
        nic.restore();
        nic
    }

    /// A NIC that was added before.
    #[track_caller]
    pub fn nic(&self, name: &str) -> Nic {
        let port = self.ports().get(name).cloned();
        Nic::new(self, name, port.unwrap_or_else(|| panic!("{self:?} has no NIC {name}")))
    }

    /// Adds a bridge that leads nowhere, as container runtimes do.
    #[track_caller]
    pub fn add_bridge(&self, name: &str, addresses: &[&str]) -> &Host {
        self.ip(&format!("link add name {name} type bridge\n{}", nic::bring_up(name, addresses)))
    }

    /// Adds a route, such as `default via 10.0.0.254` or `fd01::/64 via fd00::ff`.
    #[track_caller]
    pub fn route(&self, route: &str) -> &Host {
        self.ip(&format!("route add {route}"))
    }

    /// Runs `ip` commands, one a line, in one process.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> &Host {
        self.program("ip").words("-batch -").stdin(commands).run().assert_ok();
        self
    }

    /// Sets a network sysctl, such as `net.core.somaxconn`. Write it with slashes if a NIC's name has a dot.
    #[track_caller]
    pub fn sysctl(&self, name: &str, value: &str) -> &Host {
        let file = if name.contains('/') { name.to_owned() } else { name.replace('.', "/") };
        assert!(file.starts_with("net/"), "{name} would change the whole machine");
        let written = self.run(|| fs::write(Path::new("/proc/sys").join(file), value));
        written.unwrap_or_else(|error| panic!("cannot set {name}={value} on {self:?}: {error}"));
        self
    }

    /// Adds a firewall rule, such as `filter("input", "tcp dport 29500 drop")`.
    #[track_caller]
    pub fn filter(&self, hook: &str, rule: &str) -> &Host {
        self.add_rule("filter", hook, 0, rule)
    }

    /// Adds a NAT rule, such as `nat("prerouting", "tcp dport 30080 dnat ip to 10.9.9.9")`.
    #[track_caller]
    pub fn nat(&self, hook: &str, rule: &str) -> &Host {
        self.add_rule(
            "nat",
            hook,
            if matches!(hook, "prerouting" | "output") { -100 } else { 100 },
            rule,
        )
    }

    /// Runs an nftables script. `flush ruleset` removes every rule.
    #[track_caller]
    pub fn nft(&self, script: &str) -> &Host {
        self.program("nft").words("-f -").stdin(format!("{script}\n")).run().assert_ok();
        self
    }

    /// Writes a file that only this host sees: under `/etc`, or under `/run`, where `$HOME` is `/run/home`.
    #[track_caller]
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> &Host {
        assert!(
            path.starts_with("/etc/") || path.starts_with("/run/"),
            "{path} is not private to a host"
        );
        let (file, contents) = (Path::new(path), contents.as_ref());
        let written = self.run(|| {
            // It may be a link to somewhere that is not private.
            let _ = fs::remove_file(file);
            file.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(file, contents)
        });
        written.unwrap_or_else(|error| panic!("cannot write {path} on {self:?}: {error}"));
        self
    }

    /// Gives it the key file that every such host has, as if they shared a home.
    #[track_caller]
    pub fn give_key_file(&self) -> &Host {
        const PATH: &str = "/run/home/.config/rankwire/key";
        self.write(PATH, "b71e04c9a35d862f1c9e70d4a8b3f526\n").sh(&format!("chmod 600 {PATH}"));
        self
    }

    /// Reads a file as this host sees it. Its network's counters are under `/proc/thread-self/net`.
    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.run(|| fs::read_to_string(path))
            .unwrap_or_else(|error| panic!("cannot read {path} on {self:?}: {error}"))
    }

    #[track_caller]
    fn add_rule(&self, kind: &str, hook: &str, priority: i32, rule: &str) -> &Host {
        self.nft(&format!(
            "add table inet lab
             add chain inet lab {kind}_{hook} {{ type {kind} hook {hook} priority {priority}; }}
             add rule inet lab {kind}_{hook} {rule}"
        ))
    }

    fn ports(&self) -> MutexGuard<'_, HashMap<String, Port>> {
        self.0.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
