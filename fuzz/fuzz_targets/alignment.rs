#![no_main]

#[allow(dead_code)]
#[path = "../../src/align.rs"]
mod align;
#[allow(dead_code)]
#[path = "../../src/error.rs"]
mod error;
#[path = "../../tests/models/alignment.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An error only means that the input ran out.
    let _ = model::check(&mut arbitrary::Unstructured::new(bytes));
});
