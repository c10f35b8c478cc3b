//! Reads what PyTorch's profiler writes with `profile_memory=True` and `export_chrome_trace`.
//!
//! Among its `traceEvents`, each one named `[memory]` is an allocation, or a free if its `Bytes`
//! are negative. The file is read as a stream, and only those events are kept.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::io::{BufReader, Read};

use device_arena::{Lifetime, Trace};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::Result;

/// An allocation and a free for each of the most blocks.
const MAX_EVENTS: usize = 2 * Trace::MAX_BLOCKS;

/// The blocks of the device called `wanted`, or of the only device. Time counts its events.
pub fn read(source: impl Read, wanted: Option<&str>) -> Result<Trace> {
    let Export { events: Changes(mut changes) } = serde_json::from_reader(BufReader::new(source))
        .map_err(|cause| {
        format!("cannot read this JSON as an export of PyTorch's profiler: {cause}")
    })?;
    let device = choose(&changes.iter().map(|change| change.device).collect(), wanted)?;
    changes.retain(|change| change.device == device);
    // Each thread's events are in order, but the file need not mix them so.
    changes.sort_by(|a, b| a.time.total_cmp(&b.time));

    let (mut blocks, mut live) = (Vec::new(), HashMap::new());
    let end = changes.len() as u64;
    for (time, change) in (0..).zip(changes) {
        // An address that is not live was allocated before the profiler started. One that is
        // allocated while live was freed on a thread that the profiler did not see.
        if let Some(at) = live.remove(&change.address) {
            let (lifetime, _): &mut (std::ops::Range<u64>, _) = &mut blocks[at];
            lifetime.end = time;
        }
        if change.bytes > 0 {
            live.insert(change.address, blocks.len());
            blocks.push((time..end, change.bytes as usize));
        }
    }
    let block = |(at, (time, size)): (usize, _)| Lifetime::new(at.to_string(), time, size);
    Ok(Trace::new(blocks.into_iter().enumerate().map(block))?)
}

fn choose(devices: &BTreeSet<Device>, wanted: Option<&str>) -> Result<Device> {
    let is_wanted = |device: &&Device| {
        let name = device.to_string();
        let kind = name.split(':').next().unwrap_or_default();
        wanted.is_none_or(|wanted| [&name, kind].iter().any(|n| n.eq_ignore_ascii_case(wanted)))
    };
    let names = devices.iter().map(Device::to_string).collect::<Vec<_>>().join(", ");
    match (&devices.iter().filter(is_wanted).collect::<Vec<_>>()[..], wanted) {
        ([device], _) => Ok(**device),
        _ if devices.is_empty() => {
            Err("the export has no memory events; profile with profile_memory=True".into())
        }
        ([], Some(wanted)) => {
            Err(format!("the export has no memory events on {wanted:?}, only on {names}").into())
        }
        _ => {
            Err(format!("the export has memory on {names}; choose one with --trace-device").into())
        }
    }
}

/// The number of a `c10::DeviceType`, and an index, which is negative if there is none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Device(i64, i64);

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("cpu"),
            1 => f.write_str("cuda"),
            6 => f.write_str("hip"),
            12 => f.write_str("xpu"),
            13 => f.write_str("mps"),
            other => write!(f, "type{other}"),
        }?;
        if self.1 < 0 { Ok(()) } else { write!(f, ":{}", self.1) }
    }
}

#[derive(Deserialize)]
struct Export {
    #[serde(rename = "traceEvents")]
    events: Changes,
}

/// Other kinds of event may give these names to anything, so the types are checked later.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: Value,
    ts: Value,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "Bytes")]
    bytes: Value,
    #[serde(rename = "Addr")]
    address: Value,
    #[serde(rename = "Device Type")]
    kind: Value,
    #[serde(rename = "Device Id")]
    index: Value,
}

/// An allocation or a free.
struct Change {
    time: f64,
    device: Device,
    address: u64,
    bytes: i64,
}

impl Event {
    fn change(&self) -> Option<Change> {
        let Arguments { bytes, address, kind, index } = self.args.as_ref()?;
        Some(Change {
            time: self.ts.as_f64()?,
            device: Device(kind.as_i64()?, index.as_i64()?),
            address: address.as_u64().or(address.as_i64().map(i64::cast_unsigned))?,
            bytes: bytes.as_i64()?,
        })
    }
}

struct Changes(Vec<Change>);

impl<'de> Deserialize<'de> for Changes {
    fn deserialize<D: Deserializer<'de>>(source: D) -> std::result::Result<Self, D::Error> {
        source.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Changes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(
        mut self,
        mut events: A,
    ) -> std::result::Result<Self, A::Error> {
        while let Some(event) = events.next_element::<Event>()? {
            if event.name != "[memory]" {
                continue;
            }
            let change = event.change().ok_or_else(|| {
                Error::custom(
                    "a memory event lacks one of ts, Addr, Bytes, Device Type and Device Id",
                )
            })?;
            if self.0.len() == MAX_EVENTS {
                return Err(Error::custom(format!("it has more than {MAX_EVENTS} memory events")));
            }
            self.0.try_reserve(1).map_err(Error::custom)?;
            self.0.extend((change.bytes != 0).then_some(change));
        }
        Ok(self)
    }
}
