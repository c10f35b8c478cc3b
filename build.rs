//! Sets `cfg(asan)` under AddressSanitizer: the compiler's own `cfg(sanitize)` is unstable.
//! Sets `cfg(loom)` for the tests of the pool's locking, which also need the feature `loom`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Through `RUSTFLAGS`, the flag would rebuild every dependency.
    println!("cargo::rerun-if-env-changed=DEVICE_ARENA_LOOM");
    if std::env::var_os("DEVICE_ARENA_LOOM").is_some() {
        println!("cargo::rustc-cfg=loom");
    }
    let sanitizers = std::env::var("CARGO_CFG_SANITIZE").unwrap_or_default();
    if sanitizers.split(',').any(|name| name == "address") {
        println!("cargo::rustc-cfg=asan");
    }
}
