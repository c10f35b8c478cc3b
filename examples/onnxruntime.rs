//! Serves all-MiniLM-L6-v2 with ONNX Runtime four ways, each in its own process: on the runtime's
//! own arena, with that arena shrinking or off, and on a pool. Linux only, since it reads `/proc`.
//!
//! `ORT_DYLIB_PATH` names `libonnxruntime.so`; the model is `onnx/model.onnx` of
//! Xenova/all-MiniLM-L6-v2.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::Instant;

use bytesize::ByteSize;
use device_arena::{CpuDevice, Pool, interop::onnxruntime};
use ort::environment::Environment;
use ort::session::{RunOptions, Session};
use ort::value::Tensor;
use serde_json::{Value, json};

use self::flags::Arguments;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const REQUESTS: usize = 40;
const OUTLIER: [usize; 2] = [16, 512];
const SMALL: [usize; 2] = [2, 32];

mod flags {
    use std::path::PathBuf;

    xflags::xflags! {
        cmd arguments {
            required model: PathBuf
            /// Writes what the pool served as a trace
            optional --record csv: PathBuf
            /// Runs one way in this process, and prints its figures as JSON: arena, shrinking,
            /// no-arena, pool or limited
            optional --only way: String
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Arena,
    /// The arena, which gives back its unused regions after each request
    Shrinking,
    NoArena,
    Pool,
    /// Two models on one pool, under a limit that the large request exceeds
    Limited,
}

fn main() -> Result<()> {
    let arguments = Arguments::from_env_or_exit();
    let way = match arguments.only.as_deref() {
        None => return compare(),
        Some("arena") => Way::Arena,
        Some("shrinking") => Way::Shrinking,
        Some("no-arena") => Way::NoArena,
        Some("pool") => Way::Pool,
        Some("limited") => Way::Limited,
        Some(other) => return Err(format!("--only {other}: no such way; see --help").into()),
    };
    let environment = ort::init().with_telemetry(false).build()?;
    match way {
        Way::Limited => share_under_a_limit(&environment, &arguments.model),
        _ => serve(&environment, way, &arguments),
    }
}

fn compare() -> Result<()> {
    let run = |way: &str| -> Result<Vec<u8>> {
        let mut command = std::process::Command::new(std::env::current_exe()?);
        command
            .args(std::env::args_os().skip(1))
            .args(["--only", way])
            .env("ORT_DISABLE_TELEMETRY", "1");
        let output = command.output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        if output.status.success() {
            Ok(output.stdout)
        } else {
            Err(format!("{way}: {}\n{log}", output.status).into())
        }
    };
    println!(
        "{:<10}{:>9}{:>14}{:>14}{:>14}",
        "resident", "seconds", "loaded", "peak", "at the end"
    );
    let measure = |way| -> Result<Value> {
        let figures: Value = serde_json::from_slice(&run(way)?)?;
        let size = |name| ByteSize(figures[name].as_u64().unwrap_or(0)).to_string();
        let seconds = figures["seconds"].as_f64().unwrap_or(0.0);
        println!(
            "{way:<10}{seconds:>9.2}{:>14}{:>14}{:>14}",
            size("loaded"),
            size("peak"),
            size("end")
        );
        Ok(figures)
    };
    let (arena, shrinking) = (measure("arena")?, measure("shrinking")?);
    let (no_arena, pool) = (measure("no-arena")?, measure("pool")?);
    require(
        "identical outputs",
        [&arena, &shrinking, &no_arena].iter().all(|other| other["outputs"] == pool["outputs"]),
    )?;
    require("a peak no higher than the arena's", pool["peak"].as_u64() <= arena["peak"].as_u64())?;
    require(
        "within 10% of the memory after loading",
        pool["end"].as_f64() <= pool["loaded"].as_f64().map(|bytes| bytes * 1.1),
    )?;
    print!("{}", String::from_utf8(run("limited")?)?);
    Ok(())
}

fn serve(environment: &Environment, way: Way, arguments: &Arguments) -> Result<()> {
    let pool = Pool::new(CpuDevice::new()?)?;
    let record = arguments.record.as_ref().filter(|_| way == Way::Pool);
    if way == Way::Pool {
        onnxruntime::register(environment, &pool)?;
    }
    record.inspect(|_| pool.start_recording());
    let mut session = load(environment, way, &arguments.model)?;
    pool.trim()?;
    let loaded = resident("VmRSS:")?;

    let (mut random, mut outputs) = (fastrand::Rng::with_seed(0), DefaultHasher::new());
    let mut options = RunOptions::new()?;
    if way == Way::Shrinking {
        options.set("memory.enable_memory_arena_shrinkage", "cpu:0")?;
    }
    let started = Instant::now();
    for request in 0..REQUESTS {
        let dims = if request == REQUESTS / 2 {
            OUTLIER
        } else {
            [random.usize(1..=8), random.usize(16..=128)]
        };
        infer_with(&options, &mut session, dims)?.hash(&mut outputs);
    }
    let seconds = started.elapsed().as_secs_f64();
    pool.trim()?;

    let (peak, end, outputs) = (resident("VmHWM:")?, resident("VmRSS:")?, outputs.finish());
    println!(
        "{}",
        json!({"seconds": seconds, "loaded": loaded, "peak": peak, "end": end, "outputs": outputs})
    );
    if let Some(path) = record {
        pool.finish_recording()?.write(std::fs::File::create(path)?)?;
    }
    Ok(())
}

fn share_under_a_limit(environment: &Environment, model: &Path) -> Result<()> {
    let pool = Pool::builder(CpuDevice::new()?).limit(320 << 20).build()?;
    onnxruntime::register(environment, &pool)?;
    let mut first = load(environment, Way::Pool, model)?;
    let one_model = pool.stats().live_bytes();
    let mut second = load(environment, Way::Pool, model)?;
    let expected = infer(&mut first, SMALL)?;
    require(
        "two models on one pool",
        infer(&mut second, SMALL)? == expected
            && one_model > 0
            && pool.stats().live_bytes() >= 2 * one_model,
    )?;
    require(
        "a request over the limit is an error",
        infer(&mut first, OUTLIER).is_err() && pool.stats().failures() > 0,
    )?;

    // With ever more room, the request fails at each of its allocations that sets a new peak.
    let mut ballast = pool.growable(320 << 20)?;
    while ballast.resize(ballast.len() + 4096).is_ok() {}
    while infer(&mut first, SMALL).is_err() {
        ballast.resize(ballast.len().checked_sub(4096).ok_or("the session did not recover")?)?;
    }
    drop(ballast);
    require("the next small one succeeds", infer(&mut first, SMALL)? == expected)
}

fn load(environment: &Environment, way: Way, model: &Path) -> Result<Session> {
    let builder = Session::builder(environment)?.with_intra_threads(1)?;
    let cpu =
        ort::ep::CPU::default().with_arena_allocator(matches!(way, Way::Arena | Way::Shrinking));
    let mut builder = match way {
        Way::Pool => builder.with_env_allocators()?.with_memory_pattern(false)?,
        _ => builder.with_execution_providers([cpu.build()])?,
    };
    Ok(builder.commit_from_file(model)?)
}

fn infer(session: &mut Session, dims: [usize; 2]) -> Result<u64> {
    infer_with(&RunOptions::new()?, session, dims)
}

/// Runs one batch of made-up tokens, and gives a hash of every bit of the result.
fn infer_with(options: &RunOptions, session: &mut Session, dims: [usize; 2]) -> Result<u64> {
    let input = |token: fn(i64) -> i64| {
        Tensor::from_array((
            dims,
            (0..dims[0] * dims[1]).map(|at| token(at as i64)).collect::<Vec<_>>(),
        ))
    };
    let inputs = ort::inputs![
        "input_ids" => input(|at| 1000 + at * 7919 % 19_000)?,
        "attention_mask" => input(|_| 1)?,
        "token_type_ids" => input(|_| 0)?,
    ];
    let outputs = session.run_with_options(inputs, options)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(bytemuck::cast_slice(outputs[0].try_extract_tensor::<f32>()?.1));
    Ok(hasher.finish())
}

fn resident(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    Ok(kib.ok_or("no such field in /proc/self/status")?.parse::<u64>()? * 1024)
}

fn require(what: &str, holds: bool) -> Result<()> {
    println!("{}: {what}", if holds { "ok" } else { "FAILED" });
    if holds { Ok(()) } else { Err(what.into()) }
}
