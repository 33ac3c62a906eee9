/* A link that gives out one input, and the means to invent inputs. With libFuzzer, define COVERAGE_GUIDED. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint8_t *input;
static size_t input_left;

bool link_take(struct link *link, void *bytes, size_t size)
{
    if (size > input_left)
        return false;
    if (size)
        memcpy(bytes, input, size);
    input += size, input_left -= size;
    return true;
}

const char *link_problem(const struct link *link) { return "the input has ended"; }

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#ifndef COVERAGE_GUIDED
static uint8_t invented[1 << 20];
static size_t invented_size;

static size_t below(size_t count) { return random() % count; }

static void add(const void *bytes, size_t size)
{
    if (invented_size + size > sizeof invented)
        return;
    for (size_t n = 0; n < size; n++)
        invented[invented_size++] = bytes ? ((const uint8_t *)bytes)[n] : below(4) ? 0 : random();
}

static size_t any_number(void)
{
    const size_t usual[] = {0, 0, 1, 1, 2, 3, 4, 8, 16, 64, 256}, edges[] = {1L << 16, 1L << 31, 1L << 32, 1L << 48, 0};
    return below(12) ? usual[below(11)] : edges[below(5)] + below(5) - 2;
}

static void invent(void);
static void tell_coverage(void);

/* SEED COUNT [FOLDER]: with a folder, it saves the inputs there, for libFuzzer to start from. */
int main(int count, char **words)
{
    srandom(atoi(words[1]));
    for (int round = atoi(words[2]); round--;) {
        invented_size = 0;
        invent();
        for (int flips = below(2) ? below(4) : 0; flips--;)
            invented[below(invented_size)] ^= 1 << below(8);
        if (count > 3) {
            char path[4096];
            snprintf(path, sizeof path, "%s/%d", words[3], round);
            FILE *file = fopen(path, "w");
            fwrite(invented, 1, invented_size, file), fclose(file);
        }
        LLVMFuzzerTestOneInput(invented, invented_size);
    }
    tell_coverage();
}
#endif
