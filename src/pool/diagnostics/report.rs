//! The answer to "where did my memory go?".

#![forbid(unsafe_code)]

use std::backtrace::Backtrace;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::error::Size;
use crate::sync::ForkDelay;

/// Live blocks before they are grouped.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub label: Option<Arc<str>>,
    pub backtrace: Option<Arc<Backtrace>>,
    pub blocks: usize,
    pub bytes: usize,
}

/// What is live, in groups, largest first. Print it, or read its [`groups`](Report::groups).
///
/// ```
/// use device_arena::{CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// let kv = pool.request().label("kv");
/// let blocks = [kv.alloc(300)?, kv.alloc(400)?, pool.alloc(100)?];
/// assert_eq!(
///     pool.report().to_string(),
///     "700 bytes in 2 blocks: \"kv\"\n100 bytes in 1 block: no label\n",
/// );
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report(Vec<ReportGroup>);

/// The live blocks that share a label and a backtrace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReportGroup {
    label: Option<Arc<str>>,
    backtrace: Option<String>,
    blocks: usize,
    bytes: usize,
}

impl Report {
    pub(crate) fn new(sightings: Vec<Sighting>) -> Self {
        // Blocks from one place share a backtrace, so each is resolved once.
        let mut places = BTreeMap::<_, Sighting>::new();
        for sighting in sightings {
            let place = (sighting.label.clone(), sighting.backtrace.as_ref().map(Arc::as_ptr));
            let (blocks, bytes) = (sighting.blocks, sighting.bytes);
            let total = places.entry(place).or_insert(Sighting { blocks: 0, bytes: 0, ..sighting });
            (total.blocks, total.bytes) = (total.blocks + blocks, total.bytes + bytes);
        }
        let mut totals = BTreeMap::<_, (usize, usize)>::new();
        for Sighting { label, backtrace, blocks, bytes } in places.into_values() {
            let total =
                totals.entry((label, backtrace.map(|frames| users_frames(&frames)))).or_default();
            *total = (total.0 + blocks, total.1 + bytes);
        }
        let group =
            |((label, backtrace), (blocks, bytes))| ReportGroup { label, backtrace, blocks, bytes };
        let mut groups: Vec<_> = totals.into_iter().map(group).collect();
        groups.sort_by_key(|group| Reverse(group.bytes));
        Self(groups)
    }

    /// The groups, largest first. Empty if nothing is live.
    pub fn groups(&self) -> &[ReportGroup] {
        &self.0
    }
}

/// A backtrace without the runtime's frames at its end.
fn users_frames(backtrace: &Backtrace) -> String {
    // Resolving takes a lock of the standard library, which a forked child must not find taken.
    let text = (ForkDelay::new(), backtrace.to_string()).1;
    text.split_inclusive('\n')
        .take_while(|line| !line.contains("__rust_begin_short_backtrace"))
        .collect()
}

impl ReportGroup {
    /// The blocks' label.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// Where the blocks were made, if tracking is on.
    pub fn backtrace(&self) -> Option<&str> {
        self.backtrace.as_deref()
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The sum of their lengths.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return writeln!(f, "nothing is live");
        }
        for group in &self.0 {
            let noun = if group.blocks == 1 { "block" } else { "blocks" };
            write!(f, "{} in {} {noun}: ", Size(group.bytes), group.blocks)?;
            match group.label() {
                // Quoted and escaped, so that no label can pose as a line of the report.
                Some(label) => writeln!(f, "{label:?}")?,
                None => writeln!(f, "no label")?,
            }
            f.write_str(group.backtrace().unwrap_or_default())?;
        }
        Ok(())
    }
}
