use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::{env, panic, process, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns};

/// The network, host name and mounts of one host.
pub(super) struct Namespaces {
    net: File,
    uts: File,
    mnt: File,
}

impl Namespaces {
    /// New namespaces, with private copies of the folders in which hosts differ.
    pub(super) fn new() -> Namespaces {
        on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWNS);
            mount(
                None::<&str>,
                "/",
                None::<&str>,
                MsFlags::MS_REC | MsFlags::MS_PRIVATE,
                None::<&str>,
            )
            .expect("mounts can be made private");
            // A fresh sysfs shows this host's NICs. A fresh /run hides the machine's name services.
            mount_new("sysfs", "/sys", "");
            mount_new("tmpfs", "/dev/shm", "");
            mount_new("tmpfs", "/run", "");
            for folder in ["/run/home", "/run/.etc", "/run/.etc-work"] {
                fs::create_dir(folder).expect("a new tmpfs is writable");
            }
            mount_new("overlay", "/etc", "lowerdir=/etc,upperdir=/run/.etc,workdir=/run/.etc-work");
            Namespaces { net: own("net"), uts: own("uts"), mnt: own("mnt") }
        })
    }

    /// Moves the calling thread in, for good.
    pub(super) fn enter(&self) {
        let folder = env::current_dir().expect("the working folder exists");
        // Threads that share a working folder may not change their mounts.
        unshare(CloneFlags::CLONE_FS);
        for namespace in [&self.net, &self.uts, &self.mnt] {
            setns(namespace, CloneFlags::empty()).expect("a thread can enter a host");
        }
        env::set_current_dir(folder).expect("a host sees the working folder");
    }

    pub(super) fn network_path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.net.as_raw_fd()).into()
    }
}

/// Namespaces belong to threads, so a thread that ends afterwards leaves the caller where it was.
pub(crate) fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| panic::resume_unwind(panic))
}

pub(super) fn unshare(kinds: CloneFlags) {
    nix::sched::unshare(kinds)
        .unwrap_or_else(|errno| panic!("the lab needs root to make namespaces: {errno}"));
}

/// The calling thread's namespace of this kind.
pub(super) fn own(kind: &str) -> File {
    File::open(format!("/proc/thread-self/ns/{kind}")).expect("/proc is mounted")
}

fn mount_new(kind: &str, folder: &str, options: &str) {
    mount(Some(kind), folder, Some(kind), MsFlags::empty(), Some(options))
        .unwrap_or_else(|errno| panic!("cannot mount {kind} on a host's {folder}: {errno}"));
}
