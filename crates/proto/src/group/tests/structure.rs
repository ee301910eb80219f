//! Holds the modules of this folder to their order, and their fields to their own folders.

use std::fs;
use std::path::{Path, PathBuf};

/// These define only plain records, which are made in one module and read in another.
const RECORDS: &[&str] = &["fault", "ids", "machine", "wire"];
/// The plain records of other modules.
const OTHER_RECORDS: &[&str] = &["Outcome", "Patience", "RootSetup", "Setup", "Wait"];

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/group")
}

/// The modules in the order of `mod.rs`, which is from the bottom up.
fn modules() -> Vec<String> {
    let list = fs::read_to_string(folder().join("mod.rs")).unwrap();
    let names = list.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
    names.filter(|&name| name != "tests").map(String::from).collect()
}

/// Each file of a module, with its text up to its tests.
fn sources(module: &str) -> Vec<(PathBuf, String)> {
    let paths = match fs::read_dir(folder().join(module)) {
        Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
        Err(_) => vec![folder().join(format!("{module}.rs"))],
    };
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        (path, text.split("#[cfg(test)]").next().unwrap().to_owned())
    };
    paths.into_iter().map(read).collect()
}

/// Whether a file stands for the module itself, so that its `super` is this folder.
fn is_top(path: &Path) -> bool {
    path.ends_with("mod.rs") || path.parent() == Some(&folder())
}

/// The names that follow each `prefix` in `text`, with all those of a `{list}`.
fn names_after<'a>(text: &'a str, prefix: &str) -> Vec<&'a str> {
    let first_word = |item: &'a str| item.trim().split(|it: char| !it.is_alphanumeric()).next();
    let items = text.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    items.filter_map(first_word).collect()
}

#[test]
fn each_module_uses_only_those_below_it() {
    let (modules, mut uses) = (modules(), 0);
    for (level, module) in modules.iter().enumerate() {
        for (path, text) in sources(module) {
            let mut used = names_after(&text, "crate::group::");
            if is_top(&path) {
                used.extend(names_after(&text, "super::"));
            }
            for name in used {
                let is_below = modules[..=level].iter().any(|below| below == name);
                assert!(is_below, "{} uses {name}", path.display());
                uses += 1;
            }
        }
    }
    assert!(uses > 100, "only {uses} imports were understood");
}

#[test]
fn no_field_is_reachable_from_another_folder() {
    let mut fields = 0;
    for module in modules().iter().filter(|module| !RECORDS.contains(&module.as_str())) {
        for (path, text) in sources(module) {
            for (before, rest) in text.match_indices("struct ").map(|(at, _)| text.split_at(at)) {
                let visibility = before.rsplit('\n').next().unwrap().trim();
                let stays_inside =
                    visibility.is_empty() || visibility == "pub(super)" && !is_top(&path);
                let name = names_after(rest, "struct ")[0];
                let is_tuple = rest.lines().next().unwrap().ends_with(';');
                let body = rest.split(if is_tuple { ";" } else { "\n}" }).next().unwrap();
                let is_open = body.contains("    pub") || body.contains("(pub");
                let is_record = OTHER_RECORDS.contains(&name);
                assert!(!is_open || stays_inside || is_record, "{name} in {}", path.display());
                fields += usize::from(is_open);
            }
        }
    }
    assert!(fields > OTHER_RECORDS.len(), "only {fields} structs were understood");
}
