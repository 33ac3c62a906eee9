/* A session: the process that does one client's OpenCL calls. It never waits for the device. */
#pragma once

#include "../link.h"
#include "../wire.h"

#define MEMBER(place, type, name, parameters) type(*name) parameters;
extern struct driver {
    API_CALLED(MEMBER)
    handle platform, device;
} cl;

/* Loads OpenCL, and finds the device that the agent knows by `id`. Returns what is wrong, or NULL. */
const char *open_driver(const char *id);

struct slot {
    handle object; /* NULL for the event of a command that was refused */
    size_t size;   /* of a buffer */
    enum kind kind;
    bool is_unset; /* a user event */
};

/* Every object in it exists, and is of the kind that the request takes. */
struct request {
    struct request_head head;
    size_t words[MOST_WORDS];
    struct slot *slots[MOST_WORDS];
    handle listed[MOST_LISTED];
    char *bytes; /* with a NUL after them */

    /* What came of it: */
    struct slot made;
    char *answer;
    size_t answer_size;
};

/* Follows the client's requests after its HELLO, until it ends or breaks a rule. Returns why. */
const char *serve(struct link *link);

status perform(struct request *request);
void release(struct slot *slot);
extern size_t unset_user_events;
extern handle unflushed; /* the queue that has had commands since its last flush */

/* Memory for what a command writes or reads. Taking it waits while much is in use, unless that could be for ever. */
char *stage(size_t size);
void unstage(char *bytes, size_t size);

/* A command on its way. The outbox releases its event, and frees its bytes. */
struct command {
    handle event;
    uint32_t id; /* 0 if the client is not to hear of it */
    char *bytes;
    size_t size;
    bool is_read;
};

bool outbox_open(struct link *link, int news); /* it passes on that file's text, or with -1 what kernels print */
void outbox_follow(struct command command);
void outbox_tell(struct note_head head, const void *bytes);
