//! A recording that reaches its limit.

use std::io;

use device_arena::{CpuDevice, Error, ErrorKind, Pool, Trace};

use crate::{MIB, alone, resident_peak};

/// Counts the lines that are written to it.
struct Lines(usize);

impl io::Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.iter().filter(|&&byte| byte == b'\n').count();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn assert_cut_short(error: &Error) {
    assert_eq!(error.kind(), ErrorKind::Overflow);
    assert!(error.to_string().contains("stopped after 4000000"), "{error}");
}

#[test]
#[ignore = "needs ten seconds and 600 MiB"]
fn a_recording_that_stops_is_an_error_and_is_written_in_little_memory() {
    alone("true", || {
        let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
        let record = |blocks| {
            pool.start_recording();
            (0..blocks).for_each(|at| drop(pool.alloc(1000 + at % 5000).unwrap()));
        };
        record(Trace::MAX_BLOCKS + 1);
        let (recorded, mut lines) = (resident_peak(), Lines(0));
        assert_cut_short(&pool.write_recording(&mut lines).unwrap_err());
        assert_eq!(lines.0, 1 + Trace::MAX_BLOCKS);
        let written = resident_peak();
        assert!(written < recorded + 4 * MIB, "{recorded}, then {written}");

        record(Trace::MAX_BLOCKS + 1);
        assert_cut_short(&pool.finish_recording().unwrap_err());

        record(Trace::MAX_BLOCKS);
        assert_eq!(pool.finish_recording().unwrap().blocks().len(), Trace::MAX_BLOCKS);
        let peaks = [recorded, written, resident_peak()].map(|bytes| bytes / MIB);
        println!("MiB at the peak, once recorded, written, and made a trace: {peaks:?}");
    });
}
