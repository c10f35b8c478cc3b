//! Telling whether the calling thread is inside one of the runtime's parallel loops.
//!
//! An exception must not leave the body of such a loop. On a worker it ends the process. On the
//! thread that called `Run`, which takes its share of the loop, it unwinds a stack that the workers
//! still use. So knowing the thread is not enough.
//!
//! The runtime has no call that tells, and its library has no symbols. But every loop reaches its
//! body through the same few functions, so their frames on the stack are the *marks* of a loop. The
//! `probe` finds them by looking at the stack from four places:
//!
//! ```text
//! outside   Run > operator
//! serial    Run > operator > loop >                  body     a loop too short to share out
//! caller    Run > operator > loop > hand out > turn > body
//! worker                   thread pool >       turn > body
//! ```
//!
//! The marks are the frames that only `caller` has among the first three. The worker's stack had no
//! say in that, so it checks them: if it has no mark, they are wrong.

#![forbid(unsafe_code)]

use super::probe::{self, Stacks};
use super::runtime::Runtime;
use super::stack::frames;
use crate::error::{Result, error};

/// The frames that mark a parallel loop.
#[derive(Debug)]
pub(super) struct Loops(Vec<usize>);

impl Loops {
    /// Runs the probe, in a session of its own for each way that the runtime shares out a loop.
    pub fn find(runtime: Runtime<'_>) -> Result<Self> {
        Self::learn(&[probe::run(runtime, c"0")?, probe::run(runtime, c"4")?])
    }

    fn learn(probes: &[Stacks]) -> Result<Self> {
        let marks = probes.iter().flat_map(|Stacks { outside, serial, caller, .. }| {
            caller.iter().filter(|frame| !outside.contains(frame) && !serial.contains(frame))
        });
        let loops = Self(marks.copied().collect());
        for stacks in probes {
            for (stack, is_in_loop, fault) in [
                (&stacks.caller, true, "do not show a parallel loop on the thread that starts it"),
                (&stacks.worker, true, "do not show a parallel loop on its worker"),
                (&stacks.outside, false, "show a parallel loop outside one"),
                (&stacks.serial, false, "show a parallel loop in a serial one"),
            ] {
                if loops.are_on(stack) != is_in_loop {
                    return Err(error!(System, "the runtime's stack frames {fault}"));
                }
            }
        }
        Ok(loops)
    }

    /// This walks the stack, so it is for the rare request that the pool has refused.
    pub fn has_this_thread(&self) -> bool {
        self.are_on(&frames())
    }

    fn are_on(&self, stack: &[usize]) -> bool {
        stack.iter().any(|frame| self.0.contains(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Spoils two good probes in each way that an unwinder or a build of the runtime could.
    fn only_the_right_frames_pass(probes: [Stacks; 2]) {
        Loops::learn(&probes).unwrap();
        type Spoil = fn(&mut Stacks);
        let cases: [(Spoil, &str); 5] = [
            // The unwinder stops at the runtime's first frame, and sees only the probe's own.
            (|it| it.caller.truncate(2), "on the thread that starts it"),
            // It gives numbers that differ from one call to the next.
            (|it| it.caller.iter_mut().for_each(|frame| *frame = !*frame), "on its worker"),
            // The runtime ran the loop on one thread.
            (|it| it.worker.clear(), "on its worker"),
            // Workers reach the body through functions of their own.
            (|it| it.worker.retain(|frame| it.serial.contains(frame)), "on its worker"),
            // A serial loop goes through the same functions as a parallel one.
            (|it| it.serial.clone_from(&it.caller), "on the thread that starts it"),
        ];
        for (spoil, words) in cases {
            let mut spoiled = probes[0].clone();
            spoil(&mut spoiled);
            let error = Loops::learn(&[spoiled]).unwrap_err().to_string();
            assert!(error.contains(words), "{error} lacks {words:?}");
        }
        // One probe takes a frame for a mark, and the other sees it where no loop is.
        let [mut first, second] = probes;
        first.caller.push(1);
        let outside = [&second.outside[..], &[1]].concat();
        let error = Loops::learn(&[first, Stacks { outside, ..second }]).unwrap_err();
        assert!(error.to_string().contains("outside one"), "{error}");
    }

    #[test]
    fn the_check_fails_on_wrong_frames() {
        let stacks = |turn| Stacks {
            outside: vec![10, 20, 21],
            serial: vec![10, 11, 30, 20, 21],
            caller: vec![10, 11, turn, 41, 30, 20, 21],
            worker: vec![10, 11, turn, 50],
        };
        only_the_right_frames_pass([stacks(40), stacks(42)]);
    }

    #[test]
    #[ignore = "needs ONNX Runtime"]
    fn the_check_passes_on_the_runtimes_frames_and_fails_once_they_are_spoiled() {
        let environment = ort::init().with_telemetry(false).build().unwrap();
        let runtime = Runtime::of(&environment);
        only_the_right_frames_pass([c"0", c"4"].map(|base| probe::run(runtime, base).unwrap()));
        assert!(!Loops::find(runtime).unwrap().has_this_thread());
    }
}
