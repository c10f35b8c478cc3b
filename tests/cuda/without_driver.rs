//! The CUDA back end without a driver that it can use. This process never loads the stand-in.

#![cfg(all(feature = "cuda", target_os = "linux"))]

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use device_arena::{DeviceKind, ErrorKind};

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
    let listed = device_arena::device::available();
    assert!(has_driver || listed.iter().all(|(id, _)| id.kind() != DeviceKind::Cuda));
    assert_eq!(listed[0].0.kind(), DeviceKind::Cpu);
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

/// cudarc panics on a function that the driver lacks. Whatever this crate calls, by itself or
/// through cudarc, the stand-in has to export, so its functions are checked with the crate's own.
#[test]
#[ignore = "needs a real libcuda, named in REAL_LIBCUDA"]
fn a_real_driver_has_every_function_that_is_called() {
    let mut names = BTreeSet::new();
    for folder in ["src/device/cuda", "tests/cuda/stand_in"] {
        for file in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap() {
            let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
            let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
            let is_function = |word: &&str| {
                word.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase))
                    && text.contains(&format!("{word}("))
            };
            names.extend(words.filter(is_function).map(str::to_owned));
        }
    }
    assert!(names.contains("cuInit") && names.contains("cuMemGetInfo_v2"), "{names:?}");

    // The library is read and not loaded, so that the other tests still find no driver.
    let mut listing = Command::new("nm");
    listing.args(["--dynamic", "--defined-only"]).arg(std::env::var_os("REAL_LIBCUDA").unwrap());
    let listing = String::from_utf8(listing.output().unwrap().stdout).unwrap();
    listing.split_whitespace().for_each(|symbol| _ = names.remove(symbol));
    assert!(names.is_empty(), "the driver lacks {names:?}");
}
