//! A child pool for each request.

use device_arena::Pool;

use crate::support::{MIB, Table, new_pool, race, resident};

const REQUESTS: usize = 2000;

/// Makes a child with a reservation, serves so many blocks from it, and drops it.
fn request(pool: &Pool, blocks: usize) {
    let child = pool.child().limit(16 * MIB).reserve(8 * MIB).build().unwrap();
    (0..blocks).for_each(|at| drop(child.alloc(MIB >> (at % 8)).unwrap()));
}

pub fn one_for_each_request() {
    let columns = ["no block", "1 block", "100 blocks", "available()", "KiB for each"];
    let mut table = Table::new("µs to make, use and drop a child", &columns, 2);
    for count in [1, 100_000] {
        let (pool, before) = (new_pool(), resident());
        let open = |_| {
            let child = pool.child().build().unwrap();
            (child.alloc(4096).unwrap(), child)
        };
        let _open: Vec<_> = (0..count).map(open).collect();
        let each = (resident() - before) as f64 / 1024.0 / count as f64;
        request(&pool, 8);
        let pool = &pool;
        let run = |blocks| Box::new(move || (0..REQUESTS).for_each(|_| request(pool, blocks))) as _;
        let ask = move || (0..REQUESTS).for_each(|_| _ = std::hint::black_box(pool.available()));
        let times = race(9, &mut [run(0), run(1), run(100), Box::new(ask)]);
        let micros = times.iter().map(|time| time.median * 1e6 / REQUESTS as f64);
        table.row(&format!("beside {count} open"), micros.chain([each]).collect());
    }
}
