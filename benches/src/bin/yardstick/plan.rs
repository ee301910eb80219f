//! What is timed: libraries, layouts and operations, as they are typed.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Library {
    /// With default settings
    Rankwire,
    /// With RANKWIRE_ENCRYPT=1
    RankwireTls,
    /// The one to beat: NCCL with its busy loops turned into sleeps, and no start-up stagger
    NcclNospin,
    /// NCCL spinning, as shipped: far slower once ranks outnumber cores, so no fair comparison
    Nccl,
    /// Bare blocking TCP to rank 0, with no handshake or checks: about the least that the kernel charges
    Star,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) hosts: usize,
    pub(crate) per_host: usize,
    pub(crate) scatter: bool,
}

impl Layout {
    /// Fewer as jobs grow, because NCCL's time grows with the square of the ranks.
    pub(crate) fn default_operations(&self) -> Vec<Operation> {
        // The storm comes last, so that nothing else gains from the links that it opens.
        let list = match self.hosts * self.per_host {
            ..256 => {
                "allgather:64:20 allgather:16384:5 barrier:0:20 broadcast:1024:20 pingpong:64:500 \
                 alltoall:256:1 split:0:20 storm:256:1"
            }
            256..1024 => {
                "allgather:64:5 allgather:16384:2 barrier:0:10 broadcast:1024:10 pingpong:64:500 \
                 alltoall:256:1 split:0:5 storm:256:1"
            }
            1024.. => "barrier:0:5 broadcast:1024:5",
        };
        list.split(' ')
            .map(|operation| operation.parse().expect("the lists above are well formed"))
            .collect()
    }
}

impl FromStr for Layout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Layout, Self::Err> {
        let shape = text.strip_suffix(":scatter").unwrap_or(text);
        let counts = shape
            .split_once('x')
            .and_then(|(hosts, per_host)| hosts.parse().ok().zip(per_host.parse().ok()));
        match counts {
            Some((1, 1)) => Err("a job needs two ranks to have anything to time"),
            // A Linux bridge has 1,023 ports.
            Some((hosts @ 1..1024, per_host @ 1..=8192)) => {
                Ok(Layout { hosts, per_host, scatter: shape != text })
            }
            _ => Err("a layout is like 8x8 or 8x8:scatter, with up to 1023 hosts"),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}{}", self.hosts, self.per_host, if self.scatter { ":scatter" } else { "" })
    }
}

#[derive(Clone)]
pub(crate) struct Operation {
    pub(crate) name: String,
    bytes: usize,
    iterations: u32,
}

impl Operation {
    /// The join, and one small allgather to prove that it is over.
    pub(crate) fn init() -> Operation {
        Operation { name: "init".into(), bytes: 64, iterations: 1 }
    }

    /// Its row's name.
    pub(crate) fn label(&self) -> String {
        match self.name.as_str() {
            "init" | "barrier" | "split" => self.name.clone(),
            name => format!("{name}:{}", self.bytes),
        }
    }
}

impl FromStr for Operation {
    type Err = String;

    fn from_str(text: &str) -> Result<Operation, String> {
        const NAMES: [&str; 7] =
            ["allgather", "barrier", "broadcast", "pingpong", "alltoall", "split", "storm"];
        if let [name, bytes, iterations] = text.split(':').collect::<Vec<_>>()[..]
            && NAMES.contains(&name)
            && let (Ok(bytes), Ok(iterations @ 1..)) = (bytes.parse::<usize>(), iterations.parse())
        {
            // The ranks check what they receive, which takes a byte.
            return Ok(Operation { name: name.into(), bytes: bytes.max(1), iterations });
        }
        Err(format!("an operation is NAME:BYTES:ITERATIONS, with NAME from {}", NAMES.join(", ")))
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.name, self.bytes, self.iterations)
    }
}
