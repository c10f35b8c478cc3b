// The KV cache, as an engine in C would use it.
#include "expect.h"

enum { PLANES = 4, TOKEN_BYTES = 4096, BLOCK_TOKENS = 16, LIMIT = 4 << 20, PROMPT = 40 };
enum { STRIDE = PLANES * TOKEN_BYTES * BLOCK_TOKENS, BLOCKS = LIMIT / STRIDE };

static uint32_t prompt[PROMPT];

static da_kv_cache *new_cache(da_pool **pool) {
    const da_kv_options options = {.struct_size = sizeof options};
    da_device *device;
    da_kv_cache *cache;
    OK(da_device_open("cpu", NULL, &device));
    OK(da_pool_create(device, LIMIT, pool));
    OK(da_device_destroy(device));
    OK(da_kv_cache_create(*pool, PLANES, TOKEN_BYTES, &options, &cache));
    return cache;
}

static void destroy(da_kv_cache *cache, da_pool *pool) {
    OK(da_pool_destroy(pool));
    OK(da_kv_cache_destroy(cache));
}

static da_kv_stats stats_of(const da_kv_cache *cache) {
    da_kv_stats stats = {.struct_size = sizeof stats};
    OK(da_kv_cache_get_stats(cache, &stats));
    return stats;
}

static size_t len_of(const da_sequence *sequence) {
    size_t len;
    OK(da_sequence_len(sequence, &len));
    return len;
}

static uint32_t block_of(const da_sequence *sequence, size_t index) {
    const uint32_t *table;
    size_t len;
    OK(da_sequence_table(sequence, &table, &len));
    EXPECT(index < len);
    return table[index];
}

static void put(da_sequence *sequence, size_t position, int value) {
    void *token;
    OK(da_sequence_token_mut(sequence, PLANES - 1, position, &token));
    memset(token, value, TOKEN_BYTES);
}

static int get(const da_sequence *sequence, size_t position) {
    const void *token;
    OK(da_sequence_token(sequence, PLANES - 1, position, &token));
    return ((const unsigned char *)token)[TOKEN_BYTES - 1];
}

// A sequence whose tokens hold their positions plus 1.
static da_sequence *prefilled(const da_kv_cache *cache, const char *name_space) {
    da_sequence *sequence;
    OK(da_kv_cache_lookup(cache, name_space, prompt, PROMPT, &sequence));
    const size_t found = len_of(sequence);
    OK(da_sequence_grow(sequence, PROMPT - found));
    for (size_t at = found; at < PROMPT; at++) put(sequence, at, (int)at + 1);
    return sequence;
}

static size_t hits(const da_kv_cache *cache, const char *name_space) {
    da_sequence *sequence;
    OK(da_kv_cache_lookup(cache, name_space, prompt, PROMPT, &sequence));
    const size_t len = len_of(sequence);
    EXPECT(len == 0 || get(sequence, len - 1) == (int)len);
    OK(da_sequence_destroy(sequence));
    return len;
}

static void publish(const da_kv_cache *cache, const char *name_space) {
    da_sequence *sequence = prefilled(cache, name_space);
    OK(da_sequence_publish(sequence, prompt, PROMPT));
    OK(da_sequence_destroy(sequence));
}

static void prefixes_are_found_in_their_name_space_until_they_give_way(void) {
    da_pool *pool;
    da_kv_cache *cache = new_cache(&pool);
    void *all;
    publish(cache, NULL);
    EXPECT(hits(cache, "") == 32 && hits(cache, "adapter") == 0);
    const da_kv_stats stats = stats_of(cache);
    EXPECT(stats.live_blocks == 0 && stats.idle_blocks == 2 && stats.spare_blocks == 1);
    EXPECT(stats.prompt_tokens == 3 * PROMPT && stats.hit_tokens == 32);

    publish(cache, "adapter");
    OK(da_kv_cache_clear_name_space(cache, NULL));
    EXPECT(hits(cache, NULL) == 0 && hits(cache, "adapter") == 32);
    OK(da_kv_cache_clear(cache));
    EXPECT(hits(cache, "adapter") == 0);

    publish(cache, NULL);
    OK(da_pool_alloc(pool, LIMIT, 0, &all));
    EXPECT(hits(cache, NULL) == 0 && stats_of(cache).evictions == 2);
    destroy(cache, pool);
}

static void a_fork_is_copied_on_write_cut_and_moved(void) {
    da_pool *pool, *other_pool;
    da_kv_cache *cache = new_cache(&pool), *other = new_cache(&other_pool);
    da_sequence *first = prefilled(cache, NULL), *beam;
    const void *token;
    size_t start;
    OK(da_sequence_fork(first, &beam));
    put(beam, 39, 99);
    EXPECT(get(first, 39) == 40 && get(beam, 39) == 99 && get(beam, 38) == 39);
    EXPECT(block_of(beam, 1) == block_of(first, 1) && block_of(beam, 2) != block_of(first, 2));

    OK(da_sequence_truncate(beam, 30));
    OK(da_sequence_forget_before(beam, 20));
    OK(da_sequence_start(beam, &start));
    EXPECT(start == 20 && len_of(beam) == 30);
    INVALID(da_sequence_token(beam, 0, 19, &token), "20..30");
    EXPECT(token == NULL);

    OK(da_sequence_move_to(first, other));
    EXPECT(stats_of(cache).live_blocks == 1 && stats_of(other).live_blocks == 3);
    INVALID(da_kv_cache_grow(cache, &first, (size_t[]){1}, 1), "another KV cache");
    destroy(cache, pool);
    destroy(other, other_pool);
    EXPECT(get(first, 39) == 40 && get(beam, 29) == 30);
    OK(da_sequence_destroy(first));
    OK(da_sequence_destroy(beam));
}

static void a_batch_grows_whole_or_not_at_all(void) {
    da_pool *pool;
    da_kv_cache *cache = new_cache(&pool);
    da_sequence *batch[2] = {prefilled(cache, NULL)};
    size_t available, needed, room, tokens[2] = {8, (BLOCKS - 3) * BLOCK_TOKENS + 1};
    OK(da_kv_cache_lookup(cache, NULL, NULL, 0, &batch[1]));
    OK(da_kv_cache_available_blocks(cache, &available));
    OK(da_kv_cache_blocks_needed(cache, batch, tokens, 2, &needed));
    OK(da_sequence_room(batch[1], &room));
    EXPECT(available == BLOCKS - 3 && needed == available + 1 && room == tokens[1] - 1);
    EXPECT(da_kv_cache_grow(cache, batch, tokens, 2) == DA_OUT_OF_MEMORY);
    EXPECT(len_of(batch[0]) == PROMPT && len_of(batch[1]) == 0);
    tokens[1] = room;
    OK(da_kv_cache_grow(cache, batch, tokens, 2));
    EXPECT(len_of(batch[0]) == 48 && len_of(batch[1]) == room && get(batch[1], room - 1) == 0);
    for (int at = 0; at < 2; at++) OK(da_sequence_destroy(batch[at]));
    destroy(cache, pool);
}

static void a_kernel_finds_each_token_from_the_tables(void) {
    da_pool *pool;
    da_kv_cache *cache = new_cache(&pool);
    da_sequence *batch[2] = {prefilled(cache, NULL)};
    const size_t tokens[2] = {1, 2};
    int32_t tables[2][4], lengths[2] = {-1, -1};
    int64_t slots[3];
    size_t stride;
    void *base;
    OK(da_kv_cache_lookup(cache, NULL, NULL, 0, &batch[1]));
    da_kv_tables step = {.struct_size = sizeof step, .sequences = 2, .width = 4, .tokens = 3,
                         .padded = *tables, .lengths = lengths, .slots = slots};
    INVALID(da_kv_cache_write_tables(cache, batch, tokens, 2, &step), "grow it");
    EXPECT(lengths[0] == -1);
    OK(da_kv_cache_grow(cache, batch, tokens, 2));
    OK(da_kv_cache_write_tables(cache, batch, tokens, 2, &step));
    uint32_t null;
    OK(da_kv_cache_null_block(cache, &null));
    EXPECT(lengths[0] == 41 && lengths[1] == 2 && tables[1][3] == (int32_t)null);

    OK(da_kv_cache_plane(cache, PLANES - 1, &base));
    OK(da_kv_cache_block_stride(cache, &stride));
    EXPECT(stride == STRIDE);
    unsigned char *plane = base;
    for (int at = 0; at < PROMPT; at++) {
        const size_t block = (size_t)tables[0][at / BLOCK_TOKENS];
        EXPECT(plane[block * stride + at % BLOCK_TOKENS * TOKEN_BYTES] == at + 1);
    }
    for (int at = 0; at < 3; at++) {
        const size_t block = (size_t)slots[at] / BLOCK_TOKENS;
        memset(plane + block * stride + slots[at] % BLOCK_TOKENS * TOKEN_BYTES, 70 + at, TOKEN_BYTES);
    }
    EXPECT(get(batch[0], 40) == 70 && get(batch[1], 0) == 71 && get(batch[1], 1) == 72);
    for (int at = 0; at < 2; at++) OK(da_sequence_destroy(batch[at]));
    destroy(cache, pool);
}

static void mixed_layers_with_a_key_come_back_from_lower_tiers(void) {
    da_pool *pool, *far;
    da_kv_cache *unused = new_cache(&pool), *lower[2] = {new_cache(&far)}, *caches[2];
    const size_t sizes[PLANES] = {64, 64, 128, TOKEN_BYTES}, grown[2] = {PROMPT, PROMPT};
    da_kv_options options = {.struct_size = sizeof options, .spill_to = lower[0]};
    OK(da_kv_cache_create(pool, PLANES, TOKEN_BYTES, &options, &caches[0]));
    INVALID(da_kv_cache_create(pool, PLANES, TOKEN_BYTES, &options, &caches[1]), "for each");
    options = (da_kv_options){.struct_size = sizeof options, .plane_token_bytes = sizes};
    OK(da_kv_cache_create(far, PLANES, 0, &options, &lower[1]));
    options.window = 16;
    options.spill_to = lower[1];
    OK(da_kv_cache_create(pool, PLANES, 0, &options, &caches[1]));

    const da_kv_cache *both[2] = {caches[0], caches[1]};
    da_prompt_key image = {.start = 20, .end = 30, .bytes = "cat", .len = 3};
    const da_prompt asked = {sizeof asked, prompt, PROMPT, "tenant", &image, 1, 0};
    da_sequence *parts[2];
    size_t len;
    void *all;
    OK(da_prompt_lookup(&asked, both, 2, parts));
    EXPECT(da_sequence_grow_all(parts, (size_t[]){1, SIZE_MAX}, 2) == DA_OUT_OF_MEMORY);
    OK(da_sequence_grow_all(parts, grown, 2));
    for (int part = 0; part < 2; part++) {
        put(parts[part], 31, 50 + part);
        OK(da_sequence_publish(parts[part], prompt, PROMPT));
        INVALID(da_sequence_add_key(parts[part], &image), "published");
        OK(da_sequence_deduplicate(parts[part], &len));
        EXPECT(len == 0 && len_of(parts[part]) == PROMPT);
        OK(da_sequence_destroy(parts[part]));
    }
    OK(da_pool_alloc(pool, LIMIT, 0, &all));
    OK(da_pool_free(pool, all));
    image.bytes = "dog";
    OK(da_prompt_peek(&asked, both, 2, &len));
    EXPECT(len == 16 && stats_of(caches[0]).spills == 2);

    image.bytes = "cat";
    OK(da_prompt_lookup(&asked, both, 2, parts));
    OK(da_sequence_left_out(parts[1], &len));
    EXPECT(len == 16 && get(parts[0], 31) == 50 && get(parts[1], 31) == 51);
    EXPECT(stats_of(caches[0]).lower_hit_tokens == 32 && stats_of(caches[1]).lower_hit_tokens == 16);
    for (int part = 0; part < 2; part++) OK(da_sequence_destroy(parts[part]));
    INVALID(da_prompt_lookup(&asked, (const da_kv_cache *[]){caches[0], NULL}, 2, parts), "null");
    EXPECT(parts[0] == NULL);
    for (int part = 0; part < 2; part++) OK(da_kv_cache_destroy(caches[part]));
    OK(da_kv_cache_destroy(lower[1]));
    destroy(lower[0], far);
    destroy(unused, pool);
}

static void tables_fill_arrays_of_a_fixed_size(void) {
    const da_kv_options options = {.struct_size = sizeof options, .max_blocks = 9, .null_block = 1};
    da_pool *pool;
    da_kv_cache *plain = new_cache(&pool), *cache;
    OK(da_kv_cache_create(pool, PLANES, TOKEN_BYTES, &options, &cache));
    uint32_t null, none;
    size_t count;
    OK(da_kv_cache_null_block(cache, &null));
    OK(da_kv_cache_null_block(plain, &none));
    OK(da_kv_cache_block_count(cache, &count));
    EXPECT(null == 0 && none == DA_NO_BLOCK && count == 9);

    da_sequence *sequence = prefilled(cache, NULL);
    int32_t padded[2][4], indptr[3] = {-1}, last[2];
    int64_t slots[2];
    da_kv_tables tables = {.struct_size = sizeof tables, .sequences = 2, .width = 2, .tokens = 2,
                           .padded = *padded, .indptr = indptr, .last_page_len = last, .slots = slots};
    INVALID(da_kv_cache_write_tables(cache, &sequence, (size_t[]){1}, 1, &tables), "`width`");
    EXPECT(indptr[0] == -1);
    tables.width = 4;
    OK(da_kv_cache_write_tables(cache, &sequence, (size_t[]){1}, 1, &tables));
    EXPECT(padded[0][2] == 3 && padded[0][3] == 0 && padded[1][0] == 0 && indptr[2] == 3);
    EXPECT(last[0] == 8 && last[1] == 0 && slots[0] == 3 * 16 + 7 && slots[1] == -1);
    OK(da_sequence_destroy(sequence));
    OK(da_kv_cache_destroy(cache));
    destroy(plain, pool);
}

static void count_wake(void *wakes) { ++*(int *)wakes; }

static void a_request_is_admitted_whole_or_waits_in_line(void) {
    da_pool *pool, *request, *next, *child;
    da_kv_cache *cache = new_cache(&pool);
    const da_kv_cache *caches[] = {cache};
    const da_prompt asked = {.struct_size = sizeof asked, .tokens = prompt, .len = PROMPT};
    const da_admit_options options = {.struct_size = sizeof options, .reserve = STRIDE};
    const size_t most = (BLOCKS - 2) * BLOCK_TOKENS; /* less the reserve and the null block */
    da_sequence *first, *second;
    OK(da_prompt_admit(&asked, caches, 1, most, &options, &request, &first));
    OK(da_sequence_grow(first, most));
    OK(da_sequence_publish(first, prompt, PROMPT));
    FAILS(da_prompt_admit(&asked, caches, 1, most, NULL, &next, &second), DA_OUT_OF_MEMORY, "admit");
    EXPECT(da_last_error_is_temporary() && next == NULL && second == NULL);
    FAILS(da_prompt_admit(&asked, caches, 1, 2 * most, NULL, &next, &second), DA_OUT_OF_MEMORY, "ever");
    EXPECT(!da_last_error_is_temporary());
    INVALID(da_prompt_admit(&asked, NULL, 0, 1, NULL, &next, NULL), "caches[0]");

    int wakes = 0;
    da_wait *gone, *wait;
    const da_child_options all = {.struct_size = sizeof all, .reserve = LIMIT};
    OK(da_pool_begin_child(pool, &all, count_wake, &wakes, &gone));
    OK(da_wait_poll(gone, &child, NULL));
    OK(da_prompt_begin_admission(&asked, caches, 1, most, NULL, count_wake, &wakes, &wait));
    OK(da_wait_poll(wait, &next, &second));
    EXPECT(child == NULL && next == NULL && wakes == 0);
    OK(da_wait_destroy(gone));
    OK(da_sequence_destroy(first));
    OK(da_pool_destroy(request));
    OK(da_wait_poll(wait, &next, &second));
    EXPECT(wakes == 1 && next != NULL && len_of(second) == 32);
    INVALID(da_wait_poll(wait, &child, &first), "already");
    OK(da_wait_destroy(wait));
    OK(da_sequence_destroy(second));
    OK(da_pool_destroy(next));
    destroy(cache, pool);
}

static void mistakes_are_errors(void) {
    const da_kv_options small = {.struct_size = sizeof small, .block_tokens = 4, .max_blocks = 2};
    da_pool *pool;
    da_kv_cache *cache = new_cache(&pool), *other;
    da_sequence *sequence = prefilled(cache, NULL), *second;
    const size_t ones[2] = {1, 1};
    int32_t word;
    void *base;
    INVALID(da_kv_cache_create(pool, 0, 1, NULL, &other), "may be 0");
    FAILS(da_kv_cache_create(pool, SIZE_MAX, 2, NULL, &other), DA_OVERFLOW, "overflows");
    OK(da_kv_cache_create(pool, PLANES, TOKEN_BYTES, &small, &other));
    INVALID(da_sequence_move_to(sequence, other), "cannot move");
    OK(da_kv_cache_lookup(other, NULL, NULL, 0, &second));
    OK(da_sequence_grow(second, 8));
    EXPECT(da_sequence_grow(second, 1) == DA_OUT_OF_MEMORY);
    OK(da_sequence_destroy(second));
    OK(da_kv_cache_destroy(other));

    INVALID(da_kv_cache_grow(cache, (da_sequence *[]){sequence, sequence}, ones, 2), "twice");
    INVALID(da_kv_cache_grow(cache, (da_sequence *[]){sequence, NULL}, ones, 2), "null");
    INVALID(da_kv_cache_grow(cache, &sequence, NULL, 1), "`tokens` is null");
    OK(da_kv_cache_grow(cache, NULL, NULL, 0));
    da_kv_tables tables = {.struct_size = sizeof tables};
    OK(da_kv_cache_write_tables(cache, NULL, NULL, 0, &tables));
    INVALID(da_kv_cache_write_tables(cache, NULL, NULL, 0, NULL), "`tables` is null");
    tables.sequences = tables.tokens = 1;
    tables.width = SIZE_MAX;
    FAILS(da_kv_cache_write_tables(cache, &sequence, ones, 1, &tables), DA_OVERFLOW, "overflow");
    INVALID(da_kv_cache_lookup(cache, "\xff", NULL, 0, &second), "UTF-8");
    INVALID(da_kv_cache_lookup(cache, NULL, NULL, 1, &second), "`prompt` is null");
    INVALID(da_kv_cache_lookup(NULL, NULL, NULL, 0, &second), "`cache` is null");
    INVALID(da_kv_cache_plane(cache, PLANES, &base), "plane 4");
    INVALID(da_kv_cache_use_on(cache, &word), "no streams");
    OK(da_kv_cache_use_on(cache, NULL));
    INVALID(da_sequence_token_mut(sequence, 0, PROMPT, &base), "position 40");
    EXPECT(da_sequence_grow(sequence, SIZE_MAX) == DA_OUT_OF_MEMORY && len_of(sequence) == PROMPT);
    OK(da_sequence_truncate(sequence, 10));
    INVALID(da_sequence_publish(sequence, prompt, 11), "cannot publish");
    OK(da_sequence_destroy(sequence));
    INVALID(da_sequence_destroy(sequence), "destroyed already");
    destroy(cache, pool);
}

int main(void) {
    for (uint32_t at = 0; at < PROMPT; at++) prompt[at] = 1000 + at;
    prefixes_are_found_in_their_name_space_until_they_give_way();
    a_fork_is_copied_on_write_cut_and_moved();
    a_batch_grows_whole_or_not_at_all();
    a_kernel_finds_each_token_from_the_tables();
    mixed_layers_with_a_key_come_back_from_lower_tiers();
    tables_fill_arrays_of_a_fixed_size();
    a_request_is_admitted_whole_or_waits_in_line();
    mistakes_are_errors();
    return 0;
}
