//! PyTorch's devices, and the choice of one with `--trace-device`.

use std::collections::BTreeSet;
use std::fmt;

/// A message names no more devices than this.
const NAMED: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    /// The number of a `c10::DeviceType`.
    pub kind: i64,
    /// Negative if there is none.
    pub index: i64,
}

impl Device {
    pub fn cuda(index: i64) -> Self {
        Self { kind: 1, index }
    }

    /// Whether `name` is this device, as `cuda:0`, or its kind, as `cuda`.
    fn is_called(self, name: &str) -> bool {
        [self, Self { index: -1, ..self }]
            .iter()
            .any(|own| own.to_string().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            0 => f.write_str("cpu"),
            1 => f.write_str("cuda"),
            6 => f.write_str("hip"),
            12 => f.write_str("xpu"),
            13 => f.write_str("mps"),
            other => write!(f, "type{other}"),
        }?;
        if self.index < 0 { Ok(()) } else { write!(f, ":{}", self.index) }
    }
}

/// The one of `devices` that is called `wanted`, or the only one. `None` if there are none at all.
/// A device may be listed many times.
pub fn choose(
    devices: impl Iterator<Item = Device>,
    wanted: Option<&str>,
) -> Result<Option<Device>, String> {
    // No more of either are kept than a message needs.
    let (mut seen, mut matches, mut last) = (BTreeSet::new(), BTreeSet::new(), None);
    for device in devices.filter(|&device| last.replace(device) != Some(device)) {
        if seen.len() <= NAMED {
            seen.insert(device);
        }
        if matches.len() < 2 && wanted.is_none_or(|name| device.is_called(name)) {
            matches.insert(device);
        }
    }
    if matches.len() == 1 || seen.is_empty() {
        return Ok(matches.pop_first());
    }
    let mut names = Vec::from_iter(seen.iter().take(NAMED).map(Device::to_string)).join(", ");
    if seen.len() > NAMED {
        names += " and more";
    }
    Err(match wanted.filter(|_| matches.is_empty()) {
        Some(wanted) => format!("the file has no memory events on {wanted:?}, only on {names}"),
        None => format!("the file has memory on {names}; choose one with --trace-device"),
    })
}
