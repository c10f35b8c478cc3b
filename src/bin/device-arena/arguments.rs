//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Parser};
use device_arena::{Alignment, DeviceId};

/// Replays and plans the tensor memory of an inference engine
#[derive(Parser)]
#[command(
    name = "device-arena",
    version,
    after_help = "Exit status: 0 done, 1 did not fit or bad input, 2 wrong usage."
)]
pub enum Command {
    /// Lists the devices that this build can open
    Devices,
    /// Runs a trace through a pool, and reports the memory that it took
    Replay(Replay),
    /// Chooses every block's offset ahead of time
    Plan(Plan),
}

#[derive(Args)]
pub struct Replay {
    /// The device to run on: cpu, cuda:0, opencl:1
    #[arg(long, default_value = "cpu")]
    pub device: DeviceId,
    /// The most memory that the pool may hold: bytes, or 8GiB and the like
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub limit: Option<usize>,
    /// Fills each block, and checks it before it is freed
    #[arg(long)]
    pub verify: bool,
    #[command(flatten)]
    pub files: Files,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub files: Files,
    /// Further recordings of the model. The plan serves each of them
    #[arg(value_name = "TRACE")]
    pub more: Vec<PathBuf>,
    /// Stops at the first plan that fits: bytes, or 8GiB and the like
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub capacity: Option<usize>,
    /// The least alignment of every block
    #[arg(long, value_name = "BYTES", default_value = "256", value_parser = alignment)]
    pub alignment: Alignment,
    /// How long to take
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct Files {
    /// A CSV file of up to 4,000,000 blocks: id,lower,upper,size, and optionally alignment, offset,
    /// alias and gaps. Or the JSON that PyTorch's profiler exports with profile_memory=True, or the
    /// pickle of torch.cuda.memory._dump_snapshot. Any of these may be packed with gzip
    pub trace: PathBuf,
    /// The device whose blocks to take from a profile or snapshot that has several: cpu, cuda:0
    #[arg(long, value_name = "NAME")]
    pub trace_device: Option<String>,
    /// Writes the blocks with their offsets
    #[arg(long, value_name = "CSV")]
    pub output: Option<PathBuf>,
    /// Draws the blocks: time across, offset up
    #[arg(long, value_name = "SVG")]
    pub picture: Option<PathBuf>,
    /// Prints the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

type Parsed<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn size(text: &str) -> Parsed<usize> {
    match text.parse() {
        // The parser saturates.
        Ok(ByteSize(bytes)) if bytes < u64::MAX => Ok(bytes as usize),
        _ => Err("expected a size below 16EiB, such as 4096 or 8GiB".into()),
    }
}

fn alignment(text: &str) -> Parsed<Alignment> {
    Ok(Alignment::new(size(text)?)?)
}

fn seconds(text: &str) -> Parsed<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
