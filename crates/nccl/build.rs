//! Links `librankwire_nccl.so` as a plugin.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // NCCL calls dlclose after its last communicator. Its threads still have our thread-local
    // destructors to run then, and an aborted communicator may have left a helper thread behind.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
