/* What kernels know of their program. */
#pragma once

#include "client.h"

struct program {
    struct object object;
    char *source;      /* as it was given; NULL for a binary */
    bool has_includes; /* the server has another source, with files written into it */
    uint64_t build;    /* tells each build of each program from all others */
    atomic_uint kernels;
};
