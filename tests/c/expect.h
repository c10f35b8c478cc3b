#ifndef EXPECT_H
#define EXPECT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device_arena.h"

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition, da_last_error());  \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) EXPECT((call) == DA_OK)
#define FAILS(call, status, word) EXPECT((call) == (status) && strstr(da_last_error(), word))
#define INVALID(call, word) FAILS(call, DA_INVALID_INPUT, word)

#endif
