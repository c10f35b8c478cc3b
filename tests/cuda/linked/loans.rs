//! Our tensors and KV planes as cudarc's slices.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use device_arena::interop::cuda_allocator::{lend, lend_plane};
use device_arena::{CpuDevice, CudaDevice, ErrorKind, KvCache, Pool};

use crate::{MIB, filled, holds, on_another_thread, serve};

linked! {
    fn dropping_the_slice_frees_nothing(driver) {
        let (pool, default) = serve(0, 8 * MIB);
        for stream in [default, CudaContext::new(0).unwrap().new_stream().unwrap()] {
            let ours = Arc::new(pool.zeros::<u8>(&[3]).unwrap());
            let [mut one, other] = [(); 2].map(|()| lend(&ours, &stream).unwrap());
            assert!(holds(&other, 0));
            on_another_thread(|| stream.memcpy_htod(&[1, 2, 3], &mut one).unwrap());
            drop((one, other));
            assert!(holds(&filled(&stream, 3, 9), 9));
            assert_eq!(Arc::into_inner(ours).unwrap().to_vec().unwrap(), [1, 2, 3]);
        }
        assert_eq!((pool.stats().live_bytes(), driver.count("cuMemFreeAsync")), (0, 0));
    }

    fn the_slice_keeps_the_tensor_and_its_pool(driver) {
        let (_served, stream) = serve(0, 8 * MIB);
        let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
        let mut slice = lend(&Arc::new(pool.zeros::<u8>(&[MIB]).unwrap()), &stream).unwrap();
        pool.trim().unwrap();
        drop(pool);
        assert!(holds(&slice, 0));
        stream.memset_zeros(&mut slice).unwrap();
        drop(slice);
        assert_eq!(driver.count("bytes"), 0);
    }

    fn the_next_block_waits_for_the_slices_work(_) {
        let (pool, stream) = serve(0, 2 * MIB);
        let mut slice = lend(&Arc::new(pool.zeros::<u8>(&[2 * MIB]).unwrap()), &stream).unwrap();
        on_another_thread(|| stream.memcpy_htod(&[1; 8], &mut slice).unwrap());
        drop(slice);
        assert_eq!(pool.zeros::<u8>(&[8]).unwrap().to_vec().unwrap(), [0; 8]);
    }

    fn an_empty_tensor_takes_no_other_blocks_address(_) {
        let (pool, stream) = serve(0, 2 * MIB);
        let first = filled(&stream, 1, 1);
        drop(lend(&Arc::new(pool.empty::<f32>(&[0]).unwrap()), &stream).unwrap());
        assert!(holds(&first, 1) && pool.stats().live_bytes() == 1);
    }

    fn a_plane_reaches_its_tokens_and_keeps_its_cache(_) {
        let (pool, stream) = serve(0, 8 * MIB);
        let cache = KvCache::builder(&pool, 2, 8).max_blocks(4).build().unwrap();
        // SAFETY: only the sequence's block and the null block are used.
        let mut values = unsafe { lend_plane::<u16>(&cache, 1, &stream) }.unwrap();
        assert_eq!(2 * values.len(), cache.block_count() * cache.block_stride() - 16 * 8);
        let mut sequence = cache.lookup(&[]);
        sequence.grow(2).unwrap();
        cache.use_on(&device_arena::Stream::from_cuda(&stream).unwrap()).unwrap();

        let second = (sequence.table()[0] as usize * cache.block_stride() + 8) / 2;
        stream.memcpy_htod(&[0x0707; 4], &mut values.slice_mut(second..second + 4)).unwrap();
        let mut token = [0; 8];
        sequence.token(1, 1).unwrap().copy_to_host(&mut token).unwrap();
        assert_eq!(token, [7; 8]);

        drop((sequence, cache));
        pool.trim().unwrap();
        assert_eq!(stream.clone_dtoh(&values.slice(..4)).unwrap(), [0; 4]);
        drop(values);
        pool.trim().unwrap();
        assert_eq!(pool.stats().held_bytes(), 0);
    }

    fn what_cudarc_cannot_use_is_refused(_) {
        let (pool, stream) = serve(0, 8 * MIB);
        let host = Pool::new(CpuDevice::new().unwrap()).unwrap();
        let far = Pool::new(CudaDevice::new(1).unwrap()).unwrap();
        let odd = KvCache::builder(&pool, 2, 3).block_tokens(1).build().unwrap();
        for refused in [
            lend(&Arc::new(host.zeros::<f32>(&[1]).unwrap()), &stream),
            lend(&Arc::new(far.zeros::<f32>(&[1]).unwrap()), &stream),
            // SAFETY: there will be no slice.
            unsafe { lend_plane(&odd, 1, &stream) },
            // SAFETY: as above.
            unsafe { lend_plane(&odd, 2, &stream) },
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}
