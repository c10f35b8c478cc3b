//! Reads what PyTorch's profiler writes with `profile_memory=True` and `export_chrome_trace`.
//!
//! Among its `traceEvents`, each one named `[memory]` is an allocation, or a free if its `Bytes`
//! are negative. The file is read as a stream, and only those events are kept.

use std::fmt;
use std::io::Read;

use device_arena::Trace;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::changes::{self, Change};
use super::device::{self, Device};
use super::json::{self, Scalar};

/// An allocation and a free for each of the most blocks.
const MAX_EVENTS: usize = 2 * Trace::MAX_BLOCKS;

/// The blocks of the device called `wanted`, or of the only device.
pub fn read(source: impl Read, wanted: Option<&str>) -> super::error::Result<Trace> {
    let Export { events: MemoryEvents(mut events) } = json::read(source)?;
    let device = device::choose(events.iter().map(|event| event.device), wanted)?
        .ok_or("the export has no memory events; profile with profile_memory=True")?;
    events.retain(|event| event.device == device);
    // Each thread's events are in order, but the file need not mix them so.
    events.sort_by(|a, b| a.time.total_cmp(&b.time));
    let change =
        |MemoryEvent { address, bytes, .. }| Change { address, size: bytes.try_into().ok() };
    Ok(changes::trace(events.into_iter().map(change))?)
}

#[derive(Deserialize)]
struct Export {
    #[serde(rename = "traceEvents")]
    events: MemoryEvents,
}

/// Other kinds of event may give these names to anything, so the types are checked later.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: Scalar,
    ts: Scalar,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "Bytes")]
    bytes: Scalar,
    #[serde(rename = "Addr")]
    address: Scalar,
    #[serde(rename = "Device Type")]
    kind: Scalar,
    #[serde(rename = "Device Id")]
    index: Scalar,
}

struct MemoryEvent {
    time: f64,
    device: Device,
    address: u64,
    bytes: i64,
}

impl Event {
    fn is_about_memory(&self) -> bool {
        matches!(&self.name, Scalar::Text(name) if name == "[memory]")
    }

    fn memory_event(&self) -> Option<MemoryEvent> {
        let Arguments { bytes, address, kind, index } = self.args.as_ref()?;
        let (integer, address) = (|value: &Scalar| value.number()?.as_i64(), address.number()?);
        Some(MemoryEvent {
            time: self.ts.number()?.as_f64()?,
            device: Device { kind: integer(kind)?, index: integer(index)? },
            address: address.as_u64().or(address.as_i64().map(i64::cast_unsigned))?,
            bytes: integer(bytes)?,
        })
    }

    /// Why an event about memory cannot be used.
    fn fault(&self) -> &'static str {
        match self.args {
            Some(Arguments { address: Scalar::Missing, bytes: Scalar::Number(_), .. }) => {
                "it is as old as 2021, when memory events had no `Addr`, so its frees cannot be matched with its allocations. Profile again with a newer PyTorch. The first such event ends"
            }
            _ => {
                "a memory event needs a number under ts, and whole ones in digits only under Addr, Bytes, Device Type and Device Id"
            }
        }
    }
}

struct MemoryEvents(Vec<MemoryEvent>);

impl<'de> Deserialize<'de> for MemoryEvents {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for MemoryEvents {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut events: A) -> Result<Self, A::Error> {
        while let Some(event) = events.next_element::<Event>()? {
            if !event.is_about_memory() {
                continue;
            }
            let event = event.memory_event().ok_or_else(|| Error::custom(event.fault()))?;
            if self.0.len() == MAX_EVENTS {
                return Err(Error::custom(format!("it has more than {MAX_EVENTS} memory events")));
            }
            self.0.try_reserve(1).map_err(Error::custom)?;
            self.0.extend((event.bytes != 0).then_some(event));
        }
        Ok(self)
    }
}
