//! Tensors in kernels and in cudarc's copies.

use device_arena::{Arena, Bf16, CudaDevice, F16, Pool};

use crate::conformance::{MIB, contents, pattern};
use crate::driver;
use crate::support::kernels::Kernels;

#[test]
fn a_kernel_reads_a_strided_tensor_through_its_shape_block() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (kernels, stream) = (Kernels::load(arena.device().context()), arena.device().cuda_stream());
    let mut x = arena.empty::<f32>(&[2, 3, 4]).unwrap();
    x.copy_from_host(&(0..24u8).map(f32::from).collect::<Vec<_>>()).unwrap();
    let part = x.view().narrow(2, 1..3).unwrap().narrow(1, 1..3).unwrap();
    let descriptor = arena.shape_block(part.shape()).unwrap();
    let mut y = arena.zeros::<f32>(part.dims()).unwrap();
    kernels.gather(stream, &mut y, &part, &descriptor.block().unwrap());
    assert_eq!(y.to_vec().unwrap(), [5.0, 6.0, 9.0, 10.0, 17.0, 18.0, 21.0, 22.0]);
}

#[test]
fn a_kernel_reads_across_pages_that_separate_growths_mapped() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let (kernels, stream) = (Kernels::load(arena.device().context()), arena.device().cuda_stream());
    arena.alloc(MIB).unwrap();
    let mut source = arena.alloc(5 * MIB).unwrap();
    source.copy_from_host(&pattern(1, 5 * MIB)).unwrap();
    let mut target = arena.alloc(5 * MIB).unwrap();
    kernels.copy(stream, &mut target, &source);
    assert!(contents(target.view()) == pattern(1, 5 * MIB));
}

#[test]
fn cudarc_copies_and_fills_tensors_of_an_arena_and_a_pool() {
    let _driver = driver();
    let arena = Arena::new(CudaDevice::new(0).unwrap());
    let stream = arena.device().cuda_stream();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let (mut x, mut y) = (arena.empty::<F16>(&[3]).unwrap(), pool.empty::<F16>(&[3]).unwrap());
    let values = [F16(1), F16(2), F16(3)];
    stream.memcpy_htod(&values, &mut x.cuda_operand_mut(stream).unwrap()).unwrap();
    let mut target = y.cuda_operand_mut(stream).unwrap();
    stream.memcpy_dtod(&x.cuda_operand(stream).unwrap(), &mut target).unwrap();
    assert_eq!(y.to_vec().unwrap(), values);

    let mut z = arena.empty::<Bf16>(&[2]).unwrap();
    z.copy_from_host(&[Bf16(7); 2]).unwrap();
    stream.memset_zeros(&mut z.cuda_operand_mut(stream).unwrap()).unwrap();
    assert_eq!(stream.clone_dtoh(&z.cuda_operand(stream).unwrap()).unwrap(), [Bf16(0); 2]);
}
