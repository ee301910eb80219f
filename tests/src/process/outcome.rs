use std::fmt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use serde_json::Value;

/// How a process ended. An assertion that fails shows all that it printed, as `{:?}` does.
pub struct Outcome {
    pub(super) program: String,
    /// The process id that it had.
    pub pid: u32,
    /// Its exit code or signal.
    pub status: ExitStatus,
    /// What it printed.
    pub stdout: String,
    /// What it logged.
    pub stderr: String,
    /// How long it ran.
    pub elapsed: Duration,
    /// When it ended, however much later it was waited for.
    pub ended: Instant,
}

impl Outcome {
    /// The one JSON object that it printed.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(json) => json,
            Err(error) => panic!("expected one JSON object ({error}) from {self:?}"),
        }
    }

    /// The `message` of a failure, or nothing.
    #[track_caller]
    pub fn message(&self) -> String {
        self.json()["message"].as_str().unwrap_or_default().to_owned()
    }

    /// The messages of its findings with this cause.
    #[track_caller]
    pub fn findings(&self, cause: &str) -> Vec<String> {
        let json = self.json();
        let findings = json["findings"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|finding| finding["cause"] == cause);
        findings.map(|finding| finding["message"].as_str().unwrap_or_default().to_owned()).collect()
    }

    /// Asserts that it exited with 0.
    #[track_caller]
    pub fn assert_ok(&self) -> &Outcome {
        assert!(self.status.success(), "expected success from {self:?}");
        self
    }

    /// Asserts that it exited with 1 and reported this cause, such as `missing-ranks`.
    #[track_caller]
    pub fn assert_cause(&self, cause: &str) -> &Outcome {
        let json = self.json();
        let diagnosed =
            self.status.code() == Some(1) && json["ok"] == false && json["cause"] == cause;
        assert!(diagnosed, "expected {cause} from {self:?}");
        self
    }

    /// Asserts that the `message` of its failure holds `text`.
    #[track_caller]
    pub fn assert_mentions(&self, text: &str) -> &Outcome {
        assert!(self.message().contains(text), "expected a message with {text:?} from {self:?}");
        self
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome { program, status, elapsed, stdout, stderr, .. } = self;
        write!(
            f,
            "{program} ({status}, after {elapsed:.2?})\n--- stdout\n{stdout}--- stderr\n{stderr}"
        )
    }
}
