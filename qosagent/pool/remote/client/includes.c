/* Writes the files that a source includes into it, since the server does not have them.
 *
 * It is no preprocessor: a file in a branch that is not taken does no harm, and one that a macro names is not found.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "client.h"

#define MOST_DEPTH 64
#define MOST_EXACT (1 << 20) /* bytes; past that, what looks like a guard is believed, to keep the text small */
#define MOST_GUARDED 4096
#define BLANKS " \t"

struct search {
    const char *options;
    const struct header *headers;
    size_t header_count;
    FILE *out;
    uint64_t open[MOST_DEPTH]; /* the texts that are being written */
    uint64_t guarded[MOST_GUARDED]; /* those with a guard that were written in no branch */
    int depth, guarded_count, branches; /* the last counts open conditionals other than guards */
    bool has_found, is_too_much;
};

static char *read_file(const char *path)
{
    struct statx found; /* stat() would need glibc 2.33 */
    bool is_plain = !statx(AT_FDCWD, path, 0, STATX_TYPE | STATX_SIZE, &found) && S_ISREG(found.stx_mode);
    FILE *file = is_plain && found.stx_size < MOST_TEXT ? fopen(path, "re") : NULL;
    char *text = file ? calloc(1, found.stx_size + 1) : NULL;
    if (text && fread(text, 1, found.stx_size, file) >= 3 && !memcmp(text, "\xEF\xBB\xBF", 3))
        memset(text, ' ', 3); /* a byte-order mark is allowed only at the very start */
    if (file)
        fclose(file);
    return text;
}

static char *read_in(const char *folder, int length, const char *name, char path[PATH_MAX])
{
    bool is_whole = *name == '/' || !length;
    int size = snprintf(path, PATH_MAX, "%.*s%s%s", is_whole ? 0 : length, folder, is_whole ? "" : "/", name);
    return size < PATH_MAX ? read_file(path) : NULL;
}

/* Among the program's headers, beside the file that includes it, in each folder of -I, and in the current one. */
static char *find(const struct search *search, const char *name, const char *includer, char path[PATH_MAX])
{
    for (size_t n = 0; n < search->header_count; n++)
        if (!strcmp(search->headers[n].name, name))
            return strcpy(path, name), strdup(search->headers[n].source);
    char *text = read_in(includer, strrchr(includer, '/') ? strrchr(includer, '/') - includer : 0, name, path);
    for (const char *at = search->options; !text && *(at += strspn(at, BLANKS "\n")); at += strcspn(at, BLANKS "\n")) {
        if (strncmp(at, "-I", 2))
            continue;
        at += 2 + strspn(at + 2, BLANKS);
        bool is_quoted = *at == '"';
        size_t length = strcspn(at += is_quoted, is_quoted ? "\"" : BLANKS "\n");
        text = read_in(at, length, name, path);
        at += length;
    }
    return text ?: read_in("", 0, name, path);
}

/* Whether a block comment is open at `end`. */
static bool ends_in_comment(const char *at, const char *end, bool is_open)
{
    for (char quote = 0; at < end; at++) {
        if (quote && *at == '\\')
            at++;
        else if (quote || (!is_open && (*at == '"' || *at == '\'')))
            quote = quote == *at ? 0 : quote ?: *at;
        else if (!is_open && !strncmp(at, "//", 2))
            break;
        else if (!strncmp(at, is_open ? "*/" : "/*", 2))
            is_open = !is_open, at++;
    }
    return is_open;
}

/* Returns whether the text has a guard. */
static bool write_whole(struct search *search, const char *text, const char *path);

static bool include(struct search *search, const char *name, const char *includer)
{
    char path[PATH_MAX], *text = find(search, name, includer, path);
    if (!text)
        return false;
    uint64_t mark = mix(text, strlen(text));
    bool is_open = false; /* then its guard would skip it */
    for (int n = 0; n < search->depth; n++)
        is_open |= search->open[n] == mark;
    bool is_known = false;
    for (int n = 0; n < search->guarded_count; n++)
        is_known |= search->guarded[n] == mark;
    is_open |= is_known && ftell(search->out) > MOST_EXACT;
    search->has_found = true;
    search->is_too_much |= search->depth == MOST_DEPTH || ftell(search->out) > MOST_TEXT;
    if (!is_open && !search->is_too_much) {
        search->open[search->depth++] = mark;
        if (write_whole(search, text, path) && !is_known && !search->branches && search->guarded_count < MOST_GUARDED)
            search->guarded[search->guarded_count++] = mark;
        search->depth--;
    }
    free(text);
    return true;
}

static void write_place(struct search *search, int number, const char *path)
{
    fprintf(search->out, "\n#line %d \"%.*s\"\n", number, (int)strcspn(path, "\"\\\n"), path);
}

/* Whether `#ifndef NAME` is followed by `#define NAME`. */
static bool is_guard(const char *line)
{
    char tested[256], defined[256];
    return sscanf(line, " # ifndef %255s # define %255s", tested, defined) == 2 && !strcmp(tested, defined);
}

static bool write_whole(struct search *search, const char *text, const char *path)
{
    bool is_in_comment = false, is_once = false, has_guard = false, is_astray = false;
    int number = 0, directives = 0, level = 0, branches_before = search->branches;
    if (search->depth)
        write_place(search, 1, path);
    for (const char *line = text, *end; *line; line = end + (*end != 0)) {
        char start[PATH_MAX] = "", name[1024], word[8] = "";
        int used = 0;
        end = strchrnul(line, '\n'), number++;
        if (!is_in_comment && line[strspn(line, BLANKS)] == '#')
            snprintf(start, sizeof start, "%.*s", (int)(end - line), line), sscanf(start, " # %7[a-z]", word);
        bool is_if = !memcmp(word, "if", 2), is_else = !memcmp(word, "el", 2), is_end = !strcmp(word, "endif");
        if (*word)
            has_guard = directives++ ? has_guard && level > is_else : is_guard(line);
        level += is_if - is_end;
        search->branches = branches_before + level - (has_guard && level);
        is_astray |= (is_else || is_end) && search->has_found; /* a #line in a branch that is not taken has no effect */

        if (search->depth && !is_once && !sscanf(start, " # pragma once%n", &used) && used) {
            fprintf(search->out, "#ifndef QOS_ONCE_%1$lX\n#define QOS_ONCE_%1$lX", search->open[search->depth - 1]);
            write_place(search, number, path), is_once = true;
        } else if (sscanf(start, " # include %*1[\"<]%1023[^\">]%*1[\">]%n", name, &used) == 1 && used &&
                   include(search, name, path)) {
            write_place(search, number, path);
        } else {
            used = 0;
        }
        fwrite(line + used, 1, end - line - used + (*end != 0), search->out);
        is_in_comment = ends_in_comment(line + used, end, is_in_comment);
        if (is_astray && !is_in_comment && !memchr(line, '\\', end - line))
            write_place(search, number + 1, path), is_astray = false;
    }
    if (is_once)
        fputs("\n#endif", search->out);
    search->branches = branches_before;
    return is_once || has_guard;
}

char *with_includes(const char *source, const char *options, const struct header *headers, size_t count, status *result)
{
    char *whole = NULL;
    size_t size;
    struct search search = {options, headers, count, .out = open_memstream(&whole, &size)};
    if (search.out)
        write_whole(&search, source, "<source>");
    *result = !search.out || fclose(search.out) ? CL_OUT_OF_HOST_MEMORY : search.is_too_much ? CL_OUT_OF_RESOURCES : 0;
    if (*result || !search.has_found)
        return free(whole), NULL;
    return whole;
}
