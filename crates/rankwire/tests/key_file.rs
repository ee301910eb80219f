//! The key file, in homes that the tests make.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic as the test does")]

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::thread;

use rankwire::{Cause, Config, JobKey, Result};
use tempfile::{TempDir, tempdir};

const SECRET: &str = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08";

fn config(home: &Path) -> Config {
    Config::isolated([("HOME", home.to_str().unwrap())]).root("192.0.2.1:29400")
}

fn key(config: Config) -> Result<JobKey> {
    Ok(config.load()?.meeting(2)?.key)
}

fn path(home: &TempDir) -> PathBuf {
    home.path().join(".config/rankwire/key")
}

fn home_with(bytes: impl AsRef<[u8]>, mode: u32) -> TempDir {
    let home = tempdir().unwrap();
    fs::create_dir_all(path(&home).parent().unwrap()).unwrap();
    fs::write(path(&home), bytes).unwrap();
    fs::set_permissions(path(&home), Permissions::from_mode(mode)).unwrap();
    home
}

/// Users keep these files for years. Add to this list, and never take from it.
#[test]
fn the_format_is_one_line_however_it_was_saved() {
    let expected = key(config(Path::new("/nowhere")).job_key(SECRET)).unwrap();
    let texts = [
        format!("{SECRET}\n"),
        SECRET.to_owned(),
        format!("{SECRET}\r\n"),
        format!("{SECRET}\r"),
        format!("\u{feff}{SECRET}\r\n\r\n"),
        format!("\n\t {SECRET}\u{a0}\u{200b} \n"),
        format!("\"{SECRET}\"\n"),
        format!("# for the new cluster\n{SECRET}\n"),
    ];
    let utf16 = format!("\u{feff}{SECRET}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# cl\xe9\n", SECRET.as_bytes()].concat();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
        let home = home_with(&bytes, 0o400);
        assert_eq!(key(config(home.path())).as_ref(), Ok(&expected), "{}", bytes.escape_ascii());
    }
}

#[test]
fn ranks_that_race_to_make_it_get_one_private_key() {
    const RANKS: usize = 200;
    let (home, start) = (tempdir().unwrap(), Barrier::new(RANKS));
    let keys: Vec<_> = thread::scope(|scope| {
        let rank = || {
            start.wait();
            key(config(home.path())).unwrap()
        };
        let ranks: Vec<_> = (0..RANKS).map(|_| scope.spawn(rank)).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    assert!(keys.iter().all(|key| *key == keys[0] && key.is_strong()));
    assert_ne!(key(config(tempdir().unwrap().path())).unwrap(), keys[0]);

    let text = fs::read_to_string(path(&home)).unwrap();
    let line = text.strip_suffix('\n').unwrap();
    assert!(line.len() == 64 && line.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let folder = home.path().join(".config/rankwire");
    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    assert_eq!((mode(&folder), mode(&path(&home))), (0o700, 0o600));
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
}

#[test]
fn a_file_that_is_unfit_is_named_and_left_alone() {
    let dangling = home_with("", 0o600);
    fs::remove_file(path(&dangling)).unwrap();
    std::os::unix::fs::symlink("absent", path(&dangling)).unwrap();
    let folder = tempdir().unwrap();
    fs::create_dir_all(path(&folder)).unwrap();
    for (home, why) in [
        (home_with("", 0o600), "is empty"),
        (home_with(" \r\n# nothing\n", 0o600), "is empty"),
        (home_with(SECRET, 0o644), "open to other users (mode 0644)"),
        (home_with(SECRET, 0o620), "chmod 600"),
        (home_with(format!("{SECRET}\n{SECRET}\n"), 0o600), "more than one line"),
        (home_with(b"\xff\x00\x81", 0o600), "is not text"),
        (home_with(SECRET.repeat(65), 0o600), "larger than"),
        (dangling, "a link to nothing"),
        (folder, "not a plain file"),
    ] {
        let before = fs::read(path(&home)).ok();
        let error = key(config(home.path())).unwrap_err();
        let text = error.to_string();
        assert_eq!(error.cause, Cause::BadSetting, "{text}");
        assert!(text.contains(why) && text.contains(path(&home).to_str().unwrap()), "{text}");
        assert!(!text.contains(&SECRET[..12]), "{text}");
        assert_eq!(fs::read(path(&home)).ok(), before);
    }
}

#[test]
fn a_job_that_needs_no_file_makes_none() {
    let home = tempdir().unwrap();
    let config = config(home.path());
    for config in [
        config.clone().job_key(SECRET),
        config.clone().one_host(),
        config.clone().root("localhost:29400"),
        config.root("127.0.0.1"),
    ] {
        key(config).unwrap();
    }
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}
