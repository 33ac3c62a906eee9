/* What the link needs of OpenSSL 1.1.1 or later, which is loaded when it is first used. A test compares the headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef SSL_ERROR_WANT_READ
typedef void SSL, SSL_CTX, SSL_METHOD, BIO, BIO_METHOD, X509_STORE_CTX, OPENSSL_INIT_SETTINGS;
#endif

#define TLS_FUNCTIONS(EACH) \
    EACH(const SSL_METHOD *, TLS_method, (void)) \
    EACH(SSL_CTX *, SSL_CTX_new, (const SSL_METHOD *)) \
    EACH(void, SSL_CTX_free, (SSL_CTX *)) \
    EACH(SSL *, SSL_new, (SSL_CTX *)) \
    EACH(void, SSL_free, (SSL *)) \
    EACH(long, SSL_ctrl, (SSL *, int, long, void *)) \
    EACH(int, SSL_set_ciphersuites, (SSL *, const char *)) \
    EACH(int, SSL_set_num_tickets, (SSL *, size_t)) \
    EACH(void, SSL_set_verify, (SSL *, int, int (*)(int, X509_STORE_CTX *))) \
    EACH(void, SSL_set_psk_client_callback, \
         (SSL *, unsigned (*)(SSL *, const char *, char *, unsigned, unsigned char *, unsigned))) \
    EACH(void, SSL_set_psk_server_callback, (SSL *, unsigned (*)(SSL *, const char *, unsigned char *, unsigned))) \
    EACH(int, SSL_set_ex_data, (SSL *, int, void *)) \
    EACH(void *, SSL_get_ex_data, (const SSL *, int)) \
    EACH(void, SSL_set_bio, (SSL *, BIO *, BIO *)) \
    EACH(int, SSL_connect, (SSL *)) \
    EACH(int, SSL_accept, (SSL *)) \
    EACH(int, SSL_session_reused, (const SSL *)) \
    EACH(int, SSL_key_update, (SSL *, int)) \
    EACH(int, SSL_read, (SSL *, void *, int)) \
    EACH(int, SSL_write, (SSL *, const void *, int)) \
    EACH(int, SSL_get_error, (const SSL *, int)) \
    EACH(int, OPENSSL_init_crypto, (uint64_t, const OPENSSL_INIT_SETTINGS *)) \
    EACH(void, ERR_clear_error, (void)) \
    EACH(const BIO_METHOD *, BIO_s_mem, (void)) \
    EACH(BIO *, BIO_new, (const BIO_METHOD *)) \
    EACH(int, BIO_read, (BIO *, void *, int)) \
    EACH(int, BIO_write, (BIO *, const void *, int))

#define TLS_CONSTANTS(EACH) \
    EACH(SSL_ERROR_WANT_READ, 2) EACH(SSL_VERIFY_PEER, 1) EACH(SSL_CTRL_SET_MIN_PROTO_VERSION, 123) \
    EACH(TLS1_3_VERSION, 0x304) EACH(SSL_KEY_UPDATE_NOT_REQUESTED, 0) EACH(OPENSSL_INIT_NO_ATEXIT, 0x80000)

#ifndef SSL_ERROR_WANT_READ
#define TLS_CONSTANT(name, value) name = value,
enum { TLS_CONSTANTS(TLS_CONSTANT) };
#endif
