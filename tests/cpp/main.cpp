// The tests of the C++ header. They are one unit, since each costs seconds of every compiler.
#include "kv_cache.hpp"
#include "lifetimes.hpp"
#include "memory.hpp"

void *operator new(std::size_t size) {
    if (news_until_failure > 0 && --news_until_failure == 0) throw std::bad_alloc();
    void *bytes = std::malloc(std::max<std::size_t>(size, 1));
    if (bytes == nullptr) throw std::bad_alloc();
    return bytes;
}
void operator delete(void *bytes) noexcept { std::free(bytes); }
void operator delete(void *bytes, std::size_t) noexcept { std::free(bytes); }

int main() {
    an_error_carries_the_figures();
    a_device_is_trimmed_and_keeps_its_address_in_an_arena();
    wrapped_memory_is_pointed_elsewhere();
    zeroed_blocks_can_be_treated_as_one();
    a_scope_frees_its_own_blocks_and_shuts_its_parent();
    a_block_is_labelled_and_grows_in_place();
    a_batch_is_freed_at_once_and_no_owner_loses_its_memory();
    freeing_all_never_takes_a_block_of_another_thread();
    a_pool_sleeps_and_wakes_with_its_blocks();
    containers_use_an_arena_and_a_pool();
    containers_are_refused_memory_that_the_host_cannot_use();
    weights_are_viewed_in_their_file();
    a_name_is_not_cut_at_a_zero_byte();
    marians_workspace_grows_in_one_piece_and_never_moves();

    a_published_prefix_is_found_under_its_name_space_and_keys();
    a_batch_grows_and_is_described_to_a_kernel();
    an_admission_keeps_its_room_or_says_whether_to_wait();
    an_event_loop_is_woken_when_there_is_room();

    owners_move_and_leave_empty_ones();
    a_family_goes_in_every_order();
    an_arena_and_its_scopes_go_in_every_order();
    a_resource_outlives_its_scope_and_its_arena();
    a_childs_reservation_ends_with_it_although_a_block_stays();
    a_destroyed_pool_calls_no_hook_although_a_child_stays();
    a_destroyed_pool_calls_nothing_although_its_resource_stays();
    a_destroyed_pool_leaves_the_last_error_alone();
    a_sequence_keeps_the_raw_blocks_of_its_family();
    a_failure_of_any_new_loses_nothing();
    std::puts("c++: ok");
}
