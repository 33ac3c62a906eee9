/* Queues, the commands in them, and their events. A call that blocks is a command and then a wait for its event. */
#include "client.h"

struct callback {
    event_callback function;
    void *data;
    status trigger;
    struct event *event;
    struct callback *next;
};

/* Under `state`: */
static LIST_HEAD(, event) unfinished, reading;
static struct callback *due, **due_end = &due;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER, has_due = PTHREAD_COND_INITIALIZER;

static struct queue *queue_of(const struct event *event) { return as(event->object.parent, QUEUE); }

void expect(struct event *event)
{
    hold(event);
    LIST_INSERT_HEAD(&unfinished, event, unfinished);
    if (event->landing.start)
        LIST_INSERT_HEAD(&reading, event, reading);
}

bool has_unfinished(void) { return !LIST_EMPTY(&unfinished); }

/* Under `state`. */
static void call_soon(struct callback *callbacks)
{
    for (*due_end = callbacks; *due_end;)
        due_end = &(*due_end)->next;
    if (callbacks)
        pthread_cond_signal(&has_due);
}

static void drop_late(handle event, status result, void *buffer) { (void)event, (void)result, drop(buffer); }

/* The last drop runs the program's destructors, which may make calls, so the reading thread must not do it. */
static void give_up_buffer(struct event *event)
{
    struct object *buffer = event->buffer;
    unsigned count = buffer->references;
    while (count > 1 && !atomic_compare_exchange_weak(&buffer->references, &count, count - 1))
        continue;
    event->buffer = NULL;
    if (count == 1 && our_clSetEventCallback(event, CL_COMPLETE, drop_late, buffer))
        drop(buffer);
}

/* Only a user event can be ended twice: by the program, and by the loss of the server. */
void end_event(struct event *event, status result)
{
    if (event->buffer)
        give_up_buffer(event);
    pthread_mutex_lock(&state);
    bool is_first = event->state > CL_COMPLETE;
    if (is_first) {
        event->state = result;
        LIST_REMOVE(event, unfinished);
        if (event->landing.start)
            LIST_REMOVE(event, reading);
        if (event->type == CL_COMMAND_USER && event->gated_in)
            count_gate(event, false);
        call_soon(event->callbacks);
    }
    bool is_awaited = event->is_awaited;
    pthread_mutex_unlock(&state);
    if (is_first)
        drop(event);
    if (is_awaited)
        pthread_cond_broadcast(&ended);
}

void end_all_events(void)
{
    for (;;) {
        pthread_mutex_lock(&state);
        struct event *event = hold(LIST_FIRST(&unfinished));
        pthread_mutex_unlock(&state);
        if (!event)
            return;
        end_event(event, LOST);
        drop(event);
    }
}

static status await(struct event *event)
{
    pthread_mutex_lock(&state);
    if (event->state > CL_COMPLETE) {
        pthread_mutex_unlock(&state);
        flush();
        pthread_mutex_lock(&state);
    }
    for (event->is_awaited = true; event->state > CL_COMPLETE && !is_lost();)
        pthread_cond_wait(&ended, &state);
    status result = event->state > CL_COMPLETE ? LOST : event->state;
    pthread_mutex_unlock(&state);
    status fault = queue_of(event) ? atomic_exchange(&queue_of(event)->fault, 0) : 0;
    return fault ? fault : result;
}

static const char *after(const struct landing *rows)
{
    return rows->start + (rows->region[2] - 1) * rows->slice + (rows->region[1] - 1) * rows->row + rows->region[0];
}

/* A write is sent at once, and what it is to send may still be on its way here. */
void await_reads_into(const struct landing *rows)
{
    for (struct event *event;; drop(event)) {
        pthread_mutex_lock(&state);
        LIST_FOREACH(event, &reading, reading)
            if (event->landing.start < after(rows) && rows->start < after(&event->landing))
                break;
        event = is_lost() ? NULL : hold(event);
        pthread_mutex_unlock(&state);
        if (!event)
            return;
        status fault = await(event);
        if (fault)
            queue_of(event)->fault = fault;
    }
}

/* Lists those that have not yet ended well, or else the last: a marker with no list would wait for all commands. */
static status list_waits(struct call *call, const struct queue *queue, uint32_t waits, const handle *wait_list)
{
    status result = !waits != !wait_list ? CL_INVALID_EVENT_WAIT_LIST : CL_SUCCESS;
    pthread_mutex_lock(&state);
    for (uint32_t n = 0; !result && n < waits; n++) {
        struct event *event = as(wait_list[n], EVENT);
        if (!event)
            result = CL_INVALID_EVENT_WAIT_LIST;
        else if (event->object.context != queue->object.context)
            result = CL_INVALID_CONTEXT;
        else if (event->state < CL_COMPLETE)
            result = is_lost() ? LOST : CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
        else if (event->state > CL_COMPLETE && call->listed == MOST_LISTED)
            result = CL_OUT_OF_RESOURCES;
        else if (event->state > CL_COMPLETE || (n == waits - 1 && !call->listed))
            call->ids[call->listed++] = event->object.id;
    }
    pthread_mutex_unlock(&state);
    return result;
}

status enqueue(handle given, struct command command, EVENTS)
{
    struct queue *queue = as(given, QUEUE);
    if (!queue)
        return CL_INVALID_COMMAND_QUEUE;
    uint32_t ids[(waits < MOST_LISTED ? waits : MOST_LISTED) + 1];
    command.call.words[0] = queue->object.id, command.call.ids = ids;
    status result = list_waits(&command.call, queue, waits, wait_list);
    if (result || (result = atomic_exchange(&queue->fault, 0)))
        return result;
    uint64_t round = gated_in(queue, waits, wait_list);
    struct event *event = NULL;
    if (event_out || command.is_blocking || command.landing.start) {
        if (!(event = new_object(sizeof *event, EVENT, queue, NULL)))
            return CL_OUT_OF_HOST_MEMORY;
        event->type = command.type, event->state = CL_SUBMITTED, event->landing = command.landing;
        event->buffer = hold(command.buffer), event->gated_in = round;
    }
    command.call.made = (struct object *)event;
    result = send_call(&command.call);
    free(command.call.answer);
    if (result && event && !event->object.id)
        drop(event->buffer);
    else if (!result && command.is_blocking)
        result = await(event);
    if (event_out && !result)
        *event_out = event;
    else
        drop(event);
    return result;
}

struct call no_work(const struct queue *queue, const struct object *buffer)
{
    enum request_name name = queue->properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE ? TOUCH : MARKER;
    return (struct call){name, {0, buffer->id}, .shape = name};
}

static status mark(handle queue, enum request_name name, uint32_t type, EVENTS)
{
    return enqueue(queue, (struct command){.call = {.name = name, .shape = name}, .type = type}, waits, wait_list,
                   event_out);
}

status our_clEnqueueMarkerWithWaitList(handle queue, EVENTS)
{
    return mark(queue, MARKER, CL_COMMAND_MARKER, waits, wait_list, event_out);
}

status our_clEnqueueBarrierWithWaitList(handle queue, EVENTS)
{
    return mark(queue, BARRIER, CL_COMMAND_BARRIER, waits, wait_list, event_out);
}

status our_clEnqueueMarker(handle queue, handle *event_out)
{
    return event_out ? mark(queue, MARKER, CL_COMMAND_MARKER, 0, NULL, event_out) : CL_INVALID_VALUE;
}

status our_clEnqueueWaitForEvents(handle queue, uint32_t waits, const handle *wait_list)
{
    return waits && wait_list ? mark(queue, BARRIER, CL_COMMAND_BARRIER, waits, wait_list, NULL) : CL_INVALID_VALUE;
}

status our_clEnqueueBarrier(handle queue) { return mark(queue, BARRIER, CL_COMMAND_BARRIER, 0, NULL, NULL); }

status our_clEnqueueMigrateMemObjects(handle queue, uint32_t count, const handle *buffers, uint64_t flags, EVENTS)
{
    if (!count || !buffers || flags & ~(CL_MIGRATE_MEM_OBJECT_HOST | CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED))
        return CL_INVALID_VALUE;
    for (uint32_t n = 0; n < count; n++)
        if (!as(buffers[n], BUFFER))
            return CL_INVALID_MEM_OBJECT;
    if (!as(queue, QUEUE))
        return CL_INVALID_COMMAND_QUEUE;
    struct command command = {no_work(queue, *buffers), .type = CL_COMMAND_MIGRATE_MEM_OBJECTS};
    return enqueue(queue, command, waits, wait_list, event_out);
}

status our_clFlush(handle queue) { return as(queue, QUEUE) ? flush() : CL_INVALID_COMMAND_QUEUE; }

status our_clFinish(handle queue)
{
    struct command command = {{MARKER, .shape = MARKER}, .is_blocking = true};
    return enqueue(queue, command, 0, NULL, NULL);
}

status our_clWaitForEvents(uint32_t count, const handle *events)
{
    status result = count && events ? CL_SUCCESS : CL_INVALID_VALUE;
    for (uint32_t n = 0; !result && n < count; n++)
        result = as(events[n], EVENT) ? CL_SUCCESS : CL_INVALID_EVENT;
    for (uint32_t n = 0, valid = result ? 0 : count; n < valid; n++)
        if (await(events[n]))
            result = CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
    return result;
}

static status state_of(struct event *event)
{
    pthread_mutex_lock(&state);
    status found = event->state;
    pthread_mutex_unlock(&state);
    return found;
}

status our_clGetEventInfo QUERY
{
    struct event *event = as(of, EVENT);
    if (!event)
        return CL_INVALID_EVENT;
    switch (what) {
    case CL_EVENT_COMMAND_QUEUE: return GIVE(handle, queue_of(event));
    case CL_EVENT_CONTEXT: return GIVE(handle, event->object.context);
    case CL_EVENT_COMMAND_TYPE: return GIVE(uint32_t, event->type);
    case CL_EVENT_COMMAND_EXECUTION_STATUS: return GIVE(status, state_of(event));
    case CL_EVENT_REFERENCE_COUNT: return GIVE(uint32_t, event->object.references);
    default: return CL_INVALID_VALUE;
    }
}

status our_clGetEventProfilingInfo QUERY
{
    struct event *event = as(of, EVENT);
    if (!event)
        return CL_INVALID_EVENT;
    if (!queue_of(event) || !(queue_of(event)->properties & CL_QUEUE_PROFILING_ENABLE) || state_of(event))
        return CL_PROFILING_INFO_NOT_AVAILABLE;
    what -= CL_PROFILING_COMMAND_QUEUED;
    return what < 4 ? GIVE(uint64_t, event->times.ns[what]) : CL_INVALID_VALUE;
}

/* A thread of their own lets callbacks make any call, while the reading thread brings the answer. */
static void *call_back(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&state);
        while (!due)
            pthread_cond_wait(&has_due, &state);
        struct callback *callback = due;
        if (!(due = callback->next))
            due_end = &due;
        pthread_mutex_unlock(&state);
        struct event *event = callback->event;
        status now = state_of(event);
        callback->function(event, now < CL_COMPLETE ? now : callback->trigger, callback->data);
        drop(event);
        free(callback);
    }
    return unused;
}

status our_clSetEventCallback(handle given, status trigger, event_callback function, void *data)
{
    static bool has_thread;
    struct event *event = as(given, EVENT);
    if (!event)
        return CL_INVALID_EVENT;
    if (!function || trigger < CL_COMPLETE || trigger > CL_SUBMITTED)
        return CL_INVALID_VALUE;
    pthread_mutex_lock(&state);
    has_thread = has_thread || start_thread(call_back, "qos-callbacks");
    struct callback *callback = has_thread ? malloc(sizeof *callback) : NULL;
    if (callback) {
        bool is_due = event->state <= trigger;
        *callback = (struct callback){function, data, trigger, hold(event), is_due ? NULL : event->callbacks};
        if (is_due)
            call_soon(callback);
        else
            event->callbacks = callback;
    }
    pthread_mutex_unlock(&state);
    return callback ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY;
}

handle new_user_event(handle context, status *result_out)
{
    struct event *event = as(context, CONTEXT) ? new_object(sizeof *event, EVENT, context, NULL) : NULL;
    if (!event)
        return outcome(NULL, as(context, CONTEXT) ? CL_OUT_OF_HOST_MEMORY : CL_INVALID_CONTEXT, result_out);
    event->type = CL_COMMAND_USER, event->state = CL_SUBMITTED;
    struct call call = {.name = NEW_USER_EVENT, .words = {event->object.context->id}, .made = &event->object};
    return outcome(event, ask(call, 0, NULL, NULL), result_out);
}

handle our_clCreateUserEvent(handle context, status *result_out)
{
    struct event *event = new_user_event(context, result_out);
    pthread_mutex_lock(&state);
    if (event && event->state > CL_COMPLETE)
        count_gate(event, true);
    pthread_mutex_unlock(&state);
    return event;
}

status our_clSetUserEventStatus(handle given, status value)
{
    struct event *event = as(given, EVENT);
    if (!event || event->type != CL_COMMAND_USER)
        return CL_INVALID_EVENT;
    if (value > CL_COMPLETE)
        return CL_INVALID_VALUE;
    status result = ask((struct call){.name = SET_USER_EVENT, .words = {event->object.id, value}}, 0, NULL, NULL);
    if (!result)
        end_event(event, value);
    return result;
}

handle our_clCreateCommandQueue(handle context, handle on, uint64_t properties, status *result_out)
{
    if (!as(context, CONTEXT) || on != &device)
        return outcome(NULL, on == &device ? CL_INVALID_CONTEXT : CL_INVALID_DEVICE, result_out);
    struct queue *queue = new_object(sizeof *queue, QUEUE, context, NULL);
    if (!queue)
        return outcome(NULL, CL_OUT_OF_HOST_MEMORY, result_out);
    queue->properties = properties;
    struct call call = {.name = NEW_QUEUE, .words = {queue->object.context->id, properties}, .made = &queue->object};
    return outcome(queue, ask(call, 0, NULL, NULL), result_out);
}

/* It is of OpenCL 2.0, but many programs call it without asking for the version. */
handle our_clCreateCommandQueueWithProperties(handle context, handle on, const uint64_t *list, status *result_out)
{
    if (list && *list && (*list != CL_QUEUE_PROPERTIES || list[2]))
        return outcome(NULL, CL_INVALID_QUEUE_PROPERTIES, result_out);
    return our_clCreateCommandQueue(context, on, list && *list ? list[1] : 0, result_out);
}

status our_clGetCommandQueueInfo QUERY
{
    struct queue *queue = as(of, QUEUE);
    if (!queue)
        return CL_INVALID_COMMAND_QUEUE;
    switch (what) {
    case CL_QUEUE_CONTEXT: return GIVE(handle, queue->object.context);
    case CL_QUEUE_DEVICE: return GIVE(handle, &device);
    case CL_QUEUE_REFERENCE_COUNT: return GIVE(uint32_t, queue->object.references);
    case CL_QUEUE_PROPERTIES: return GIVE(uint64_t, queue->properties);
    default: return CL_INVALID_VALUE;
    }
}
