//! The CUDA back end without a driver that it can use. This process never loads the stand-in.

#![cfg(all(feature = "cuda", target_os = "linux"))]

use std::process::Command;

use device_arena::ErrorKind;

/// On a machine that has a driver, the cause is the index.
#[test]
fn opening_is_an_error_that_names_the_cause() {
    // SAFETY: the driver's initialisers ask nothing of the process.
    let loads = |name| unsafe { libloading::Library::new(name) }.is_ok();
    let has_driver = loads("libcuda.so") || loads("libcuda.so.1");
    for name in ["cuda:9999", "cuda:4294967296"] {
        let error = device_arena::open(name).unwrap_err();
        println!("{error}");
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert_eq!(error.to_string().contains("no CUDA driver"), !has_driver);
    }
    assert!(!device_arena::device::available().is_empty());
}

/// Runs the test above with the C library posing as a driver that lacks every function.
#[test]
fn a_driver_that_lacks_functions_is_too_old() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc =
        maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-"));
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(libc.unwrap(), directory.path().join("libcuda.so")).unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "opening_is_an_error_that_names_the_cause", "--nocapture"])
        .env("LD_LIBRARY_PATH", directory.path())
        .output()
        .unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && report.contains("too old"), "{report}");
}
