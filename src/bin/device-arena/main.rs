//! The `device-arena` command: lists devices, replays traces through a pool, and plans them.
//!
//! ```text
//! arguments ─► input ─► formats ─► a trace ─► plan or replay ─► output ─► picture, drafts
//! ```

#![forbid(unsafe_code)]

mod arguments;
mod devices;
mod drafts;
mod formats;
mod input;
mod messages;
mod output;
mod picture;
mod plan;
mod replay;

use std::process::ExitCode;

use clap::Parser;

use self::arguments::Command;

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices => output::print(&devices::run()),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Plan(arguments) => plan::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            messages::tell("error", error);
            ExitCode::FAILURE
        }
    }
}
