// Copies the units that `walk` describes from `source` to `target`, or writes zeros where `source`
// is null. Each side starts at the given offset of its buffer.

// The same as `Loops` on the host.
typedef struct {
    ulong unit, units, depth;
    struct { ulong count, source, target; } loops[33];
} Loops;

#define MOVE(type) *(global type *)(target + to) = source ? *(global const type *)(source + from) : (type)0

kernel void strided(global uchar *target, ulong to, global const uchar *source, ulong from, Loops walk) {
    ulong rest = get_global_id(0);
    if (rest >= walk.units) return;
    for (ulong i = 0; i < walk.depth; i++) {
        const ulong turn = rest % walk.loops[i].count;
        rest /= walk.loops[i].count;
        from += turn * walk.loops[i].source;
        to += turn * walk.loops[i].target;
    }
    switch (walk.unit) {
    case 1: MOVE(uchar); break;
    case 2: MOVE(ushort); break;
    case 4: MOVE(uint); break;
    case 8: MOVE(uint2); break;
    default: MOVE(uint4);
    }
}
