//! Keeps libgcc_s and libm from being loaded. Under `run` every rank starts this program and forks
//! it twice, and those two libraries would be a twentieth of what that costs.
#![allow(unsafe_code, reason = "these only tell the linker where symbols are")]

#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

#[unsafe(no_mangle)]
extern "C" fn log2(x: f64) -> f64 {
    libm::log2(x)
}

#[unsafe(no_mangle)]
extern "C" fn pow(x: f64, y: f64) -> f64 {
    libm::pow(x, y)
}
