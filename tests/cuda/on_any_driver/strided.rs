//! Strided copies, which run a kernel of the crate's own.

use device_arena::{Arena, CudaDevice, ErrorKind};

use crate::support::kernels::capture;
use crate::{driver, layouts};

#[test]
fn random_layouts_match_the_host() {
    let _driver = driver();
    layouts::random_layouts_match_the_host(CudaDevice::new(0).unwrap());
}

#[test]
fn a_graph_can_hold_the_first_strided_copy_on_the_gpu_but_none_to_the_host() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (mut x, mut y) = (arena.empty::<u8>(&[3, 4]).unwrap(), arena.empty::<u8>(&[4, 3]).unwrap());
    let (graph, to_host) = capture(arena.device().cuda_stream(), || {
        let transposed = x.view().transpose(0, 1).unwrap();
        y.copy_from(&transposed).unwrap();
        transposed.to_vec()
    });
    assert_eq!(to_host.unwrap_err().kind(), ErrorKind::Capturing);
    x.copy_from_host(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]).unwrap();
    graph.launch().unwrap();
    assert_eq!(y.to_vec().unwrap(), [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]);
}
