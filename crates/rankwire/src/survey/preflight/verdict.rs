//! One library's forecast, with the variables that would mend it.

use rankwire_proto::Error;
use rankwire_proto::survey::{Forecast, Plan, by_value};

use super::leader::Exports;
use crate::survey::Library;

/// An error's advice gives this many different lines to export.
const LINES_SHOWN: usize = 4;

/// Whether one library would start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// The library.
    pub library: Library,
    /// What it would use, and what is wrong with that.
    pub forecast: Forecast,
    /// For each host, the variables under which it would pick only interfaces that work. Empty if it
    /// would start as it is, and if no choice of interface helps.
    pub exports: Vec<Vec<(String, String)>>,
    /// The diagnosis, if it would not start.
    pub failure: Option<Error>,
}

impl Verdict {
    pub(super) fn new(
        library: Library,
        forecast: Forecast,
        exports: Vec<Exports>,
        plan: &Plan,
    ) -> Self {
        let mut failure = forecast.error(&library.to_string());
        if let Some(failure) = &mut failure {
            let advice = [advise(&exports, plan), failure.advice.take()];
            let advice: Vec<_> = advice.into_iter().flatten().collect();
            failure.advice = (!advice.is_empty()).then(|| advice.join("; "));
        }
        Self { library, forecast, exports, failure }
    }
}

fn advise(exports: &[Exports], plan: &Plan) -> Option<String> {
    let lines = by_value(exports.iter().map(shell_line).enumerate());
    match &lines[..] {
        [] => None,
        [(line, _)] => Some(line.clone()),
        _ => {
            let shown = lines.iter().take(LINES_SHOWN);
            let mut shown: Vec<_> =
                shown.map(|(line, hosts)| format!("on {}, {line}", plan.names(hosts))).collect();
            if lines.len() > LINES_SHOWN {
                shown.push("--json has the other hosts' lines".into());
            }
            Some(shown.join("; "))
        }
    }
}

fn shell_line(exports: &Exports) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ",.:_-".contains(c);
    let assign = |(name, value): &(String, String)| match value.chars().all(is_plain) {
        true => format!(" {name}={value}"),
        false => format!(" {name}='{}'", value.replace('\'', r"'\''")),
    };
    format!("export{}", exports.iter().map(assign).collect::<String>())
}
