//! A network that caps each TCP flow, as clouds do.

use std::fmt::Write;

use crate::Host;

/// Caps each flow that leaves `host` by `nic` at `mbit` Mbit/s. With `slow_mbit`, one flow in eight
/// gets only that, as on a bad path through a fabric.
///
/// Flows are told apart by the low byte of their IPv4 source port, so two may share one cap.
pub fn cap_flows(host: &Host, nic: &str, mbit: u32, slow_mbit: Option<u32>) {
    let filter = format!("filter add dev {nic} parent 1: prio 1");
    let mut batch = format!("qdisc add dev {nic} root handle 1: htb\n");
    let _ = writeln!(batch, "{filter} handle 2: protocol ip u32 divisor 256");
    for byte in 0..256 {
        // Linux gives `connect` even ports first.
        let rate = slow_mbit.filter(|_| byte / 2 % 8 == 0).unwrap_or(mbit);
        let class = byte + 1;
        let _ = writeln!(
            batch,
            "class add dev {nic} parent 1: classid 1:{class:x} htb rate {rate}mbit \
             burst 256k cburst 256k quantum 65536\n\
             {filter} protocol ip u32 ht 2:{byte:x}: match u32 0 0 flowid 1:{class:x}"
        );
    }
    let by_port = "match ip protocol 6 0xff hashkey mask 0x00ff0000 at 20 link 2:";
    let _ = writeln!(batch, "{filter} protocol ip u32 ht 800:: {by_port}");
    host.program("tc").words("-batch -").stdin(batch).run().assert_ok();
}
