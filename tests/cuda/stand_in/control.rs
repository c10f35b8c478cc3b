//! What a test can set and ask. `stand_in.h` declares these functions and documents them.

use std::ffi::{CStr, CString, c_char};

use crate::driver::{Code, Driver, Fault};

unsafe fn text(pointer: *const c_char) -> Option<String> {
    (!pointer.is_null()).then(|| CStr::from_ptr(pointer).to_string_lossy().into_owned())
}

fn leaks(driver: &mut Driver) -> String {
    driver.run_all(None);
    let counts = [
        ("context references", driver.retained.values().sum()),
        ("reservations", driver.memory.reservations.len()),
        ("mappings", driver.memory.mappings.len()),
        ("allocations", driver.memory.physical.len()),
        ("pinned allocations", driver.memory.pinned.len()),
        ("streams", driver.streams.values().filter(|stream| stream.live).count()),
        ("events", driver.events.len()),
        ("captures", driver.captures.len()),
        ("graphs", driver.graphs.len()),
        ("user objects", driver.user_objects.len()),
        ("modules", driver.modules.len()),
    ];
    let left = counts.iter().filter(|(_, count)| *count > 0);
    left.map(|(what, count)| format!("{what}: {count}")).collect::<Vec<_>>().join(", ")
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_reset() {
    let mut driver = Driver::lock();
    *driver = Driver { resets: driver.resets + 1, ..Driver::default() };
    crate::contexts::CURRENT.set(0);
    crate::capture::MODE.set(0);
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_reset_peak() {
    let memory = &mut Driver::lock().memory;
    memory.peak = memory.used.values().sum();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_set(option: *const c_char, value: usize) {
    let options = &mut Driver::lock().options;
    match text(option).as_deref() {
        Some("gpus") => options.gpus = value,
        Some("memory") => options.memory = value,
        Some("addresses") => options.addresses = value,
        Some("granularity") => options.granularity = value,
        Some("virtual memory") => options.virtual_memory = value != 0,
        Some("sharing") => options.sharing = value != 0,
        Some("integrated") => options.integrated = value != 0,
        Some("careful mapping") => options.careful_mapping = value != 0,
        Some("stub") => options.stub = value != 0,
        other => panic!("the stand-in has no option {other:?}"),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_fail(function: *const c_char, nth: u64, code: Code) {
    let mut driver = Driver::lock();
    driver.fault = nth.checked_sub(1).map(|after| Fault { function: text(function), after, code });
    driver.failed = "";
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_count(what: *const c_char) -> usize {
    let driver = Driver::lock();
    match text(what).as_deref() {
        Some("calls") => driver.calls.values().sum::<u64>() as usize,
        Some("bytes") => driver.memory.used.values().sum(),
        Some("peak bytes") => driver.memory.peak,
        Some("exportable bytes") => driver.memory.bytes_where(|memory| memory.exportable),
        Some("rdma bytes") => driver.memory.bytes_where(|memory| memory.rdma),
        Some("streams") => driver.streams.values().filter(|stream| stream.live).count(),
        Some("queued") => driver.streams.values().map(|stream| stream.queue.len()).sum(),
        Some(name) if name.starts_with("cu") => driver.calls.get(name).map_or(0, |&n| n as usize),
        other => panic!("the stand-in does not count {other:?}"),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_report(what: *const c_char) -> *const c_char {
    let mut driver = Driver::lock();
    let report = match text(what).as_deref() {
        Some("leaks") => leaks(&mut driver),
        Some("misuse") => std::mem::take(&mut driver.misuse).join("; "),
        Some("races") => std::mem::take(&mut driver.races.reports).join("; "),
        Some("failed") => driver.failed.to_owned(),
        other => panic!("the stand-in does not report {other:?}"),
    };
    driver.text = CString::new(report).unwrap();
    driver.text.as_ptr()
}
