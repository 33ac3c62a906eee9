/* Reads requests, and lets none through that names a wrong object or is too large. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "server.h"

#define RULE(name, words, makes, lists, most) {words, sizeof words - 1, makes, lists, most},
static const struct rule {
    const char *words;
    size_t count;
    enum kind makes, lists;
    size_t most;
} rules[] = {REQUESTS(RULE)};

static struct slot *slots;
static size_t slot_count;
handle unflushed;

static struct slot *find(size_t id, enum kind kind)
{
    return id < slot_count && slots[id].kind == kind ? &slots[id] : NULL;
}

static bool make_way(uint32_t id)
{
    if (id >= slot_count && id < MOST_OBJECTS) {
        size_t count = MIN(2 * (size_t)id + 64, MOST_OBJECTS);
        struct slot *more = realloc(slots, count * sizeof *slots);
        if (!more)
            return false;
        memset(more + slot_count, 0, (count - slot_count) * sizeof *slots);
        slots = more, slot_count = count;
    }
    return id < slot_count && !slots[id].kind;
}

static size_t most_bytes(const struct request *request, const struct rule *rule)
{
    uint64_t largest = 0;
    if (rule->most == BY_BUFFER)
        return request->slots[1]->size;
    if (rule->most != BY_DEVICE)
        return rule->most;
    if (request->head.bytes > MOST_VALUE)
        cl.clGetDeviceInfo(cl.device, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof largest, &largest, NULL);
    return MAX(largest, MOST_VALUE);
}

static const char *read_request(struct link *link, struct request *request)
{
    static uint32_t ids[MOST_LISTED];
    struct request_head *head = &request->head;
    if (!link_take(link, head, sizeof *head))
        return link_problem(link);
    if (head->name >= REQUEST_COUNT || head->name == HELLO)
        return "a request is of no known kind";
    const struct rule *rule = &rules[head->name];
    if (head->listed > (rule->lists == NOTHING ? 0 : MOST_LISTED))
        return "a request lists too many objects";
    bool must_make = rule->makes != NOTHING && rule->lists != EVENT;
    if (head->made ? rule->makes == NOTHING || !make_way(head->made) : must_make)
        return "a request gives a new object a wrong number";
    if (!link_take(link, request->words, rule->count * sizeof(size_t)) ||
        !link_take(link, ids, head->listed * sizeof *ids))
        return link_problem(link);
    for (size_t n = 0; n < rule->count; n++)
        if (rule->words[n] != 'n' && !(request->slots[n] = find(request->words[n], rule->words[n])))
            return "a request names an object that is not there";
    for (size_t n = 0; n < head->listed; n++) {
        struct slot *slot = find(ids[n], rule->lists);
        if (!slot)
            return "a request lists an object that is not there";
        request->listed[n] = slot->object;
    }
    if (head->bytes > most_bytes(request, rule))
        return "a request is too large";
    if (!(request->bytes = stage(head->bytes)))
        return "memory has run out";
    request->bytes[head->bytes] = 0;
    return link_take(link, request->bytes, head->bytes) ? NULL : link_problem(link);
}

static status enqueue(struct request *request)
{
    struct request_head *head = &request->head;
    status result = CL_SUCCESS;
    for (size_t n = 0; n < head->listed; n++)
        if (!request->listed[n])
            result = CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
    if (!result && !(result = perform(request)) && request->made.object) {
        struct command command = {.event = request->made.object, .id = head->made};
        if ((command.is_read = request->answer))
            command.bytes = request->answer, command.size = request->answer_size, request->answer = NULL;
        else if (head->bytes)
            command.bytes = request->bytes, command.size = head->bytes, request->bytes = NULL;
        if (head->made)
            cl.clRetainEvent(command.event);
        outbox_follow(command);
    }
    if (result && !head->is_awaited) {
        outbox_tell((struct note_head){FAULT, request->words[0], result, 0}, NULL);
        if (head->made)
            outbox_tell((struct note_head){DONE, head->made, result, 0}, NULL);
    }
    return result;
}

static const char *follow(struct request *request)
{
    struct request_head *head = &request->head;
    const struct rule *rule = &rules[head->name];
    if (head->name == RELEASE) {
        if (request->words[0] >= slot_count || !slots[request->words[0]].kind)
            return "a request releases an object that is not there";
        release(&slots[request->words[0]]);
        return NULL;
    }
    bool is_command = rule->lists == EVENT;
    status result = is_command ? enqueue(request) : perform(request);
    bool has_made = head->made && (request->made.object || (is_command && !head->is_awaited));
    if (has_made)
        request->made.kind = rule->makes, slots[head->made] = request->made;
    if (head->is_awaited) {
        size_t size = result || !request->answer ? 0 : request->answer_size;
        outbox_tell((struct note_head){REPLY, has_made ? head->made : 0, result, size}, request->answer);
    }
    return result && !is_command && !head->is_awaited ? "the driver has refused a call like one that it took" : NULL;
}

const char *serve(struct link *link)
{
    static struct request request;
    const char *problem = NULL;
    while (!problem) {
        request.bytes = request.answer = NULL, request.made = (struct slot){0};
        if (unflushed && link_is_drained(link))
            cl.clFlush(unflushed), unflushed = NULL;
        if (!(problem = read_request(link, &request))) {
            /* A driver may keep commands back until a flush, and a request that is slow must not hold them up. */
            enum request_name name = request.head.name;
            handle queue = rules[name].lists == EVENT ? request.slots[0]->object : NULL;
            bool is_between =
                name == SET_VALUE || name == SET_BUFFER || (name == RELEASE && find(request.words[0], EVENT));
            if (!is_between && unflushed != queue) {
                if (unflushed)
                    cl.clFlush(unflushed);
                unflushed = queue;
            }
            problem = follow(&request);
        }
        unstage(request.bytes, request.head.bytes);
        unstage(request.answer, request.answer_size);
    }
    return problem;
}
