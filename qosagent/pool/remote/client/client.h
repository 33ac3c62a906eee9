/* The client: an OpenCL driver with one platform and one device, which is on another node. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "../link.h"
#include "../wire.h"

#define EXPORT __attribute__((visibility("default")))
#define LOST CL_OUT_OF_RESOURCES /* what every call gives once the server has gone */

#define DECLARE(place, type, name, parameters) type our_##name parameters;
API_CALLED(DECLARE)
API_DERIVED(DECLARE)

/* objects.c */

struct object {
    void **dispatch; /* first, for the loader */
    enum kind kind;
    uint32_t id; /* 0 while the server has no such object */
    atomic_uint references;
    struct object *parent, *context;
    void (*finish)(void *);
};

struct queue {
    struct object object;
    uint64_t properties;
    _Atomic status fault; /* of a command that was taken for good; the next wait or command returns it */
    uint64_t gated_in;    /* the round in which it last had a command behind an unset user event; see gates.c */
};

/* Where a command's data go in the program's memory. */
struct landing {
    char *start; /* NULL if it reads nothing */
    size_t region[3], row, slice;
};

struct event {
    struct object object; /* its parent is the queue, or the context for a user event */
    uint32_t type;
    status state;
    bool is_awaited;
    uint64_t gated_in;
    struct times times;
    struct landing landing;
    struct object *buffer; /* held while data are on their way to its mapping */
    struct callback *callbacks;
    LIST_ENTRY(event) unfinished, reading;
};

extern void *dispatch[API_TABLE_SIZE];
extern struct object platform, device;

/* Guards numbers, lists and events' states. Nothing waits for the network under it. */
extern pthread_mutex_t state;

void *new_object(size_t size, enum kind kind, void *parent, void (*finish)(void *));
void *hold(void *object);
void drop(void *object);
static inline void *as(handle object, enum kind kind)
{
    return object && ((struct object *)object)->dispatch == dispatch && ((struct object *)object)->kind == kind ? object
                                                                                                                 : NULL;
}

/* Under `state`. An object that has ended keeps its number until `next_released` has given that out. */
bool give_number(struct object *object);
void take_number_back(struct object *object);
struct object *numbered(uint32_t id, enum kind kind);
uint32_t next_released(void);

status answer(const void *found, size_t size, ANSWER);
#define GIVE(type, ...) answer(&(type){__VA_ARGS__}, sizeof(type), room, value, size_out)
#define GIVE_TEXT(text) answer(text, strlen(text) + 1, room, value, size_out)
void *outcome(void *object, status result, status *result_out); /* drops the object after an error */

/* line.c */

struct call {
    enum request_name name;
    size_t words[MOST_WORDS];
    uint32_t listed, *ids;
    const void *bytes;
    size_t size;
    const struct landing *gathered; /* in place of `bytes` */
    struct object *made;

    /* Calls of one shape are all valid or all not. So once the server has taken one, the rest go in batches, with no
     * wait for an answer. 0 always waits. */
    uint64_t shape;

    char *answer; /* the caller frees it */
    size_t answer_size;
    status result;
    bool is_answered;
    STAILQ_ENTRY(call) next;
};

#define SHAPE(...) mix((uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))
uint64_t mix(const void *bytes, size_t size);

bool is_connected(void); /* the first call connects */
bool is_lost(void);      /* under `state` */
status send_call(struct call *call);
status ask(struct call call, ANSWER);
status flush(void);
void flush_soon(void); /* under `state` */

/* events.c */

struct command {
    struct call call; /* its first word is filled in */
    uint32_t type;
    bool is_blocking;
    struct landing landing;
    struct object *buffer;
};

status enqueue(handle queue, struct command command, EVENTS);
struct call no_work(const struct queue *queue, const struct object *buffer); /* it only waits for its turn */
void await_reads_into(const struct landing *rows);
handle new_user_event(handle context, status *result_out); /* for our own use, so it is no gate */

/* For the thread that reads the link: */
void expect(struct event *event); /* under `state` */
bool has_unfinished(void);        /* under `state` */
void end_event(struct event *event, status result);
void end_all_events(void);

/* gates.c */

void count_gate(struct event *event, bool is_closed); /* under `state` */

/* Not 0 if a command with these waits may be behind one of the program's unset user events. */
uint64_t gated_in(struct queue *queue, uint32_t waits, const handle *wait_list);
status write_late(handle queue, struct command command, struct object *buffer, struct landing rows, struct place to,
                  EVENTS);

/* buffers.c */

uint32_t buffer_number(handle candidate); /* 0 if that is no buffer; it need not be a pointer at all */

/* includes.c */

struct header {
    const char *name, *source;
};

/* The source with the files that it includes written into it, or NULL if it includes none that are on this machine. */
char *with_includes(const char *source, const char *options, const struct header *headers, size_t count,
                    status *result);
