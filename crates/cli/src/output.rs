//! What a command prints: JSON for programs, tables and colour on a terminal, plain lines in a log.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use comfy_table::{Attribute, Cell, ContentArrangement, Table, presets};
use rankwire::{Error, Result, printable};
use serde_json::{Map, Value, json};

const GOOD: Style = AnsiColor::Green.on_default().bold();
const NOTABLE: Style = AnsiColor::Yellow.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();
/// A launcher kills the rest of a job when one rank fails, so those with most to say go first.
const EXPLAINERS_HEAD_START: Duration = Duration::from_millis(250);
/// With its frame and padding.
const NARROWEST_COLUMN: usize = 8;

/// A command says everything both ways, as lines and as fields. Only one of the two is printed.
#[derive(Default)]
pub(crate) struct Output {
    json: bool,
    fields: Map<String, Value>,
    findings: Vec<Error>,
    /// The objects of processes that this one started.
    relayed: Vec<Value>,
    /// If set, an error takes one line, which starts with this.
    brief: Option<String>,
    /// Whether another rank tells people of the error.
    is_silent: bool,
    /// A line that follows the findings, whatever the outcome.
    footer: Option<String>,
    success: Option<String>,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        Self { json, ..Self::default() }
    }

    /// Whether a program is reading.
    pub(crate) fn is_json(&self) -> bool {
        self.json
    }

    /// Whether a person is watching.
    pub(crate) fn is_terminal(&self) -> bool {
        !self.json && io::stdout().is_terminal()
    }

    /// Adds a field to the JSON object.
    pub(crate) fn field(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.to_owned(), value.into());
    }

    /// Keeps a finding for the end, whether or not the command then succeeds.
    pub(crate) fn finding(&mut self, finding: Error) {
        self.findings.push(finding);
    }

    /// Keeps other processes' JSON objects, to follow ours.
    pub(crate) fn relay(&mut self, objects: impl IntoIterator<Item = Value>) {
        self.relayed.extend(objects);
    }

    /// Call this before `rank` fails with `error` in a log that all `nranks` share.
    ///
    /// A verdict that reached everyone is spelt out by the first rank that it does not name, and by
    /// the rank that saw its cause. The others wait a moment and then take one line, in case neither
    /// of those two is left to speak.
    pub(crate) fn share_log(&mut self, error: &Error, rank: u32, nranks: u32) {
        let first_unnamed = (0..nranks).find(|&rank| !error.ranks.contains(rank));
        let explains = error.local.rank.is_none_or(|local| local == rank)
            || first_unnamed.unwrap_or(0) == rank;
        if !self.json && !self.is_silent && !explains {
            self.brief = Some(format!("rank {rank}"));
            std::thread::sleep(EXPLAINERS_HEAD_START);
        }
    }

    /// Call this before a rank fails with what another rank is known to be reporting in the same log.
    pub(crate) fn leave_to_another_rank(&mut self) {
        if !self.json {
            self.is_silent = true;
            std::thread::sleep(EXPLAINERS_HEAD_START);
        }
    }

    /// Sets a line that follows the findings.
    pub(crate) fn footer(&mut self, text: impl Into<String>) {
        self.footer = Some(text.into());
    }

    /// Prints a line now, with foreign text escaped.
    pub(crate) fn line(&self, text: impl AsRef<str>) {
        self.print(&printable(text.as_ref()));
    }

    /// Sets the last line, which is printed if the command succeeds.
    pub(crate) fn success(&mut self, text: impl Into<String>) {
        self.success = Some(text.into());
    }

    /// Prints rows under a header: in a frame on a terminal, and as aligned columns elsewhere.
    pub(crate) fn table<const N: usize>(
        &self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let mut table = Table::new();
        table.set_header(header.map(|title| Cell::new(title).add_attribute(Attribute::Bold)));
        for row in rows {
            table.add_row(row.iter().map(|text| printable(text)));
        }
        if self.is_terminal() {
            table.load_preset(presets::UTF8_FULL_CONDENSED);
            // Open MPI 4 gives its ranks a terminal of width 0. No width that small is worth fitting.
            if table.width().is_some_and(|width| usize::from(width) >= N * NARROWEST_COLUMN) {
                table.set_content_arrangement(ContentArrangement::Dynamic);
            }
        } else {
            table.load_preset(presets::NOTHING);
            table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        }
        self.print(&table.trim_fmt());
    }

    /// Prints the findings and the outcome. Returns the exit status.
    pub(crate) fn finish(mut self, result: Result<()>) -> u8 {
        if self.json {
            self.field("ok", result.is_ok());
            self.field("findings", self.findings.iter().map(describe).collect::<Value>());
            if let Some(Value::Object(failure)) = result.as_ref().err().map(describe) {
                self.fields.extend(failure);
            }
            for object in [Value::Object(self.fields)].iter().chain(&self.relayed) {
                write_whole(io::stdout(), &object.to_string());
            }
        } else {
            for finding in &self.findings {
                self.print(&format!("{NOTABLE}finding:{NOTABLE:#} {finding}"));
            }
            if let Some(text) = &self.footer {
                self.line(text);
            }
            if let (Ok(()), Some(text)) = (&result, &self.success) {
                self.print(&format!("{GOOD}ok:{GOOD:#} {}", printable(text)));
            }
            if let Err(error) = &result
                && !self.is_silent
            {
                let brief = |who| Error::new(error.cause, format!("{who}: {}", error.summary));
                let error = self.brief.as_ref().map_or_else(|| error.clone(), brief);
                write_whole(io::stderr(), &format!("{BAD}error:{BAD:#} {error}"));
            }
        }
        result.is_err().into()
    }

    fn print(&self, text: &str) {
        if !self.json {
            write_whole(io::stdout(), text);
        }
    }
}

pub(crate) fn describe(error: &Error) -> Value {
    json!({ "cause": error.cause.name(), "message": error.to_string(), "diagnosis": error })
}

/// One write, so that the lines of ranks that share a log do not mix.
fn write_whole(mut stream: impl anstream::stream::RawStream, text: &str) {
    let text = match anstream::AutoStream::choice(&stream) {
        anstream::ColorChoice::Never => format!("{}\n", anstream::adapter::strip_str(text)),
        _ => format!("{text}\n"),
    };
    // A reader that has gone, as `head` does, is no failure of the command.
    let _ = stream.write_all(text.as_bytes());
}
