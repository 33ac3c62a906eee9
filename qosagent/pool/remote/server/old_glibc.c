/* A program that is linked against glibc 2.34 or later asks for a start-up function that no earlier one has. The old
 * function differs only in running a program's own constructors, and this one has none. */
#include <stdlib.h>

#if defined(__GLIBC__) && defined(__x86_64__)
#define FIRST_VERSION "GLIBC_2.2.5"
#elif defined(__GLIBC__) && defined(__aarch64__)
#define FIRST_VERSION "GLIBC_2.17"
#endif

#ifdef FIRST_VERSION
__asm__(".symver old_start, __libc_start_main@" FIRST_VERSION);
#else
#define old_start __real___libc_start_main
#endif

int old_start(void *, int, char **, void *, void *, void *, void *);

int __wrap___libc_start_main(void *run, int count, char **words, void *init, void *fini, void *unload, void *stack)
{
    return old_start(run, count, words, init, fini, unload, stack);
}
