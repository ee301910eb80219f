//! `~/.config/rankwire/key`: the secret of a user's jobs that are given no other.
//!
//! Every release must read every earlier one's file. It is text with one line that counts, which is
//! the secret. Blank lines, lines that start with `#`, and spaces and quotes around the secret do not.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use rankwire_iface::unquote;
use rankwire_proto::{Cause, Error, JobKey, Result, error::Phase};
use rankwire_socket::{os_error, random_bytes, sparing_stdio};

const MAX_BYTES: u64 = 4096;
const REPLACE_ADVICE: &str = "copy it again from another host, or delete it to have a new one made";

struct KeyFile {
    home: PathBuf,
    path: PathBuf,
}

/// What came of looking for a key.
pub(super) enum Lookup {
    Found {
        key: JobKey,
        path: PathBuf,
    },
    /// There is no file, and this is why none can be made.
    Unavailable(String),
}

/// Reads the key in `home`, and makes the file first if there is none. One that is unfit is an error.
pub(super) fn read_or_create(home: Option<&Path>) -> Result<Lookup> {
    let Some(home) = home else {
        return Ok(Lookup::Unavailable("HOME is not set, so there is no key file".into()));
    };
    KeyFile { home: home.to_owned(), path: home.join(".config/rankwire/key") }.read_or_create()
}

impl KeyFile {
    fn read_or_create(self) -> Result<Lookup> {
        let is_absent = || self.path.symlink_metadata().is_err();
        // `create` also fails if another rank has won the race, and NFS may report a failure for a link
        // that it did make. So look again before giving up.
        if is_absent()
            && let Err(why) = self.create()
            && is_absent()
        {
            let why = format!("{} cannot be made: {why}", self.path.display());
            return Ok(Lookup::Unavailable(why));
        }
        let file = self.open().map_err(|error| self.unreadable(error))?;
        self.check_privacy(&file)?;
        let mut bytes = Vec::new();
        file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| self.unreadable(error))?;
        let key = parse(&bytes).map_err(|why| self.refuse(why, REPLACE_ADVICE))?;
        Ok(Lookup::Found { key, path: self.path })
    }

    fn open(&self) -> io::Result<File> {
        // Opening a FIFO that nobody writes would otherwise wait with no deadline.
        let flags = OFlag::O_NONBLOCK.bits();
        sparing_stdio(|| File::options().read(true).custom_flags(flags).open(&self.path))
    }

    /// The key is written under a name of its own, and then linked into place. A link is atomic on
    /// NFS too, and never replaces a file, so all ranks read one whole key however many race.
    fn create(&self) -> io::Result<()> {
        // A home that does not exist is not ours to make.
        self.home.metadata()?;
        let folder = self.path.parent().unwrap_or(&self.home);
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let draft = folder.join(format!("key.{}", random_hex()));
        let mut file = sparing_stdio(|| {
            File::options().write(true).create_new(true).mode(0o600).open(&draft)
        })?;
        let written = file.write_all(format!("{}{}\n", random_hex(), random_hex()).as_bytes());
        let synced = written.and_then(|()| file.sync_all());
        // NFS keeps a file that is removed while it is open, under another name.
        drop(file);
        let linked = synced.and_then(|()| fs::hard_link(&draft, &self.path));
        fs::remove_file(&draft).and(linked)
    }

    fn check_privacy(&self, file: &File) -> Result<()> {
        let metadata = file.metadata().map_err(|error| self.unreadable(error))?;
        let (mode, owner) = (metadata.mode() & 0o777, metadata.uid());
        if !metadata.is_file() {
            return Err(self.refuse("is not a plain file", REPLACE_ADVICE));
        }
        if mode & 0o066 != 0 {
            let advice = format!(
                "run `chmod 600 {}`, or delete it if another user may have read it",
                self.path.display()
            );
            return Err(self.refuse(&format!("is open to other users (mode {mode:04o})"), &advice));
        }
        // Root can read a file that anyone has left in a home such as /tmp.
        let is_ours = owner == nix::unistd::geteuid().as_raw();
        if !is_ours && !self.home.metadata().is_ok_and(|home| home.uid() == owner) {
            let why = format!("belongs to another user (uid {owner})");
            return Err(self.refuse(&why, REPLACE_ADVICE));
        }
        Ok(())
    }

    fn unreadable(&self, error: io::Error) -> Error {
        let why = match error.kind() {
            ErrorKind::NotFound => "is a link to nothing".to_owned(),
            _ => format!("cannot be read: {error}"),
        };
        let diagnosed = os_error(format_args!("read {}", self.path.display()), error);
        match diagnosed.cause {
            Cause::FdsExhausted => diagnosed,
            _ => self.refuse(&why, "make it this user's own with mode 600, or delete it"),
        }
    }

    fn refuse(&self, why: &str, advice: &str) -> Error {
        Error::new(Cause::BadSetting, format!("the key file {} {why}", self.path.display()))
            .with_phase(Phase::Setup)
            .with_advice(format!("{advice}; or set RANKWIRE_JOB_KEY"))
    }
}

/// Reads the key. An error says what is wrong, and shows nothing of the file.
fn parse(bytes: &[u8]) -> Result<JobKey, &'static str> {
    if bytes.len() as u64 > MAX_BYTES {
        return Err("is larger than 4 KiB");
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let lines = text.split(['\n', '\r']).map(unquote);
    let mut lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    match (lines.next(), lines.next()) {
        (None, _) => Err("is empty"),
        (Some(line), _) if line.contains('\0') || is_malformed && line.contains('\u{fffd}') => {
            Err("is not text")
        }
        (Some(secret), None) => Ok(JobKey::from_text(secret)),
        (Some(_), Some(_)) => Err("has more than one line"),
    }
}

fn random_hex() -> String {
    format!("{:032x}", u128::from_ne_bytes(random_bytes()))
}
