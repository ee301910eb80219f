//! The nodes of the Slurm step that this process is in.

use std::env;

/// More nodes than any step has.
const MOST_NODES: usize = 1 << 20;

pub(super) struct Step {
    /// Slurm's names for them, which are what `--exclude` takes.
    pub(super) nodes: Vec<String>,
    pub(super) own_node: String,
    /// How many tasks it has.
    pub(super) tasks: Option<u32>,
    /// The tasks that belong on this node, if Slurm lists them.
    pub(super) own_tasks: Vec<u32>,
    /// How many do.
    pub(super) own_task_count: Option<usize>,
}

impl Step {
    pub(super) fn read() -> Option<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let nodes = expand(&variable("SLURM_STEP_NODELIST")?)?;
        let index: Option<usize> = variable("SLURM_NODEID").and_then(|id| id.parse().ok());
        let host_name = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
        let short_name = host_name.and_then(|name| Some(name.split('.').next()?.to_owned()));
        let by_index = index.and_then(|index| nodes.get(index).cloned());
        let names = [variable("SLURMD_NODENAME"), short_name, by_index];
        let own_node = names.into_iter().flatten().find(|name| nodes.contains(name))?;

        let own_tasks = variable("SLURM_GTIDS").unwrap_or_default();
        let counts = variable("SLURM_STEP_TASKS_PER_NODE").or(variable("SLURM_TASKS_PER_NODE"));
        Some(Self {
            nodes,
            own_node,
            tasks: variable("SLURM_STEP_NUM_TASKS").and_then(|tasks| tasks.parse().ok()),
            own_tasks: own_tasks.split(',').filter_map(|task| task.parse().ok()).collect(),
            own_task_count: counts.zip(index).and_then(|(counts, index)| tasks_on(&counts, index)),
        })
    }
}

/// The names in a list such as `rack[1-2]-gpu[01-04,07],login`.
fn expand(mut list: &str) -> Option<Vec<String>> {
    let (mut names, mut stems) = (Vec::new(), vec![String::new()]);
    loop {
        let (text, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        for stem in &mut stems {
            stem.push_str(text);
        }
        if let Some(rest) = rest.strip_prefix('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = numbers(ranges)?;
            if names.len() + stems.len() * numbers.len() > MOST_NODES {
                return None;
            }
            let with_numbers = |stem| numbers.iter().map(move |number| format!("{stem}{number}"));
            stems = stems.iter().flat_map(with_numbers).collect();
            list = rest;
        } else {
            names.append(&mut stems);
            let Some(rest) = rest.strip_prefix(',') else { return Some(names) };
            stems.push(String::new());
            list = rest;
        }
    }
}

/// The numbers in `01-04,07`, each as wide as the first of its range.
fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, range) = (first.len(), first.parse::<u32>().ok()?..=last.parse().ok()?);
        let room = (MOST_NODES + 1).saturating_sub(numbers.len());
        numbers.extend(range.take(room).map(|number| format!("{number:00$}", width.min(32))));
    }
    Some(numbers)
}

/// How many tasks the node with `index` has, by a list such as `8(x3),4`.
fn tasks_on(counts: &str, mut index: usize) -> Option<usize> {
    for item in counts.split(',') {
        let (count, nodes) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        match index.checked_sub(nodes.parse().ok()?) {
            Some(rest) => index = rest,
            None => return count.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_lists_expand_as_scontrol_expands_them() {
        for (list, names) in [
            ("login", "login"),
            ("gpu[08-10,3],a", "gpu08 gpu09 gpu10 gpu3 a"),
            ("r[1-2]-n[9-10]x,b[0]", "r1-n9x r1-n10x r2-n9x r2-n10x b0"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
        for list in ["a[1", "a[x]", "a[]", "a[0-4000000000]", "a[0-9999][0-9999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }

    #[test]
    fn a_node_finds_its_count_of_tasks() {
        let counts = [0, 2, 3, 4].map(|index| tasks_on("8(x3),4", index));
        assert_eq!(counts, [Some(8), Some(8), Some(4), None]);
    }
}
