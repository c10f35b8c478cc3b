//! What the back end asks of the driver, and each of those calls failed in turn.
//!
//! Each test runs itself again in a process that has the library of `watcher.rs` for its OpenCL.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use device_arena::{Arena, Device, ErrorKind, OpenClDevice, Pool, Result, Stream};
use opencl3::command_queue::CommandQueue;

use crate::conformance::{contents, pattern};
use crate::layouts::transpose_every_way;
use crate::{Application, small};

static WATCHER: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libopencl_watcher.so");
    if !is_watched() {
        let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "--crate-type=cdylib", "-Dwarnings", "-o"]).arg(&library);
        rustc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/opencl/watcher.rs"));
        assert!(rustc.status().unwrap().success());
    }
    library
});

fn is_watched() -> bool {
    std::env::var("OPENCL_DYLIB_PATH").is_ok_and(|path| path.ends_with("libopencl_watcher.so"))
}

/// Runs `test`, which is the body of the calling test, under the watcher.
fn watched(test: impl FnOnce()) {
    if is_watched() {
        return test();
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()]);
    again.env("LSAN_OPTIONS", "suppressions=tests/opencl/leaks.supp");
    let output = again.env("OPENCL_DYLIB_PATH", &*WATCHER).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("{text}");
    assert!(output.status.success() && text.contains("ok. 1 passed"));
}

/// Calls the watcher's function `name`, which takes one word.
fn call(name: &CStr, argument: usize) {
    let path = std::ffi::CString::new(WATCHER.as_os_str().as_encoded_bytes()).unwrap();
    // SAFETY: the watcher has no initialisers, and its functions are of this type.
    unsafe {
        let function = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        std::mem::transmute::<*mut libc::c_void, extern "C" fn(usize)>(function)(argument);
    }
}

/// As `watcher_report` describes it.
#[derive(Default)]
#[repr(C)]
struct Report {
    calls: usize,
    references: isize,
    failed_releases: usize,
    clashes: usize,
}

fn report() -> Report {
    let mut report = Report::default();
    call(c"watcher_report", (&raw mut report).expose_provenance());
    report
}

fn second_queue(device: &OpenClDevice) -> Stream {
    Stream::from_opencl(&CommandQueue::create_default(device.context(), 0).unwrap()).unwrap()
}

/// Runs `operation` on a fresh `setup` with its first call failing, then its second, and so on.
/// `check` sees the state afterwards.
fn sweep<S>(
    setup: impl Fn() -> S,
    operation: impl Fn(&mut S) -> Result<()>,
    check: impl Fn(&mut S),
) {
    for nth in 1.. {
        let references = report().references;
        let mut state = setup();
        let before = report().calls;
        call(c"watcher_fail", nth);
        let result = operation(&mut state);
        call(c"watcher_fail", 0);
        let during = report();
        check(&mut state);
        drop(state);
        let leaked = report().references - references;
        assert!(leaked == 0 || during.failed_releases > 0, "call {nth} leaked {leaked}");
        if during.calls - before < nth {
            println!("{} calls were failed in turn", nth - 1);
            return assert!(nth > 1 && result.is_ok(), "{result:?}");
        }
        // A platform that does not answer is passed over, and its devices are then missing.
        if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::Unavailable) {
            assert!(error.to_string().contains("CL_OUT_OF_HOST_MEMORY"), "call {nth}: {error}");
        }
    }
}

/// An arena whose first bytes are a pattern, and a second queue.
fn arena() -> (Arena<OpenClDevice>, Stream) {
    let mut device = small();
    device.copy_from_host(0, &pattern(1, 99)).unwrap();
    let second = second_queue(&device);
    (Arena::new(device), second)
}

fn is_intact((arena, _): &mut (Arena<OpenClDevice>, Stream)) {
    arena.reset();
    assert_eq!(contents(arena.alloc(99).unwrap().view()), pattern(1, 99));
    assert_eq!(arena.zeros::<u8>(&[9]).unwrap().to_vec().unwrap(), [0; 9]);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn failures_in_opening_wrapping_and_dropping() {
    watched(|| {
        let application = Application::new();
        let on_its_queue = || OpenClDevice::builder().queue(&application.queue);
        sweep(|| (), |()| on_its_queue().capacity(999).build().map(drop), |()| ());
        sweep(
            || Some(application.buffer(999)),
            |buffer| on_its_queue().wrap_buffer(buffer.take().unwrap()).map(drop),
            |_| (),
        );
        sweep(|| (), |()| OpenClDevice::builder().capacity(999).build().map(drop), |()| ());
    });
}

#[test]
#[ignore = "needs an OpenCL device"]
fn failures_in_fills_copies_and_waits() {
    watched(|| {
        let operation = |(arena, second): &mut (Arena<OpenClDevice>, Stream)| {
            let (source, mut target) = (arena.alloc(99)?, arena.alloc(99)?);
            target.zero()?;
            target.copy_from_host(&[1; 99])?;
            target.use_on(second)?;
            target.copy_from(&source)?;
            target.sub_buffer()?;
            let mut bytes = [0; 99];
            target.copy_to_host(&mut bytes)?;
            assert_eq!(bytes[..], pattern(1, 99));
            arena.reset();
            second.synchronize()?;
            arena.device().synchronize()
        };
        sweep(arena, operation, is_intact);
    });
}

#[test]
#[ignore = "needs an OpenCL device"]
fn failures_in_strided_copies() {
    watched(|| {
        let copies = |arena: &Arena<_>| arena.alloc(99).and_then(|_| transpose_every_way(arena, 3));
        let first_copy = |(arena, _): &mut (Arena<OpenClDevice>, Stream)| {
            arena.alloc(99)?;
            arena.empty::<u8>(&[9, 2])?.narrow(1, 0..1)?.zero()
        };
        sweep(arena, first_copy, is_intact);
        // Building the program is slow, so the rest share one device that has it.
        let shared = std::cell::RefCell::new(arena());
        copies(&shared.borrow().0).unwrap();
        sweep(|| (), |()| copies(&shared.borrow().0), |()| is_intact(&mut shared.borrow_mut()));
    });
}

#[test]
#[ignore = "needs an OpenCL device"]
fn failures_in_a_pools_reuse_between_queues() {
    watched(|| {
        let setup = || {
            let device = small();
            let (second, all) = (second_queue(&device), device.capacity());
            (Pool::new(device).unwrap(), second, all)
        };
        sweep(
            setup,
            |(pool, second, all)| {
                pool.request().stream(second).alloc(*all)?.zero()?;
                pool.alloc(*all)?.use_on(second)
            },
            |(pool, _, all)| assert_eq!(pool.alloc(*all).unwrap().len(), *all),
        );
    });
}

#[test]
#[ignore = "needs an OpenCL device"]
fn two_queues_never_share_a_buffer_to_work_on_different_blocks() {
    watched(|| {
        let device = small();
        let streams = [device.stream().unwrap().clone(), second_queue(&device)];
        let pool = Pool::new(device).unwrap();
        let tensor = |stream| pool.request().stream(stream).zeros::<u8>(&[5, 5]).unwrap();
        let mut pairs = streams.each_ref().map(|stream| (tensor(stream), tensor(stream)));
        for (x, y) in &mut pairs {
            x.copy_from_host(&[1; 25]).unwrap();
            y.copy_from(x).unwrap();
            y.copy_from(&x.view().transpose(0, 1).unwrap()).unwrap();
            assert_eq!(y.to_vec().unwrap(), [1; 25]);
        }
        assert_eq!(report().clashes, 0);

        // The watcher does see commands that take the whole buffer.
        for (stream, (x, _)) in streams.iter().zip(&pairs) {
            crate::fill(stream, x.data(), 1, 0).wait().unwrap();
        }
        assert_eq!(report().clashes, 2);
    });
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_strided_copys_driver_calls_do_not_grow_with_the_elements() {
    watched(|| {
        let arena = Arena::new(small());
        let calls = [4, 4, 100].map(|side| {
            let before = report().calls;
            transpose_every_way(&arena, side).unwrap();
            report().calls - before
        });
        println!("driver calls for 16 elements: {}, and for 10,000: {}", calls[1], calls[2]);
        assert_eq!(calls[1], calls[2]);
    });
}
