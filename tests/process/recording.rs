//! A recording that reaches its limit.

use device_arena::{CpuDevice, Pool, Trace};

use crate::{MIB, alone, resident_peak};

#[test]
#[ignore = "needs ten seconds and 600 MiB"]
fn a_recording_that_stops_says_so_and_is_written_in_little_memory() {
    alone("true", || {
        let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
        let record = |blocks| {
            pool.start_recording();
            (0..blocks).for_each(|at| drop(pool.alloc(1000 + at % 5000).unwrap()));
        };
        record(Trace::MAX_BLOCKS + 1);
        let recorded = resident_peak();
        assert_eq!(pool.write_recording(std::io::sink()), Ok(false));
        let written = resident_peak();
        assert!(written < recorded + 4 * MIB, "{recorded}, then {written}");

        record(Trace::MAX_BLOCKS + 1);
        let trace = pool.finish_recording().unwrap();
        assert_eq!(trace.blocks().len(), Trace::MAX_BLOCKS);
        assert!(matches!(trace.warnings(), [only] if only.contains("stopped after 4000000")));
        let peaks = [recorded, written, resident_peak()].map(|bytes| bytes / MIB);
        println!("MiB at the peak, once recorded, written, and made a trace: {peaks:?}");
    });
}
