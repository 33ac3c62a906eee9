/* What a client and a server say inside TLS. The client numbers the objects, so it need not wait for an answer. */
#pragma once

#include "api.h"

_Static_assert(sizeof(size_t) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers travel as they lie");

#define PROTOCOL 1
#define MOST_WORDS 16
#define MOST_LISTED 4096
#define MOST_OBJECTS (1 << 22)
#define MOST_VALUE (64 << 10) /* bytes of an argument, a pattern or a name */
#define MOST_TEXT (64 << 20)  /* of a source, a binary or an answer */
#define BEAT_MS 500
#define ACCESS (CL_MEM_READ_WRITE | CL_MEM_WRITE_ONLY | CL_MEM_READ_ONLY) /* the flags that the server heeds */

enum kind { NOTHING = '-', DEVICE = 'd', CONTEXT = 'c', QUEUE = 'q', BUFFER = 'm', PROGRAM = 'p', KERNEL = 'k',
            EVENT = 'e' };

/* Its name; the kind of each word, with n for a number; the kind that it makes; the kind that it lists; and the most
 * bytes that follow. BY_DEVICE is the largest buffer, and BY_BUFFER the size of the one that it names. */
#define BY_DEVICE (SIZE_MAX - 1)
#define BY_BUFFER SIZE_MAX
#define REQUESTS(EACH) \
    EACH(HELLO, "nn", NOTHING, NOTHING, 0)                  /* protocol, whether it only keeps the loan */ \
    EACH(BEAT, "", NOTHING, NOTHING, 0) \
    EACH(RELEASE, "n", NOTHING, NOTHING, 0)                 /* any object */ \
    EACH(ASK_DEVICE, "n", NOTHING, NOTHING, 0)              /* what */ \
    EACH(ASK_PROGRAM, "pn", NOTHING, NOTHING, 0) \
    EACH(ASK_BUILD, "pn", NOTHING, NOTHING, 0) \
    EACH(ASK_KERNEL, "kn", NOTHING, NOTHING, 0) \
    EACH(ASK_GROUP, "kn", NOTHING, NOTHING, 0) \
    EACH(ASK_ARGUMENT, "knn", NOTHING, NOTHING, 0)          /* what, index */ \
    EACH(NEW_CONTEXT, "", CONTEXT, NOTHING, 0) \
    EACH(NEW_QUEUE, "cn", QUEUE, NOTHING, 0)                /* properties */ \
    EACH(NEW_BUFFER, "cnn", BUFFER, NOTHING, BY_DEVICE)     /* flags, size; its contents or nothing */ \
    EACH(NEW_PART, "mnnn", BUFFER, NOTHING, 0)              /* flags, offset, size */ \
    EACH(NEW_PROGRAM, "cn", PROGRAM, NOTHING, MOST_TEXT)    /* whether it is a binary */ \
    EACH(BUILD, "pcn", NOTHING, NOTHING, MOST_TEXT)         /* whether only to compile; options, NUL, a new source */ \
    EACH(LINK, "c", PROGRAM, PROGRAM, MOST_VALUE)           /* options */ \
    EACH(NEW_KERNEL, "p", KERNEL, NOTHING, MOST_VALUE)      /* its name. The answer is its number of arguments. */ \
    EACH(SET_VALUE, "knn", NOTHING, NOTHING, MOST_VALUE)    /* index, size; the value or nothing */ \
    EACH(SET_BUFFER, "knm", NOTHING, NOTHING, 0) \
    EACH(NEW_USER_EVENT, "c", EVENT, NOTHING, 0) \
    EACH(SET_USER_EVENT, "en", NOTHING, NOTHING, 0) \
    EACH(READ, "qmnn", EVENT, EVENT, 0)                     /* offset, size */ \
    EACH(WRITE, "qmn", EVENT, EVENT, BY_BUFFER) \
    EACH(COPY, "qmmnnn", EVENT, EVENT, 0)                   /* two offsets, size */ \
    EACH(FILL, "qmnn", EVENT, EVENT, MOST_VALUE)            /* offset, size; the pattern */ \
    EACH(READ_RECT, "qmnnnnnnnn", EVENT, EVENT, 0)          /* region, a struct place. The data have no gaps. */ \
    EACH(WRITE_RECT, "qmnnnnnnnn", EVENT, EVENT, BY_BUFFER) \
    EACH(COPY_RECT, "qmmnnnnnnnnnnnnn", EVENT, EVENT, 0)    /* region, two places */ \
    EACH(LAUNCH, "qknnnnnnnnnnn", EVENT, EVENT, 0)          /* dimensions, whether it has a group, three triples */ \
    EACH(MARKER, "q", EVENT, EVENT, 0) \
    EACH(BARRIER, "q", EVENT, EVENT, 0) \
    EACH(TOUCH, "qm", EVENT, EVENT, 0)                      /* does nothing; out of order, a marker may wait for all */

#define REQUEST_NAME(name, ...) name,
enum request_name { REQUESTS(REQUEST_NAME) REQUEST_COUNT };

/* Its words follow, then the numbers of the listed objects in 32 bits each, then the bytes. */
struct request_head {
    uint8_t name, is_awaited;
    uint16_t listed;
    uint32_t made; /* 0 for a command whose event nobody wants */
    uint64_t bytes;
};

enum note_name {
    ALIVE,
    REPLY,   /* to the oldest awaited request. Its object is the one that was made, as even a failed link can do. */
    DONE,    /* of an event: four profiling times, and what was read. It comes after that of each one that it needed. */
    FAULT,   /* of a queue: a command that was not awaited has been refused */
    PRINTED, /* by a kernel */
};

/* From the server. The bytes follow. */
struct note_head {
    uint32_t name, object;
    int64_t result;
    uint64_t bytes;
};

struct times {
    uint64_t ns[4]; /* from CL_PROFILING_COMMAND_QUEUED on; all 0 where the queue takes none */
};

/* Where a rectangle lies. The pitches are never 0. */
struct place {
    size_t origin[3], row, slice;
};

static inline bool fits(size_t offset, size_t size, size_t whole) { return size <= whole && offset <= whole - size; }

/* The byte after its last, or SIZE_MAX if it is no valid rectangle. */
static inline size_t end_of(const struct place *place, triple region)
{
    typedef unsigned __int128 wide;
    size_t all = place->row | place->slice;
    for (int n = 0; n < 3; n++)
        all |= place->origin[n] | region[n] | (region[n] - 1);
    if (all >> 48 || place->row < region[0] || place->slice < (wide)place->row * region[1] || place->slice % place->row)
        return SIZE_MAX;
    wide end = (wide)(place->origin[2] + region[2] - 1) * place->slice +
               (wide)(place->origin[1] + region[1] - 1) * place->row + place->origin[0] + region[0];
    return end >> 48 ? SIZE_MAX : (size_t)end;
}

static inline size_t volume(triple region) { return region[0] * region[1] * region[2]; }
