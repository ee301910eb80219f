//! Links `librankwire.so` as a system library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let major = env!("CARGO_PKG_VERSION_MAJOR");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librankwire.so.{major}");
    // Plugin loaders call dlclose, and a root's thread may still be running our code then.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
