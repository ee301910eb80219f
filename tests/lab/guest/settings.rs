//! Sockets that are made with no `Config` still follow the user's settings.

use std::net::{IpAddr, TcpListener, TcpStream};

use rankwire::socket::{DialOptions, Endpoint, NCCL_MAGIC, Target, Tuning};
use rankwire_tests::{Host, Lab};

use super::*;

const CONF: &str = "/etc/nccl.conf";

/// The example of docs/sockets.md, with the listener on the first host.
fn the_example(hosts: &[Host], address: [u8; 4]) -> Result<(u16, Connection, Connection)> {
    let mut listener = hosts[0].run(|| {
        let options = ListenOptions::new(Credentials::keyed(random_key()), TYPE);
        Listener::bind(&Bind::everywhere(Port::Any), &options)
    })?;
    let (port, handle) = (listener.port(), listener.endpoint([IpAddr::from(address)])?.to_bytes());
    let accepted = hosts[0].spawn(move || listener.accept(&soon()));
    let dial = || Dial::to_endpoint(&Endpoint::from_bytes(&handle)?, TYPE).connect(&soon());
    Ok((port, hosts[1].run(dial)?, accepted.join().unwrap()?))
}

#[test]
#[ignore = "needs root"]
fn the_documented_example_encrypts_and_keeps_to_the_ports_and_the_interface() {
    let lab = Lab::new();
    let hosts = lab.cluster(2);
    let (_, dialled, _) = the_example(&hosts, [10, 0, 0, 1]).unwrap();
    assert!(!dialled.is_encrypted());

    hosts[1].add_nic("fast0", lab.cluster_switch(), &["10.0.0.102/24"]);
    let conf = "RANKWIRE_ENCRYPT=1\nRANKWIRE_PORT_RANGE=7100-7103\nNCCL_SOCKET_MAGIC=0x1234\n";
    hosts[0].write(CONF, conf);
    hosts[1]
        .write(CONF, format!("{conf}NCCL_SOCKET_IFNAME=fast0\n"))
        .sysctl("net.ipv4.conf.all.arp_ignore", "1");
    let (port, dialled, accepted) = the_example(&hosts, [10, 0, 0, 1]).unwrap();
    assert!((7100..=7103).contains(&port) && dialled.is_encrypted() && accepted.is_encrypted());
    assert_eq!(dialled.local_addr().unwrap().ip(), IpAddr::from([10, 0, 0, 102]));

    hosts[1].write(CONF, "NCCL_SOCKET_MAGIC=0x1234\n");
    assert_fails(the_example(&hosts, [10, 0, 0, 1]), Cause::SettingsMismatch, "ncrypt");
}

#[test]
#[ignore = "needs root"]
fn what_cannot_be_encrypted_is_refused() {
    let host = Lab::new().host("a");
    host.write(CONF, "RANKWIRE_ENCRYPT=yes\n").run(|| {
        let bare = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = bare.local_addr().unwrap();
        for credentials in [Credentials::magic_only(1), Credentials::nccl(NCCL_MAGIC)] {
            let options = ListenOptions::new(credentials.clone(), TYPE);
            let bound = Listener::bind(&Bind::everywhere(Port::Any), &options);
            assert_fails(bound, Cause::BadSetting, "RANKWIRE_ENCRYPT");
            let adopted = Listener::adopt(bare.try_clone().unwrap().into(), &options);
            assert_fails(adopted, Cause::BadSetting, "RANKWIRE_ENCRYPT");
            let mut dial = Dial::new([Target::tcp(address)], &DialOptions::new(credentials, TYPE));
            assert_fails(dial.connect(&soon()), Cause::BadSetting, "RANKWIRE_ENCRYPT");
        }
        let stream = TcpStream::connect(address).unwrap();
        let adopted = Connection::adopt(stream.into(), TYPE, &Tuning::default());
        assert_fails(adopted, Cause::BadSetting, "RANKWIRE_ENCRYPT");

        // What the program's code says still comes first.
        let settings = Config::new().encrypt(false).load().unwrap();
        let options = settings.listen_options(Credentials::magic_only(1), TYPE);
        Listener::bind(&Bind::everywhere(Port::Any), &options).unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn a_setting_that_is_mistyped_stops_the_socket() {
    let host = Lab::new().host("a");
    let endpoint =
        Endpoint { key: random_key(), id: 0, addresses: vec![([127, 0, 0, 1], 7000).into()] };
    for (line, named) in [("RANKWIRE_ENCRYPT=ture", "ture"), ("RANKWIRE_ENCRIPT=1", "ENCRIPT")] {
        host.write(CONF, line).run(|| {
            let options = ListenOptions::new(Credentials::keyed(random_key()), TYPE);
            let bound = Listener::bind(&Bind::everywhere(Port::Any), &options);
            assert_fails(bound, Cause::BadSetting, named);
            let dialled = Dial::to_endpoint(&endpoint, TYPE).connect(&soon());
            assert_fails(dialled, Cause::BadSetting, named);
        });
    }
}
