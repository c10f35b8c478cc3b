//! A pool at its limit under ONNX Runtime, whose library `ORT_DYLIB_PATH` names.

#![cfg(feature = "onnxruntime")]

use std::ffi::c_char;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use device_arena::interop::onnxruntime::{register, register_raw};
use device_arena::{CpuDevice, ErrorKind, Pool};
use ort::environment::Environment;
use ort::memory::{Allocator, MemoryInfo};
use ort::session::Session;
use ort::sys::{
    OrtAllocator, OrtApi, OrtApiBase, OrtCustomOpDomain, OrtEnv, OrtErrorCode, OrtStatusPtr,
};
use ort::value::Tensor;

const LIMIT: usize = 16 << 20;
const HEADS: usize = 8;
const HEAD_SIZE: usize = 64;
const TOKENS: usize = 128;

/// A protobuf field that holds bytes: a string, or a message made of `parts`.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    // A varint may be longer than it needs to be, so two bytes serve for every length here.
    let len = [content.len() as u8 | 0x80, (content.len() >> 7) as u8];
    [&[number << 3 | 2], &len[..], &content].concat()
}

/// Half-precision `GroupQueryAttention`, which allocates inside its parallel loop, between casts.
fn model() -> Vec<u8> {
    const FLOAT: u8 = 1;
    const INT32: u8 = 6;
    const FLOAT16: u8 = 10;
    let names = |number, names: &[&str]| -> Vec<u8> {
        names.iter().flat_map(|name| field(number, &[name.as_bytes()])).collect()
    };
    // Field 3 is the value, and field 20 says that it is an integer.
    let integer = |name, value| field(5, &[&names(1, &[name]), &[3 << 3, value, 0xA0, 1, 2]]);
    let node = |operator, inputs, outputs, rest: &[u8]| {
        field(1, &[&names(1, inputs), &names(2, outputs), &names(4, &[operator]), rest])
    };
    let value = |number, name, element| {
        field(number, &[&names(1, &[name]), &field(2, &[&field(1, &[&[1 << 3, element]])])])
    };
    let attention = [
        names(7, &["com.microsoft"]),
        integer("num_heads", HEADS as u8),
        integer("kv_num_heads", HEADS as u8),
    ];
    let inputs = ["half", "half", "half", "", "", "last", "total"];
    let graph = [
        node("Cast", &["x"], &["half"], &integer("to", FLOAT16)),
        node("GroupQueryAttention", &inputs, &["attended", "keys", "values"], &attention.concat()),
        node("Cast", &["attended"], &["y"], &integer("to", FLOAT)),
        names(2, &["attention"]),
        value(11, "x", FLOAT),
        value(11, "last", INT32),
        value(11, "total", INT32),
        value(12, "y", FLOAT),
    ];
    let imports = |domain, version| field(8, &[&names(1, &[domain]), &[2 << 3, version]]);
    [vec![1 << 3, 8], field(7, &[&graph.concat()]), imports("", 17), imports("com.microsoft", 1)]
        .concat()
}

/// A process has one.
fn environment() -> &'static Environment {
    static ENVIRONMENT: OnceLock<Environment> = OnceLock::new();
    ENVIRONMENT.get_or_init(|| ort::init().with_telemetry(false).build().unwrap())
}

fn open(environment: &Environment, block_base: &str) -> ort::Result<Session> {
    Session::builder(environment)?
        .with_intra_threads(4)?
        .with_config_entry("session.dynamic_block_base", block_base)?
        .with_config_entry("session.intra_op.allow_spinning", "0")?
        .with_env_allocators()?
        .with_memory_pattern(false)?
        .commit_from_memory(&model())
}

fn attend(session: &mut Session) -> ort::Result<Vec<f32>> {
    let x = (0..TOKENS * HEADS * HEAD_SIZE).map(|index| (index % 13) as f32 / 16.0).collect();
    let outputs = session.run(ort::inputs![
        "x" => Tensor::<f32>::from_array(([1, TOKENS, HEADS * HEAD_SIZE], Vec::into_boxed_slice(x)))?,
        "last" => Tensor::from_array(([1], vec![TOKENS as i32 - 1]))?,
        "total" => Tensor::from_array(([1], vec![TOKENS as i32]))?,
    ])?;
    Ok(outputs["y"].try_extract_tensor::<f32>()?.1.to_vec())
}

/// A block takes up more and more of the limit, so that each allocation in turn is the first to
/// find no room, on whichever thread makes it.
#[test]
#[ignore = "needs ONNX Runtime"]
fn a_request_at_the_limit_gives_the_right_result_or_an_error() {
    let environment = environment();
    let pool = Pool::builder(CpuDevice::new().unwrap()).limit(LIMIT).build().unwrap();
    register(environment, &pool).unwrap();
    // The runtime has two ways to share a loop between threads.
    for block_base in ["0", "4"] {
        let mut session = open(environment, block_base).unwrap();
        let (expected, live) = (attend(&mut session).unwrap(), pool.stats().live_bytes());
        // The runtime's blocks share a table with the user's raw ones, and are not among those.
        let allocator = Allocator::new(&session, MemoryInfo::default()).unwrap();
        let y = Tensor::<f32>::new(&allocator, [1000usize]).unwrap();
        let with_y = pool.stats().live_bytes();
        pool.block_into_raw(pool.alloc(1).unwrap()).unwrap();
        // SAFETY: nothing has that pointer.
        unsafe { pool.free_all_raw() };
        assert!(with_y > live && pool.stats().live_bytes() == with_y);
        drop(y);

        let (mut refused, mut rescued) = (0, 0);
        for room in (0..3 << 20).step_by(16 << 10) {
            let ballast = pool.alloc(LIMIT - live - (64 << 10) - room).unwrap();
            let failures = pool.stats().failures();
            match attend(&mut session) {
                Ok(result) => {
                    assert!(result == expected, "with {room} bytes of room");
                    rescued += usize::from(pool.stats().failures() > failures);
                }
                Err(error) => {
                    assert!(error.to_string().contains("bad_alloc"), "{error}");
                    refused += 1;
                }
            }
            drop(ballast);
            assert_eq!(pool.stats().live_bytes(), live);
        }
        println!("{refused} requests were refused, and {rescued} passed the limit in a loop");
        assert!(refused > 0 && rescued > 0);
    }
    // Each of the four threads has one head's queries and keys in single precision at a time.
    let excess = pool.stats().held_peak().saturating_sub(LIMIT);
    println!("the limit was passed by {excess} bytes at most");
    let page = pool.device().page_size().unwrap().get();
    assert!(excess <= 4 * (2 * TOKENS * HEAD_SIZE * 4 + 2 * page), "{excess}");
}

#[test]
#[ignore = "needs ONNX Runtime"]
fn a_runtime_that_cannot_run_the_probe_is_not_given_the_pool() {
    static API: OnceLock<OrtApi> = OnceLock::new();
    static WAS_GIVEN: AtomicBool = AtomicBool::new(false);

    extern "system" fn no_operators(
        _: *const c_char,
        _: *mut *mut OrtCustomOpDomain,
    ) -> OrtStatusPtr {
        let code = OrtErrorCode::ORT_NOT_IMPLEMENTED;
        // SAFETY: the message is a C string.
        unsafe { (ort::api().CreateStatus)(code, c"no custom operators".as_ptr()) }
    }
    extern "system" fn note_allocator(_: *mut OrtEnv, _: *mut OrtAllocator) -> OrtStatusPtr {
        WAS_GIVEN.store(true, Relaxed);
        OrtStatusPtr(std::ptr::null_mut())
    }
    extern "system" fn get_api(_version: u32) -> *const OrtApi {
        API.get_or_init(|| OrtApi {
            CreateCustomOpDomain: no_operators,
            RegisterAllocator: note_allocator,
            ..ort::api().clone()
        })
    }
    extern "system" fn version() -> *const c_char {
        c"minimal".as_ptr()
    }
    static BASE: OrtApiBase = OrtApiBase { GetApi: get_api, GetVersionString: version };

    environment();
    let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
    // SAFETY: these are the loaded runtime's functions, but for two that keep their contracts.
    let error = unsafe { register_raw(NonNull::from(&BASE).cast(), &pool) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let text = error.to_string();
    assert!(text.contains("parallel loop") && text.contains("no custom operators"), "{text}");
    assert!(!WAS_GIVEN.load(Relaxed));
}
