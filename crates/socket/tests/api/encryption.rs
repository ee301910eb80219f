use crate::*;

#[test]
fn a_guessable_key_is_refused() {
    let weak = [JobKey::from_text("hunter2"), JobKey::from_identity("slurm 1234.0")];
    let keyless = [Credentials::magic_only(1), Credentials::nccl(1)];
    for credentials in weak.map(Credentials::keyed).into_iter().chain(keyless) {
        assert_says(&credentials.encrypted().unwrap_err(), Cause::BadSetting, "RANKWIRE_JOB_KEY");
    }
}

#[test]
#[cfg(not(feature = "tls"))]
fn a_build_without_it_never_falls_back_to_clear_text() {
    let credentials = Credentials::keyed(random_key()).encrypted().unwrap();
    let listen = ListenOptions::new(credentials.clone(), TYPE);
    let (_listener, target) = tcp_listener(&options().0);
    let dialled = Dial::new([target], &DialOptions::new(credentials, TYPE)).connect(&soon());
    for error in [Listener::bind(&Bind::at(loopback()), &listen).unwrap_err(), dialled.unwrap_err()]
    {
        assert_says(&error, Cause::BadSetting, "feature `tls`");
    }
}

#[test]
#[cfg(feature = "tls")]
fn both_ends_fail_by_name_if_only_one_encrypts() {
    let plain = Credentials::keyed(random_key());
    let secret = plain.clone().encrypted().unwrap();
    for (listen, dial, text) in
        [(&secret, &plain, "listener encrypts"), (&plain, &secret, "caller encrypts")]
    {
        let (mut listener, target) = tcp_listener(&ListenOptions::new(listen.clone(), TYPE));
        let mut dial = Dial::new([target], &DialOptions::new(dial.clone(), TYPE));
        let dialler = drive(&mut listener, &mut dial, 20_000).unwrap_err();
        for error in [dialler, listener.accept(&soon()).unwrap_err()] {
            assert_says(&error, Cause::SettingsMismatch, text);
        }
    }
}

#[test]
#[cfg(feature = "tls")]
fn a_vectored_read_fills_buffers_in_order() {
    use std::io::IoSliceMut;
    let (mut a, mut b) = pairs().pop().unwrap();
    assert!(a.is_encrypted() && b.is_encrypted());
    a.send(b"abcdefg", &soon()).unwrap();
    b.recv(&mut [0], &soon()).unwrap();
    let (mut first, mut second) = ([0; 2], [0; 3]);
    let buffers = [&mut first[..], &mut [], &mut second];
    assert_eq!(b.read_vectored(&mut buffers.map(IoSliceMut::new)).unwrap(), Received::Bytes(5));
    assert_eq!((&first, &second), (b"bc", b"def"));
    assert_eq!(a.into_fd().unwrap_err().cause, Cause::InvalidArgument);
}
