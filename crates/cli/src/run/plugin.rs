//! Finds the net plugin for `--nccl-net`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rankwire::{Cause, Error, Result};

const VARIABLE: &str = "NCCL_NET_PLUGIN";
const FILE: &str = "librankwire_nccl.so";
const FILE_BY_NAME: &str = "libnccl-net-rankwire.so";

/// `NCCL_NET_PLUGIN`. NCCL goes on in silence without a plugin that it cannot find.
pub(super) fn variable() -> Result<(OsString, OsString)> {
    // Old releases, such as 2.18, take only a name, which they leave to the loader to find.
    if search_path().iter().any(|folder| folder.join(FILE_BY_NAME).exists()) {
        return Ok((VARIABLE.into(), "rankwire".into()));
    }
    let folders = folders();
    match folders.iter().find_map(|folder| folder.join(FILE).canonicalize().ok()) {
        Some(path) => Ok((VARIABLE.into(), path.into())),
        None => {
            let folders: Vec<_> = folders.iter().map(|folder| folder.to_string_lossy()).collect();
            Err(Error::new(Cause::BadSetting, format!("--nccl-net needs {FILE}, which is missing"))
                .with_note(format!("it is not in {}", folders.join(", ")))
                .with_advice("install it with the command, or add its folder to LD_LIBRARY_PATH"))
        }
    }
}

/// Cargo and the wheel put it beside this code, and the C install in the prefix's library folder.
fn folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Some(own) = own_file().as_deref().and_then(Path::parent) {
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let prefix = own.parent().unwrap_or(own);
        folders.push(own.to_owned());
        folders.extend(["lib", "lib64", &multiarch].map(|folder| prefix.join(folder)));
    }
    folders.extend(search_path());
    folders
}

/// Relative folders are left out, as the command may change its own.
fn search_path() -> Vec<PathBuf> {
    let folders = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::split_paths(&folders).filter(|folder| folder.is_absolute()).collect()
}

/// The file that this function was loaded from: the executable, or the wheel's extension module.
fn own_file() -> Option<PathBuf> {
    let address = own_file as fn() -> _ as usize;
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then_some(line[line.find('/')?..].into())
    })
}
