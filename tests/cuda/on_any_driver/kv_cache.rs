//! A KV cache as a paged kernel reads it, and its blocks between streams.

use device_arena::{CpuDevice, CudaDevice, KvCache, Pool, Sequence};

use crate::conformance::{MIB, contents, pattern};
use crate::support::kernels::Kernels;
use crate::support::pinned;
use crate::{driver, second_stream};

const TOKEN_BYTES: usize = 384;

fn open(pool: &Pool) -> KvCache {
    KvCache::builder(pool, 4, TOKEN_BYTES).build().unwrap()
}

/// Adds tokens whose last plane has `bytes`.
fn append(sequence: &mut Sequence, bytes: &[u8]) {
    for token in bytes.chunks(TOKEN_BYTES) {
        sequence.grow(1).unwrap();
        sequence.token_mut(3, sequence.len() - 1).unwrap().copy_from_host(token).unwrap();
    }
}

#[test]
fn a_paged_kernel_gathers_each_sequence_of_a_batch() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    let (kernels, stream) = (Kernels::load(device.context()), device.cuda_stream().clone());
    let pool = Pool::builder(device).limit(16 * MIB).build().unwrap();
    let (cache, host) = (open(&pool), open(&Pool::new(pinned(MIB).unwrap()).unwrap()));

    // They share a block, copy one, take turns for more, and one has been away.
    let part = |seed| pattern(seed, 20 * TOKEN_BYTES);
    let mut first = cache.lookup(&[]);
    append(&mut first, &part(0));
    let mut second = first.fork();
    append(&mut second, &part(1));
    append(&mut first, &part(2));
    append(&mut second, &part(3));
    let mut third = second.fork();
    third.move_to(&host).and_then(|()| third.move_to(&cache)).unwrap();

    let batch = cache.batch(&pool, &[(&first, 0), (&second, 0), (&third, 0)]).unwrap();
    for (row, seeds) in [&[0, 2][..], &[0, 1, 3], &[0, 1, 3]].into_iter().enumerate() {
        let len = batch.lengths.to_vec().unwrap()[row] as usize * TOKEN_BYTES;
        let (mut target, mut sizes) = (pool.alloc(len).unwrap(), pool.empty(&[3]).unwrap());
        let words = [len, cache.block_tokens() * TOKEN_BYTES, cache.block_stride()];
        sizes.copy_from_host(&words.map(|word| word as u64)).unwrap();
        let table = batch.tables.view().narrow(0, row..row + 1).unwrap();
        let plane = cache.plane(3).unwrap().address().unwrap();
        kernels.paged(&stream, &mut target, plane, &table, &sizes);
        assert!(
            contents(target.view())
                == seeds.iter().flat_map(|&seed| part(seed)).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_block_is_reused_only_after_another_streams_work_on_it() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    let (kernels, second) = (Kernels::load(device.context()), second_stream(&device));
    let cache = open(&Pool::new(device).unwrap());
    let mut sequence = cache.lookup(&[]);
    sequence.grow(1).unwrap();
    let block = sequence.table()[0];
    cache.use_on(&second).unwrap();
    kernels.fill(second.as_cuda().unwrap(), &mut sequence.token_mut(0, 0).unwrap(), 7);

    sequence.truncate(0);
    sequence.grow(1).unwrap();
    cache.stream().unwrap().synchronize().and_then(|()| second.synchronize()).unwrap();
    assert_eq!(sequence.table(), [block]);
    assert_eq!(contents(sequence.token(0, 0).unwrap()), [0; TOKEN_BYTES]);
}

#[test]
fn a_block_is_spilled_after_the_work_on_it_and_before_its_reuse() {
    let _driver = driver();
    let lower_pools = [
        Pool::new(pinned(MIB).unwrap()),
        Pool::new(CpuDevice::new().unwrap()),
        Pool::new(CudaDevice::new(0).unwrap()),
    ];
    for far in lower_pools.map(Result::unwrap) {
        let device = CudaDevice::new(0).unwrap();
        let (kernels, second) = (Kernels::load(device.context()), second_stream(&device));
        let builder = KvCache::builder(&Pool::new(device).unwrap(), 4, TOKEN_BYTES).max_blocks(4);
        let cache = builder.spill_to(&open(&far)).build().unwrap();
        for (mark, found) in [(1, 0), (2, 0), (3, 0), (1, 48), (2, 48), (3, 48)] {
            let tokens = [u32::from(mark); 49];
            let mut sequence = cache.lookup(&tokens);
            assert_eq!(sequence.len(), found);
            for index in 0..found / 16 {
                assert!(contents(sequence.block(3, index).unwrap()) == [mark; 16 * TOKEN_BYTES]);
            }
            sequence.grow(49 - found).and_then(|()| cache.use_on(&second)).unwrap();
            for index in found / 16..4 {
                let mut block = sequence.block_mut(3, index).unwrap();
                kernels.fill(second.as_cuda().unwrap(), &mut block, mark);
            }
            sequence.publish(&tokens).unwrap();
        }
    }
}

#[test]
fn idle_blocks_keep_their_contents_when_they_are_packed_into_fewer_pages() {
    let _driver = driver();
    let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(16 * MIB).build().unwrap();
    let cache = KvCache::builder(&pool, 1, 128 << 10).block_tokens(1).build().unwrap();
    for token in 0..128 {
        let mut sequence = cache.lookup(&[]);
        sequence.grow(1).unwrap();
        sequence.token_mut(0, 0).unwrap().copy_from_host(&[token; 128 << 10]).unwrap();
        sequence.publish(&[token.into()]).unwrap();
    }
    // That leaves every fourth block of each page as the oldest.
    let kept = || (0..128u8).filter(|token| token % 4 > 0);
    kept().for_each(|token| drop(cache.lookup(&[token.into(), 0])));
    pool.alloc(4 * MIB).and_then(|mut block| block.zero()).unwrap();
    for token in kept() {
        let found = cache.lookup(&[token.into(), 0]);
        assert!(contents(found.token(0, 0).unwrap()) == [token; 128 << 10]);
    }
}

#[test]
fn a_request_has_the_room_that_it_was_admitted_with_and_finds_zeros_there() {
    let _driver = driver();
    for planes in [8, 11] {
        let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(64 * MIB).build().unwrap();
        let cache = KvCache::builder(&pool, planes, 512).build().unwrap();
        for _ in 0..2 {
            let (request, mut sequence) = cache.admit(&[], 8192).reserve(8 * MIB).build().unwrap();
            let _rest = pool.alloc(pool.available()).unwrap();
            sequence.grow(8192).and_then(|()| request.alloc(8 * MIB)).unwrap();
            assert!(cache.admit(&[], 1024).build().unwrap_err().is_temporary());

            for position in [0, 8190] {
                let mut token = sequence.token_mut(planes - 1, position).unwrap();
                assert_eq!(contents(token.view()), [0; 512]);
                token.copy_from_host(&[0xff; 512]).unwrap();
            }
            sequence.truncate(8190);
            sequence.grow(1).unwrap();
            assert_eq!(contents(sequence.token(planes - 1, 8190).unwrap()), [0; 512]);
        }
    }
}

#[test]
fn a_stream_that_was_named_once_comes_after_every_fill_and_copy() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    let (kernels, stream) = (Kernels::load(device.context()), second_stream(&device));
    let cache = KvCache::builder(&Pool::new(device).unwrap(), 1, 256).build().unwrap();
    cache.use_on(&stream).unwrap();
    let mut first = cache.lookup(&[]);
    first.grow(8).unwrap();
    kernels.fill(stream.as_cuda().unwrap(), &mut first.block_mut(0, 0).unwrap(), 1);
    let mut beam = first.fork();
    beam.grow(8).unwrap();
    kernels.fill(stream.as_cuda().unwrap(), &mut beam.block_mut(0, 0).unwrap(), 2);
    assert!(contents(first.block(0, 0).unwrap()) == [1; 8 * 256]);
    assert!(contents(beam.block(0, 0).unwrap()) == [2; 16 * 256]);
}
