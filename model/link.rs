//! The build script of every crate whose binaries or tests load libtorch. Cargo does not pass link arguments on
//! to dependent crates, so each needs its own.

use std::path::PathBuf;

pub fn libtorch_lib() -> PathBuf {
    let folder = std::env::var_os("DEP_TCH_LIBTORCH_LIB").expect("torch-sys is a direct dependency");
    // Without the checkout's link in it, the path still holds after the binary is moved.
    std::fs::canonicalize(folder).expect("libtorch is missing; run scripts/setup")
}

pub fn main() {
    println!("cargo:rerun-if-changed=../model/link.rs");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", libtorch_lib().display());
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // Nothing names a symbol of libtorch.so, but it is what loads the CUDA backend.
        println!("cargo:rustc-link-arg=-Wl,--no-as-needed");
        println!("cargo:rustc-link-arg=-ltorch");
    }
}
