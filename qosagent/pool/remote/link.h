/* A connection under TLS 1.3, with the loan's key as its only credential. One thread may send while another takes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define IDENTITY "qosagent-loan-" /* and the ticket. It travels in the clear, and the node's door goes by it. */

struct link;

/* Each returns NULL, with a cause in `problem`. A link owns its socket. `loan` is "TICKET KEY", and for a client also
 * " HOST PORT". `early` is what the door has read already. */
struct link *link_dial(const char *loan, const char **problem);
struct link *link_accept(const char *loan, int socket, const void *early, size_t size, const char **problem);

/* These return false once it has failed. `link_put` may keep the bytes back until a flush. */
bool link_put(struct link *link, const void *bytes, size_t size);
bool link_flush(struct link *link);
bool link_take(struct link *link, void *bytes, size_t size);

/* Whether the next take may have to wait. */
bool link_is_drained(const struct link *link);

/* A take fails after so long a silence, unless another link with the same `heard_ms` has heard something. -1 waits. */
void link_set_patience(struct link *link, int ms, _Atomic int64_t *heard_ms);

/* Why it has failed, or NULL. */
const char *link_problem(const struct link *link);

/* From any thread: every call fails from now on, and none is inside OpenSSL. */
void link_break(struct link *link, const char *problem);

int link_socket(const struct link *link);
void link_free(struct link *link);

/* That happens at exit in a program that used OpenSSL before we did. Call this once there is a link. */
void before_openssl_ends(void (*handler)(void));

int64_t now_ms(void);

/* Starts a detached thread that takes no signals. */
bool start_thread(void *(*run)(void *), const char *name);
