//! One of the two Rust ranks. It does what benches/python/calls.py does, with the blocking calls.

use std::hint::black_box;
use std::time::Instant;

use rankwire::store::Store;
use rankwire::{Config, Group, Result};

pub(crate) fn serve(rank: u32) -> Result<()> {
    let group = Group::join(&Config::new(), rank, 2)?;
    let store = Store::open(&group)?;
    for line in std::io::stdin().lines().map_while(std::io::Result::ok) {
        let words: Vec<&str> = line.rsplitn(3, ' ').collect();
        let [count, size] =
            [0, 1].map(|word| words[word].parse().expect("the driver sends numbers"));
        let mut call = prepare(&group, &store, words[2], size);
        group.barrier()?;
        let start = Instant::now();
        (0..count).try_for_each(|_| call())?;
        group.barrier()?;
        println!("{}", start.elapsed().as_secs_f64());
    }
    group.close()
}

fn prepare<'a>(
    group: &'a Group,
    store: &'a Store,
    name: &str,
    size: usize,
) -> Box<dyn FnMut() -> Result<()> + 'a> {
    let (rank, peer) = (group.rank(), 1 - group.rank());
    let (data, mut one, mut two) = (vec![b'x'; size], vec![b'x'; size], vec![b'x'; 2 * size]);
    let send_if =
        move |turn, data: &[u8]| if rank == turn { group.send(peer, 0, data) } else { Ok(()) };
    match name {
        "select_interface" => Box::new(|| Config::new().load()?.select(None).map(used)),
        "join, close" => Box::new(move || Group::join(&Config::new(), rank, 2)?.close()),
        "split, close" => Box::new(|| group.split(0, 0).map(used)),
        "barrier" => Box::new(|| group.barrier()),
        "broadcast_into" => Box::new(move || group.broadcast(0, &mut one)),
        "broadcast" => Box::new(move || {
            let mut len = data.len().to_le_bytes();
            group.broadcast(0, &mut len)?;
            let mut all = if rank == 0 { data.clone() } else { vec![0; usize::from_le_bytes(len)] };
            group.broadcast(0, &mut all)
        }),
        "allgather_into" => Box::new(move || group.allgather(&mut two)),
        "allgather" => Box::new(move || group.allgather_each(&data).map(used)),
        "alltoall_into" => Box::new(move || group.alltoall(&mut two)),
        "send, recv_into" => Box::new(move || {
            send_if(0, &data)?;
            group.recv(peer, 0, &mut one)?;
            send_if(1, &data)
        }),
        "send, recv" => Box::new(move || {
            send_if(0, &data)?;
            used(group.recv_vec(peer, 0)?);
            send_if(1, &data)
        }),
        "store: set, get" => Box::new(move || {
            store.set("key", &data)?;
            store.get("key").map(used)
        }),
        "store: add" => Box::new(|| store.add("count", 1).map(used)),
        _ => panic!("there is no call named {name}"),
    }
}

fn used<T>(value: T) {
    black_box(value);
}
