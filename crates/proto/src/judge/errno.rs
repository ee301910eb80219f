//! Linux's numbers for the errors that sockets give.

macro_rules! errnos {
    ($($name:ident = $number:literal,)+) => {
        $(pub(crate) const $name: i32 = $number;)+

        /// The symbol for an error number, such as `ECONNREFUSED`.
        pub fn errno_name(errno: i32) -> String {
            match errno {
                $($name => stringify!($name).into(),)+
                _ => std::io::Error::from_raw_os_error(errno).to_string(),
            }
        }
    };
}

errnos! {
    EPERM = 1,
    ENOENT = 2,
    EAGAIN = 11,
    EACCES = 13,
    ENODEV = 19,
    EINVAL = 22,
    ENFILE = 23,
    EMFILE = 24,
    EPIPE = 32,
    EAFNOSUPPORT = 97,
    EADDRINUSE = 98,
    EADDRNOTAVAIL = 99,
    ENETDOWN = 100,
    ENETUNREACH = 101,
    ECONNABORTED = 103,
    ECONNRESET = 104,
    ENOTCONN = 107,
    ETIMEDOUT = 110,
    ECONNREFUSED = 111,
    EHOSTDOWN = 112,
    EHOSTUNREACH = 113,
}
