#![no_main]

#[path = "../../tests/models/sleep.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An error only means that the input ran out.
    let _ = model::check(&mut arbitrary::Unstructured::new(bytes));
});
