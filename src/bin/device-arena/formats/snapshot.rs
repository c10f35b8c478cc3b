//! Reads the memory snapshot that `torch.cuda.memory._dump_snapshot` writes.
//!
//! A snapshot has two parts. `segments` is the memory that PyTorch's allocator had reserved when
//! the snapshot was taken, cut into blocks. `device_traces` has each device's history: the
//! allocations, frees and changes of segments that led there.
//!
//! The history may start late, or have lost its start to `max_entries`. So the state at its start
//! is worked out from the end. A block was live then if the history frees it, or the segments have
//! it, without the history having allocated it. Those blocks, mostly weights, open the trace.

use std::collections::HashSet;
use std::io::Read;

use device_arena::Trace;

use super::changes::{self, Change};
use super::device::{self, Device};
use super::error::Result;
use super::pickle::{Pickle, Value};

/// Every key and value that this file looks for.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "segments", "device", "address", "total_size",
    "blocks", "size", "requested_size", "state", "inactive",
    "device_traces", "action", "addr", "alloc", "free_completed", "oom",
    "segment_alloc", "segment_free", "segment_map", "segment_unmap",
];

/// The blocks of the device called `wanted`, or of the only device; the most bytes that PyTorch
/// had reserved there; and warnings.
pub fn read(source: impl Read, wanted: Option<&str>) -> Result<(Trace, usize, Vec<String>)> {
    let pickle = Pickle::read(source, WORDS)?;
    let snapshot = Snapshot::of_device(&pickle, wanted)?;
    let mut warnings = Vec::new();
    let (reserved, changes) = (snapshot.reserved_peak()?, snapshot.changes(&mut warnings)?);
    drop(pickle);
    Ok((changes::trace(changes)?, reserved, warnings))
}

/// What a snapshot has about one device.
struct Snapshot<'a> {
    pickle: &'a Pickle,
    segments: Vec<Value>,
    history: Option<Value>,
}

impl<'a> Snapshot<'a> {
    fn of_device(pickle: &'a Pickle, wanted: Option<&str>) -> Result<Self> {
        // `torch.cuda.memory_snapshot()` gives the list of segments alone.
        let segments = match pickle.root {
            Value::List(_) => Some(pickle.root),
            root => pickle.get(root, "segments"),
        };
        segments.ok_or("this pickle is no memory snapshot of PyTorch's: it has no `segments`")?;
        let histories =
            || (0..).map(Device::cuda).zip(pickle.items(pickle.get(pickle.root, "device_traces")));
        let device_of =
            |&segment: &Value| Device::cuda(pickle.number(segment, "device").unwrap_or(0) as i64);

        let has_events =
            |&(_, history): &(Device, Value)| pickle.items(Some(history)).next().is_some();
        let with_history = histories().filter(has_events).map(|(device, _)| device);
        let with_segments = pickle.items(segments).map(|segment| device_of(&segment));
        let chosen = device::choose(with_segments.chain(with_history), wanted)?
            .ok_or("the snapshot has no memory on any device")?;
        Ok(Self {
            pickle,
            segments: pickle
                .items(segments)
                .filter(|segment| device_of(segment) == chosen)
                .collect(),
            history: histories().find(|&(device, _)| device == chosen).map(|(_, history)| history),
        })
    }

    /// Each event whose action is a known word.
    fn events(&self) -> impl DoubleEndedIterator<Item = (&'static str, Value)> {
        let with_action = |event| Some((self.pickle.word(event, "action")?, event));
        self.pickle.items(self.history).filter_map(with_action)
    }

    fn number(&self, entry: Value, key: &str) -> Result<u64> {
        let missing = || format!("an entry of the snapshot has no whole number under `{key}`");
        Ok(self.pickle.number(entry, key).ok_or_else(missing)?)
    }

    /// Starts from the segments at the end, and undoes the history.
    fn reserved_peak(&self) -> Result<usize> {
        let mut reserved = 0u64;
        for &segment in &self.segments {
            reserved = reserved.saturating_add(self.number(segment, "total_size")?);
        }
        let mut peak = reserved;
        for (action, event) in self.events().rev() {
            reserved = match action {
                "segment_alloc" | "segment_map" => {
                    reserved.saturating_sub(self.number(event, "size")?)
                }
                "segment_free" | "segment_unmap" => {
                    reserved.saturating_add(self.number(event, "size")?)
                }
                _ => reserved,
            };
            peak = peak.max(reserved);
        }
        Ok(peak as usize)
    }

    /// An allocation for each block that is live at the start, and then the history.
    ///
    /// A block ends when its free is *completed*, which is when other streams are done with it.
    fn changes(&self, warnings: &mut Vec<String>) -> Result<Vec<Change>> {
        let (mut at_start, mut history, mut live) = (Vec::new(), Vec::new(), HashSet::new());
        let (mut allocations, mut unseen_frees, mut refusals) = (0, 0, 0);
        for (action, event) in self.events() {
            refusals += usize::from(action == "oom");
            if !matches!(action, "alloc" | "free_completed") {
                continue;
            }
            let (address, size) = (self.number(event, "addr")?, self.number(event, "size")?);
            let allocation = Change { address, size: Some(size as usize) };
            if action == "alloc" {
                allocations += 1;
                unseen_frees += usize::from(!live.insert(address));
                history.push(allocation);
            } else {
                at_start.extend((!live.remove(&address)).then_some(allocation));
                history.push(Change { address, size: None });
            }
            check_count(allocations + at_start.len())?;
        }
        at_start
            .extend(self.live_at_end()?.into_iter().filter(|block| !live.contains(&block.address)));

        if history.is_empty() {
            warnings.push("the snapshot has no history, only the blocks that were live at its end; call torch.cuda.memory._record_memory_history() before the work".into());
        }
        if unseen_frees > 0 {
            warnings.push(format!("the history lacks the frees of {unseen_frees} blocks, so each lasts until its address is used again"));
        }
        if refusals > 0 {
            warnings.push(format!(
                "the trace leaves out the requests for which PyTorch had no memory: {refusals}"
            ));
        }
        at_start.append(&mut history);
        Ok(at_start)
    }

    /// An allocation for each block of the segments that is in use.
    fn live_at_end(&self) -> Result<Vec<Change>> {
        let (mut live, mut seen) = (Vec::new(), 0);
        for &segment in &self.segments {
            let mut address = self.number(segment, "address")?;
            for block in self.pickle.items(self.pickle.get(segment, "blocks")) {
                seen += 1;
                check_count(seen)?;
                let size = self.number(block, "size")?;
                if self.pickle.word(block, "state") != Some("inactive") {
                    let requested = self.pickle.number(block, "requested_size").unwrap_or(size);
                    live.push(Change { address, size: Some(requested as usize) });
                }
                address = address.wrapping_add(size);
            }
        }
        Ok(live)
    }
}

fn check_count(blocks: usize) -> Result<()> {
    if blocks > Trace::MAX_BLOCKS {
        return Err(format!("a snapshot can have at most {} blocks", Trace::MAX_BLOCKS).into());
    }
    Ok(())
}
