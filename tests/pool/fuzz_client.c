/* Fuzzes what reads the server's notes in the borrower's own process, while a read, a kernel and a call are pending. */
#include "client/events.c"
#include "client/gates.c"
#include "client/line.c"
#include "client/objects.c"

#include "fuzz.h"

void *dispatch[API_TABLE_SIZE];
struct object device;
static long taken[PRINTED + 1];

bool link_put(struct link *link, const void *bytes, size_t size) { return true; }
bool start_thread(void *(*run)(void *), const char *name) { return false; }
bool link_flush(struct link *link) { return true; }

/* Its numbers are 1 for the queue, 2 and 3 for events, and 4 for what the call makes. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *rows = malloc(2 * 40 + 8 + 5);
    struct object *queue = new_object(sizeof(struct queue), QUEUE, NULL, NULL);
    struct event *events[3];
    give_number(queue);
    for (int n = 0; n < 3; n++) {
        events[n] = new_object(sizeof **events, EVENT, queue, NULL), events[n]->state = CL_SUBMITTED;
        events[n]->landing = n ? (struct landing){0} : (struct landing){rows, {5, 2, 3}, 8, 40};
        give_number(&events[n]->object), expect(events[n]);
    }
    struct call call = {.made = &events[2]->object};
    STAILQ_INSERT_TAIL(&awaited, &call, next);

    input = data, input_left = size;
    for (const uint8_t *note; note = input, take_note();)
        taken[*note]++;

    STAILQ_INIT(&awaited);
    end_all_events();
    for (int n = 0; n < 3; n++)
        assert(events[n]->state <= CL_COMPLETE && events[n]->object.references == 1), drop(events[n]);
    drop(queue), free(rows), free(call.answer);
    highest = first_free = first_released = 0;
    return 0;
}

#ifndef COVERAGE_GUIDED
static void invent(void)
{
    for (int count = 0; count < 6; count++) {
        struct note_head head = {below(PRINTED + 1), below(6), below(3) ? 0 : below(2) ? -5 : any_number()};
        size_t due = head.name == DONE && !head.result ? sizeof(struct times) + 30 * (head.object == 2) : 0;
        head.bytes = below(4) ? due : any_number();
        add(&head, sizeof head), add(NULL, head.bytes < 5000 ? head.bytes : 0);
    }
}

static void tell_coverage(void)
{
    printf("\ncoverage:");
    for (int name = 0; name <= PRINTED; name++)
        printf(" %ld", taken[name]);
}
#endif
