//! docs/causes.md has every cause, with its number, and nothing else.

use rankwire::Cause;

#[test]
fn the_page_of_causes_matches_the_code() {
    let rows = include_str!("../../../docs/causes.md").lines().filter_map(|line| {
        let cells: Vec<_> = line.strip_prefix("| `")?.split('|').map(str::trim).collect();
        let code: i32 = cells.get(1)?.parse().ok()?;
        let is_whole = cells.len() == 6 && cells[2..5].iter().all(|cell| !cell.is_empty());
        assert!(is_whole, "a meaning, evidence and a fix are needed in: {line}");
        Some((code, cells[0].trim_end_matches('`')))
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_unstable();
    let causes: Vec<_> = Cause::ALL.iter().map(|cause| (cause.code(), cause.name())).collect();
    assert_eq!(rows, causes);
}
