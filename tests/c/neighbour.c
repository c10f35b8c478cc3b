// Links the static library whole, beside another Rust library.
#include <stdbool.h>

#include "expect.h"

bool neighbour_catches_a_panic(void);

int main(void) {
    size_t size;
    EXPECT(neighbour_catches_a_panic());
    INVALID(da_parse_size("many", &size), "not a size");
    return 0;
}
