//! The `device-arena` command: lists devices, replays traces through a pool, and plans them.

#![forbid(unsafe_code)]

mod arguments;
mod devices;
mod output;
mod picture;
mod plan;
mod replay;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;

use self::arguments::Command;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let text = match Command::parse() {
        Command::Devices => Ok(devices::run()),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Plan(arguments) => plan::run(&arguments),
    };
    let printed = text.and_then(|text| match std::io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has all that it wants.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write to the standard output: {error}").into())
        }
        _ => Ok(()),
    });
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
