//! Weights on their way to a GPU.

use device_arena::{Checkpoint, CudaDevice, Pool};

use crate::conformance::contents;
use crate::support::StandIn;

#[test]
fn weights_are_loaded_through_pinned_memory_and_the_last_piece_is_not_waited_for() {
    let driver = StandIn::start();
    let (large, mut data) = (9_000_001, vec![0; 9_000_005]);
    fastrand::Rng::with_seed(1).fill(&mut data);
    let header = serde_json::json!({
        "large": {"dtype": "U8", "shape": [large], "data_offsets": [0, large]},
        "small": {"dtype": "F32", "shape": [], "data_offsets": [large, large + 4]},
    })
    .to_string();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [&header.len().to_le_bytes(), header.as_bytes(), &data].concat())
        .unwrap();
    // SAFETY: nothing else has the file.
    let checkpoint = unsafe { Checkpoint::map(&file) }.unwrap();

    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let tensors = ["large", "small"].map(|name| checkpoint.load(name, &pool).unwrap());
    assert_eq!(driver.count("cuMemHostAlloc"), 2);
    assert!(driver.count("queued") > 0);
    drop(checkpoint);
    assert!(tensors.map(|tensor| contents(tensor.block().unwrap())).concat() == data);
}
