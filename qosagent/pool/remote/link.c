/* OpenSSL works on memory here. So nothing waits under its lock, and no write can raise SIGPIPE in the program. */
#include "link.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#include "tls.h"

#define KEY_SIZE 32
#define RECORD (16 << 10)
#define CHUNK (8 * RECORD)
#define DIAL_MS 3000
#define HANDSHAKE_MS 5000
#define BYTES_PER_KEY (64ULL << 30) /* RFC 8446, section 5.5, allows AES-GCM about six times that */
#define CLOSED "the other end has closed the connection"

struct link {
    int socket, patience_ms;
    _Atomic int64_t *heard_ms, own_heard_ms;
    const char *_Atomic problem;
    char identity[sizeof IDENTITY + 32];
    unsigned char key[KEY_SIZE];
    pthread_mutex_t lock; /* for these three: */
    SSL *ssl;
    BIO *incoming, *outgoing;
    size_t kept, under_this_key, taken, opened;
    char to_seal[CHUNK], sealed[CHUNK + RECORD], received[CHUNK], plain[RECORD];
};

#define MEMBER(type, name, parameters) type(*name) parameters;
static struct {
    TLS_FUNCTIONS(MEMBER)
    int (*OPENSSL_atexit)(void (*)(void)); /* if this version has it */
    bool is_loaded;
} tls;

static void load(void)
{
    const char *names[] = {"libssl.so.3", "libssl.so.4", "libssl.so.1.1"};
    void *library = NULL;
    for (size_t n = 0; !library && n < sizeof names / sizeof *names; n++)
        library = dlopen(names[n], RTLD_NOW);
#define FIND(type, name, parameters) &&(tls.name = dlsym(library, #name))
    if ((tls.is_loaded = library TLS_FUNCTIONS(FIND))) {
        tls.OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL); /* a program's last handlers may still use its device */
        tls.OPENSSL_atexit = dlsym(library, "OPENSSL_atexit");
    }
}

void before_openssl_ends(void (*handler)(void))
{
    if (tls.OPENSSL_atexit)
        tls.OPENSSL_atexit(handler);
}

int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

bool start_thread(void *(*run)(void *), const char *name)
{
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = !pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started)
        pthread_setname_np(thread, name), pthread_detach(thread);
    return has_started;
}

static bool fail(struct link *link, const char *problem)
{
    link_break(link, problem);
    return false;
}

static bool send_sealed(struct link *link)
{
    for (int size = sizeof link->sealed; size == sizeof link->sealed;) {
        pthread_mutex_lock(&link->lock);
        size = link->problem ? 0 : tls.BIO_read(link->outgoing, link->sealed, sizeof link->sealed);
        pthread_mutex_unlock(&link->lock);
        for (ssize_t at = 0, sent; at < size; at += MAX(sent, 0))
            if ((sent = send(link->socket, link->sealed + at, size - at, MSG_NOSIGNAL)) < 0 && errno != EINTR)
                return fail(link, CLOSED);
    }
    return !link->problem;
}

static bool seal(struct link *link, const char *bytes, size_t size)
{
    pthread_mutex_lock(&link->lock);
    if (!link->problem && (link->under_this_key += size) > BYTES_PER_KEY)
        link->under_this_key = 0, tls.SSL_key_update(link->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    bool is_sealed = !link->problem && tls.SSL_write(link->ssl, bytes, size) == (int)size;
    pthread_mutex_unlock(&link->lock);
    return is_sealed ? send_sealed(link) : fail(link, "encryption has failed");
}

bool link_flush(struct link *link)
{
    size_t size = link->kept;
    link->kept = 0;
    return size ? seal(link, link->to_seal, size) : !link->problem;
}

bool link_put(struct link *link, const void *bytes, size_t size)
{
    for (size_t at = 0, part; at < size && !link->problem; at += part) {
        if ((part = MIN(size - at, CHUNK - link->kept)) == CHUNK) {
            seal(link, (const char *)bytes + at, part);
        } else {
            memcpy(link->to_seal + link->kept, (const char *)bytes + at, part);
            if ((link->kept += part) == CHUNK)
                link_flush(link);
        }
    }
    return !link->problem;
}

static bool receive(struct link *link)
{
    struct pollfd wanted = {link->socket, POLLIN, 0};
    ssize_t size;
    while ((size = recv(link->socket, link->received, CHUNK, MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
        int64_t left_ms = link->patience_ms < 0 ? -1 : MAX(*link->heard_ms + link->patience_ms - now_ms(), 0);
        if (!poll(&wanted, 1, left_ms) && !left_ms)
            return fail(link, "the other end has fallen silent");
    }
    *link->heard_ms = now_ms();
    pthread_mutex_lock(&link->lock);
    bool is_stored = size > 0 && !link->problem && tls.BIO_write(link->incoming, link->received, size) == size;
    pthread_mutex_unlock(&link->lock);
    return is_stored || fail(link, CLOSED);
}

/* Returns how many bytes it has decrypted, which is 0 only after a failure. */
static size_t open_some(struct link *link, char *into, size_t room)
{
    for (;;) {
        pthread_mutex_lock(&link->lock);
        int size = link->problem ? 0 : (tls.ERR_clear_error(), tls.SSL_read(link->ssl, into, MIN(room, RECORD)));
        bool is_short = size < 0 && tls.SSL_get_error(link->ssl, size) == SSL_ERROR_WANT_READ;
        pthread_mutex_unlock(&link->lock);
        if (size > 0)
            return size;
        if (!is_short)
            return fail(link, size ? "a message was damaged on the way" : CLOSED);
        if (!receive(link))
            return 0;
    }
}

bool link_take(struct link *link, void *bytes, size_t size)
{
    for (size_t at = 0, part; at < size; at += part) {
        if (link_is_drained(link) && size - at >= RECORD) {
            part = open_some(link, (char *)bytes + at, size - at);
        } else {
            if (link_is_drained(link))
                link->taken = 0, link->opened = open_some(link, link->plain, RECORD);
            memcpy((char *)bytes + at, link->plain + link->taken, part = MIN(size - at, link->opened - link->taken));
            link->taken += part;
        }
        if (!part)
            return false;
    }
    return true;
}

bool link_is_drained(const struct link *link) { return link->taken == link->opened; }
const char *link_problem(const struct link *link) { return link->problem; }
int link_socket(const struct link *link) { return link->socket; }

void link_set_patience(struct link *link, int ms, _Atomic int64_t *heard_ms)
{
    link->patience_ms = ms, link->heard_ms = heard_ms ? heard_ms : &link->own_heard_ms;
    *link->heard_ms = now_ms();
}

void link_break(struct link *link, const char *problem)
{
    pthread_mutex_lock(&link->lock);
    if (!link->problem) {
        link->problem = problem;
        shutdown(link->socket, SHUT_RDWR);
    }
    pthread_mutex_unlock(&link->lock);
}

void link_free(struct link *link)
{
    if (link->ssl)
        tls.SSL_free(link->ssl);
    close(link->socket);
    free(link);
}

static unsigned check_identity(SSL *ssl, const char *identity, unsigned char *key, unsigned room)
{
    struct link *link = tls.SSL_get_ex_data(ssl, 0);
    if (!identity || strcmp(identity, link->identity) || room < KEY_SIZE)
        return 0;
    memcpy(key, link->key, KEY_SIZE);
    return KEY_SIZE;
}

static unsigned give_identity(SSL *ssl, const char *hint, char *identity, unsigned most, unsigned char *key,
                              unsigned room)
{
    (void)hint;
    snprintf(identity, most, "%s", ((struct link *)tls.SSL_get_ex_data(ssl, 0))->identity);
    return check_identity(ssl, identity, key, room);
}

static const char *prepare(struct link *link, const char *loan)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char ticket[33], key[2 * KEY_SIZE + 1];
    int on = 1;
    if (sscanf(loan, "%32[0-9a-f] %64[0-9a-f]", ticket, key) != 2 || strlen(key) != 2 * KEY_SIZE)
        return "QOS_LOAN is damaged";
    snprintf(link->identity, sizeof link->identity, IDENTITY "%s", ticket);
    for (int n = 0; n < KEY_SIZE; n++)
        sscanf(key + 2 * n, "%2hhx", &link->key[n]);
    fcntl(link->socket, F_SETFL, 0);
    setsockopt(link->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);

    pthread_once(&once, load);
    SSL_CTX *context = tls.is_loaded ? tls.SSL_CTX_new(tls.TLS_method()) : NULL;
    if (!context)
        return "OpenSSL (libssl 1.1.1 or later) cannot be loaded";
    SSL *ssl = link->ssl = tls.SSL_new(context);
    tls.SSL_CTX_free(context);
    /* A key that is given by these callbacks goes with SHA-256. */
    bool is_ready = ssl && tls.SSL_set_ciphersuites(ssl, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256") &&
                    tls.SSL_ctrl(ssl, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL) &&
                    tls.SSL_set_num_tickets(ssl, 0) && tls.SSL_set_ex_data(ssl, 0, link) &&
                    (link->incoming = tls.BIO_new(tls.BIO_s_mem())) && (link->outgoing = tls.BIO_new(tls.BIO_s_mem()));
    if (!is_ready)
        return "OpenSSL cannot set up TLS 1.3";
    tls.SSL_set_bio(ssl, link->incoming, link->outgoing);
    tls.SSL_set_psk_client_callback(ssl, give_identity);
    tls.SSL_set_psk_server_callback(ssl, check_identity);
    return NULL;
}

static const char *shake_hands(struct link *link, int (*step)(SSL *))
{
    link_set_patience(link, HANDSHAKE_MS, NULL);
    for (int64_t until_ms = now_ms() + HANDSHAKE_MS; now_ms() < until_ms;) {
        tls.ERR_clear_error();
        int result = step(link->ssl);
        bool is_short = result < 0 && tls.SSL_get_error(link->ssl, result) == SSL_ERROR_WANT_READ;
        tls.ERR_clear_error(); /* this may be the program's thread, with its own use for OpenSSL */
        send_sealed(link);
        if (!is_short)
            return result == 1 && tls.SSL_session_reused(link->ssl) ? NULL
                                                                    : "there is no such loan, or the key is wrong";
        if (!receive(link))
            return link->problem;
    }
    return "the handshake took too long";
}

static struct link *open_link(const char *loan, int socket, const void *early, size_t size, const char **problem)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link)
        return close(socket), *problem = "memory has run out", NULL;
    link->socket = socket, link->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (!(*problem = prepare(link, loan))) {
        if (early)
            tls.BIO_write(link->incoming, early, size);
        else /* against no authority, so a certificate gets an impostor nowhere */
            tls.SSL_set_verify(link->ssl, SSL_VERIFY_PEER, NULL);
        *problem = shake_hands(link, early ? tls.SSL_accept : tls.SSL_connect);
    }
    return *problem ? link_free(link), NULL : link;
}

struct link *link_accept(const char *loan, int socket, const void *early, size_t size, const char **problem)
{
    return open_link(loan, socket, early, size, problem);
}

/* The socket, or a negative errno. */
static int reach(const struct addrinfo *address)
{
    struct pollfd wanted = {socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), POLLOUT, 0};
    if (wanted.fd < 0)
        return -errno;
    int error = connect(wanted.fd, address->ai_addr, address->ai_addrlen) ? errno : 0;
    if (error == EINPROGRESS) {
        socklen_t size = sizeof error;
        error = ETIMEDOUT;
        for (int64_t until_ms = now_ms() + DIAL_MS, left_ms; !wanted.revents && (left_ms = until_ms - now_ms()) > 0;)
            if (poll(&wanted, 1, left_ms) > 0)
                getsockopt(wanted.fd, SOL_SOCKET, SO_ERROR, &error, &size);
    }
    return error ? close(wanted.fd), -error : wanted.fd;
}

struct link *link_dial(const char *loan, const char **problem)
{
    char host[256], port[6];
    struct addrinfo wish = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    if (sscanf(loan, "%*s %*s %255s %5s", host, port) != 2)
        return *problem = "QOS_LOAN is damaged", NULL;
    int socket = -1, error = getaddrinfo(host, port, &wish, &found);
    if (error)
        return *problem = gai_strerror(error), NULL;
    for (struct addrinfo *address = found; address && socket < 0; address = address->ai_next)
        socket = reach(address);
    freeaddrinfo(found);
    return socket < 0 ? *problem = strerror(-socket), NULL : open_link(loan, socket, NULL, 0, problem);
}
