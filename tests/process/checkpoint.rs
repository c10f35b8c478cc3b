//! The resident memory that loading weights takes, the mapped file included.

use std::io::Write;

use device_arena::{Checkpoint, CpuDevice, Pool};

use crate::{MIB, alone, resident_peak};

const WEIGHTS: usize = 128 * MIB;

/// Half of the weights are one tensor and the rest are small, in an order that is not their names'.
/// Byte `n` of the weights is `n % 251`, and no tensor is aligned.
fn checkpoint() -> Checkpoint {
    let small = WEIGHTS / 2 / 256;
    let ranges = (0..256).map(|at| (at * small, (at + 1) * small)).chain([(WEIGHTS / 2, WEIGHTS)]);
    let entries = ranges.map(|(start, end)| {
        let dims = [(end - start) / 4];
        format!(r#""{start}":{{"dtype":"F32","shape":{dims:?},"data_offsets":[{start},{end}]}}"#)
    });
    let header = format!("{:59999}", format!("{{{}}}", Vec::from_iter(entries).join(",")));
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    let pattern = Vec::from_iter(0..251).repeat(4096);
    for start in (0..WEIGHTS).step_by(pattern.len()) {
        file.write_all(&pattern[..pattern.len().min(WEIGHTS - start)]).unwrap();
    }
    // SAFETY: nothing else has the file, and removing a mapped one leaves its bytes as they are.
    unsafe { Checkpoint::map(file.path()).unwrap() }
}

fn check_all<T>(copy: impl Fn(&Checkpoint, &str) -> T, bytes: impl Fn(&T) -> &[u8]) {
    let (checkpoint, before) = (checkpoint(), resident_peak());
    let tensors = Vec::from_iter(checkpoint.names().map(|name| copy(&checkpoint, name)));
    let ratio = (resident_peak() - before) as f64 / WEIGHTS as f64;
    assert!((0.95..1.15).contains(&ratio), "{ratio} times the weights");
    let pattern = Vec::from_iter(0..251).repeat(100);
    for (name, tensor) in checkpoint.names().zip(&tensors) {
        let expected = &pattern[name.parse::<usize>().unwrap() % 251..];
        assert!(bytes(tensor).chunks(251 * 99).all(|part| expected.starts_with(part)), "{name}");
    }
}

#[test]
fn loading_weights_into_a_pool_takes_little_more_than_their_size() {
    alone("true", || {
        let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
        check_all(
            |checkpoint, name| checkpoint.load(name, &pool).unwrap(),
            |tensor| tensor.block().unwrap().into_slice().unwrap(),
        );
    });
}

#[test]
fn so_does_copying_those_that_are_misaligned() {
    alone("true", || {
        check_all(
            |checkpoint, name| checkpoint.tensor(name).unwrap(),
            |tensor| tensor.block().unwrap().into_slice().unwrap(),
        );
    });
}
