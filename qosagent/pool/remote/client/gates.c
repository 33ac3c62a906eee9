/* Writes that may be behind a user event which is not yet set.
 *
 * Any other write is sent at once. But until the program opens its gate, it or a read may fill the memory.
 * So such a write is a copy from a spare buffer, which is filled when the write's turn has come.
 */
#include "client.h"

struct late_write {
    handle side_queue, filled;
    struct object *spare, *owner; /* the latter of the memory, if that is a mapping */
    struct landing rows;
};

/* Under `state`. A round ends whenever all of the program's user events are set. */
static size_t closed_gates;
static uint64_t this_round = 1;

void count_gate(struct event *event, bool is_closed)
{
    event->gated_in = is_closed ? this_round : 0;
    if (!(closed_gates += is_closed ? 1 : -1))
        this_round++;
}

uint64_t gated_in(struct queue *queue, uint32_t waits, const handle *wait_list)
{
    pthread_mutex_lock(&state);
    for (uint32_t n = 0; closed_gates && wait_list && n < waits; n++) {
        struct event *event = as(wait_list[n], EVENT);
        if (event && event->state > CL_COMPLETE && event->gated_in == this_round)
            queue->gated_in = this_round;
    }
    uint64_t round = queue->gated_in == this_round ? this_round : 0;
    pthread_mutex_unlock(&state);
    return round;
}

static void forget(struct late_write *write)
{
    drop(write->side_queue), drop(write->spare), drop(write->filled), drop(write->owner);
    free(write);
}

static void fill(handle turn, status result, void *data)
{
    struct late_write *write = data;
    struct call call = {WRITE, {0, write->spare->id}, .size = volume(write->rows.region), &write->rows};
    (void)turn;
    result = result ?: enqueue(write->side_queue, (struct command){call, .is_blocking = true}, 0, NULL, NULL);
    our_clSetUserEventStatus(write->filled, result);
    forget(write);
}

status write_late(handle queue, struct command command, struct object *buffer, struct landing rows, struct place to,
                  EVENTS)
{
    struct late_write *write = calloc(1, sizeof *write);
    handle turn = NULL, context = buffer->context;
    status result = CL_OUT_OF_HOST_MEMORY;
    if (!write)
        return result;
    write->rows = rows, write->owner = hold(buffer);
    if ((write->side_queue = our_clCreateCommandQueue(context, &device, 0, &result)) &&
        (write->spare = our_clCreateBuffer(context, 0, volume(rows.region), NULL, &result)) &&
        (write->filled = new_user_event(context, &result)))
        result = enqueue(queue, (struct command){.call = no_work(queue, buffer)}, waits, wait_list, &turn);
    if (result)
        return forget(write), result;

    struct place from = {.row = rows.region[0], .slice = rows.region[0] * rows.region[1]};
    bool is_blocking = command.is_blocking;
    command = (struct command){{COPY_RECT, .words = {0, write->spare->id, buffer->id}}, .type = command.type};
    memcpy(&command.call.words[3], rows.region, sizeof rows.region);
    memcpy(&command.call.words[6], (struct place[]){from, to}, 2 * sizeof to);
    handle copied = NULL;
    result = enqueue(queue, command, 2, (handle[]){turn, write->filled}, &copied);
    if (result || (result = our_clSetEventCallback(turn, CL_COMPLETE, fill, write)))
        fill(turn, result, write);
    drop(turn);
    result = result ?: is_blocking ? our_clWaitForEvents(1, &copied) : CL_SUCCESS;
    if (event_out && !result)
        *event_out = copied;
    else
        drop(copied);
    return result;
}
