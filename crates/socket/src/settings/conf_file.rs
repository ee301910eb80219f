//! `nccl.conf`, however it was saved.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::OFlag;
use rankwire_proto::{Cause, Error, Result, error::Phase};

use super::{Given, Setting, Source};

const MAX_BYTES: usize = 1 << 20;

/// Reads one byte more than [`parse`] takes, at most.
pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO that nobody writes would otherwise wait with no deadline.
    let open = || File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path);
    let file = crate::sparing_stdio(open)?;
    let mut bytes = Vec::new();
    file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Every definition, in order.
pub(super) fn parse(bytes: &[u8], path: &Path) -> Result<Vec<Given>> {
    let refuse = |summary| Error::new(Cause::BadSetting, summary).with_phase(Phase::Setup);
    if bytes.len() > MAX_BYTES {
        return Err(refuse(format!("{} is larger than 1 MiB", path.display())));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err(refuse(format!("{} is not text: it holds NUL bytes", path.display()))
            .with_advice("save it as UTF-8"));
    }

    let mut definitions = Vec::new();
    for (text, line) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        // Files that were joined with `cat` have byte order marks in the middle.
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let exported =
            text.strip_prefix("export").filter(|rest| rest.starts_with(char::is_whitespace));
        let text = exported.map_or(text, str::trim_start);
        let name_ends = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let (name, rest) = text.split_at(name_ends.unwrap_or(text.len()));
        let source = || Source::File { path: path.to_owned(), line };
        match rest.trim_start().strip_prefix('=') {
            Some(value) => definitions.push(Given::new(name, without_comment(value), source())),
            // A bare `export NAME` follows its definition in a shell script.
            None if Setting::from_name(name).is_some()
                && !(exported.is_some() && rest.is_empty()) =>
            {
                return Err(refuse(format!("{name} (from {}) has no = after it", source()))
                    .with_advice(format!("write {name}=VALUE")));
            }
            None => {}
        }
    }
    Ok(definitions)
}

/// As in a shell, a comment starts at a `#` that follows a space, outside quotes.
fn without_comment(value: &str) -> &str {
    let mut quote = None;
    for (at, c) in value.char_indices() {
        match (c, quote) {
            ('"' | '\'', None) => quote = Some(c),
            (_, Some(open)) if c == open => quote = None,
            ('#', None) if value[..at].ends_with(char::is_whitespace) => return &value[..at],
            _ => {}
        }
    }
    value
}
