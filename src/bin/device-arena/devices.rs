//! `device-arena devices`.

use bytesize::ByteSize;

pub fn run() -> String {
    let line = |(id, description): (device_arena::DeviceId, String)| {
        let details = match device_arena::open(&id.to_string()) {
            Ok(device) => {
                let pages = match device.page_size() {
                    Some(page) => format!("returns pages of {}", ByteSize(page.get() as u64)),
                    None => "cannot return pages".to_owned(),
                };
                format!(
                    "capacity {}, alignment {}, {pages}",
                    ByteSize(device.capacity() as u64),
                    device.alignment()
                )
            }
            Err(error) => format!("cannot be opened: {error}"),
        };
        format!("{id:<10}{description}: {details}\n")
    };
    device_arena::device::available().into_iter().map(line).collect()
}
