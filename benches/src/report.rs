use std::path::PathBuf;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::Table;

/// What one run of a benchmark found: printed, and kept in `target/bench/NAME.json`.
pub struct Report {
    path: PathBuf,
    machine: String,
    tables: Vec<Value>,
}

impl Report {
    /// Starts a report, by printing what machine this is.
    pub fn new(name: &str) -> Report {
        let machine = describe_machine();
        println!("{name}, on {machine}\n");
        Report { path: output_folder().join(format!("{name}.json")), machine, tables: Vec::new() }
    }

    /// Prints a table and saves the report, so that a long run that is cut short keeps what it has.
    pub fn add(&mut self, table: Table) {
        println!("{table}");
        self.tables.push(table.to_json());
        let report = json!({ "machine": self.machine, "tables": self.tables });
        fs::write(&self.path, format!("{report:#}\n")).expect("the output folder is writable");
    }
}

/// `target/bench`, for reports and for whatever a benchmark compiles.
pub fn output_folder() -> PathBuf {
    let folder = rankwire_tests::repository().join("target/bench");
    fs::create_dir_all(&folder).expect("the repository is writable");
    folder
}

fn describe_machine() -> String {
    let cores = thread::available_parallelism().expect("the core count is readable");
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").expect("/proc is mounted");
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name\t: "))
        .unwrap_or("an unnamed CPU");
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").expect("/proc is mounted");
    format!(
        "{cores} cores of {model}, Linux {}",
        kernel.split('-').next().unwrap_or_default().trim()
    )
}
