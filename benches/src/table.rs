use std::fmt;
use std::time::Duration;

use comfy_table::{CellAlignment, presets};
use serde_json::{Value, json};

/// Figures in rows. It prints as Markdown, ready for the docs.
pub struct Table {
    title: String,
    headers: Vec<String>,
    rows: Vec<Vec<Cell>>,
}

/// One entry of a [`Table`].
pub enum Cell {
    /// Nothing was measured.
    Empty,
    /// A label.
    Text(String),
    /// In JSON, seconds.
    Time(Duration),
    /// A number of things.
    Count(u64),
    /// A size.
    Bytes(u64),
    /// A ratio with no target.
    Ratio(f64),
    /// A ratio, and the least that it should be.
    AtLeast(f64, f64),
    /// A ratio, and the most that it should be.
    AtMost(f64, f64),
}

impl Table {
    /// An empty table. The headers are also the keys of each row in JSON.
    pub fn new(
        title: impl Into<String>,
        headers: impl IntoIterator<Item = impl Into<String>>,
    ) -> Table {
        Table {
            title: title.into(),
            headers: headers.into_iter().map(Into::into).collect(),
            rows: Vec::new(),
        }
    }

    /// Adds a row, with a cell for each header.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let cells: Vec<_> = cells.into_iter().collect();
        assert_eq!(cells.len(), self.headers.len(), "a row has a cell for each header");
        self.rows.push(cells);
    }

    pub(crate) fn to_json(&self) -> Value {
        let object = |row: &Vec<Cell>| {
            self.headers.iter().zip(row.iter().map(Cell::to_json)).collect::<Value>()
        };
        json!({ "title": self.title, "rows": self.rows.iter().map(object).collect::<Value>() })
    }
}

impl Cell {
    fn to_json(&self) -> Value {
        match self {
            Cell::Empty => Value::Null,
            Cell::Text(text) => json!(text),
            Cell::Time(time) => json!(time.as_secs_f64()),
            Cell::Count(number) | Cell::Bytes(number) => json!(number),
            Cell::Ratio(ratio) => json!({ "ratio": ratio }),
            Cell::AtLeast(ratio, least) => json!({ "ratio": ratio, "at_least": least }),
            Cell::AtMost(ratio, most) => json!({ "ratio": ratio, "at_most": most }),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::ASCII_MARKDOWN).set_header(&self.headers).add_rows(&self.rows);
        table
            .column_iter_mut()
            .skip(1)
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        write!(f, "{}\n\n{table}\n", self.title)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let missed = |met: bool| if met { "" } else { "MISSED " };
        match *self {
            Cell::Empty => f.write_str("-"),
            Cell::Text(ref text) => f.write_str(text),
            Cell::Time(time) => {
                f.write_str(&scaled(time.as_nanos() as f64, 1000.0, ["ns", "µs", "ms", "s"]))
            }
            Cell::Count(count) => write!(f, "{count}"),
            Cell::Bytes(bytes) => {
                f.write_str(&scaled(bytes as f64, 1024.0, ["B", "KiB", "MiB", "GiB"]))
            }
            Cell::Ratio(ratio) => write!(f, "{}×", rounded(ratio)),
            Cell::AtLeast(ratio, least) => {
                write!(f, "{}× ({}≥ {least})", rounded(ratio), missed(ratio >= least))
            }
            Cell::AtMost(ratio, most) => {
                write!(f, "{}× ({}≤ {most})", rounded(ratio), missed(ratio <= most))
            }
        }
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Cell {
        Cell::Text(text.into())
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Cell {
        Cell::Text(text)
    }
}

impl From<Duration> for Cell {
    fn from(time: Duration) -> Cell {
        Cell::Time(time)
    }
}

fn scaled(value: f64, step: f64, units: [&str; 4]) -> String {
    let power = (0..4).rfind(|&power| value >= step.powi(power)).unwrap_or(0);
    format!("{} {}", rounded(value / step.powi(power)), units[power as usize])
}

/// To three figures, which is more than a timing repeats to.
fn rounded(value: f64) -> f64 {
    let shift = match value {
        ..10.0 => 100.0,
        10.0..100.0 => 10.0,
        _ => 1.0,
    };
    (value * shift).round() / shift
}
