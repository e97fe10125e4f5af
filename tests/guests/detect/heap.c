/* Heap errors in C. Overflows stay within a few bytes of their block, stray writes leave the
 * allocator's own words as they were, and freed memory is used before it is allocated again. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/uio.h>
#include <wchar.h>

#include "cases.h"

#pragma GCC diagnostic ignored "-Wuse-after-free"

/* A block full of 'x', with no terminator. */
SEPARATE char *filled(size_t size) {
    char *block = malloc(size);
    memset(block, 'x', size);
    return block;
}

/* Its fields lie beyond the two words that free() writes, so they outlast it. */
struct record {
    long header[2];
    long count;
    char name[16];
};

SEPARATE struct record *new_record(const char *name) {
    struct record *record = calloc(1, sizeof *record);
    strcpy(record->name, name);
    return record;
}

/* Loads and stores. */

/* 24 bytes leave no padding: the next byte is in the next chunk's header. */
SEPARATE void read_past_end(bool bug) {
    char *block = filled(24);
    use(block[opaque(bug ? 24 : 23)]); // FINDS heap-overflow read_past_end
    free(block);
}

SEPARATE void write_past_odd_end(bool bug) {
    volatile char *block = filled(13);
    int count = opaque(bug ? 14 : 13);
    for (int i = 0; i < count; i++) {
        block[i] = 1; // FINDS heap-overflow write_past_odd_end
    }
    free((char *)block);
}

SEPARATE void read_before_start(bool bug) {
    char *block = filled(32);
    use(block[opaque(bug ? -1 : 0)]); // FINDS heap-overflow read_before_start
    free(block);
}

SEPARATE void write_before_start(bool bug) {
    char *block = filled(32);
    block[opaque(bug ? -1 : 0)] = 0; // FINDS heap-overflow write_before_start
    escape(block);
    free(block);
}

/* An unaligned load of eight bytes, of which only the last is outside. */
SEPARATE void wide_read_overlaps_end(bool bug) {
    typedef uint64_t __attribute__((aligned(1), may_alias)) word;
    char *block = filled(18);
    word *last = (word *)(block + opaque(bug ? 11 : 10));
    use(*last); // FINDS heap-overflow wide_read_overlaps_end
    free(block);
}

/* An aligned store of sixteen bytes, of which the last four are outside. */
SEPARATE void vector_write_overlaps_end(bool bug) {
    typedef int __attribute__((vector_size(16))) vector;
    volatile vector *block = malloc(opaque(bug ? 28 : 32));
    block[1] = (vector){1, 2, 3, 4}; // FINDS heap-overflow vector_write_overlaps_end
    free((void *)block);
}

/* Ways to allocate. */

SEPARATE void empty_block(bool bug) {
    char *block = malloc(opaque(bug ? 0 : 1));
    *block = 1; // FINDS heap-overflow empty_block
    escape(block);
    free(block);
}

SEPARATE void calloc_past_end(bool bug) {
    int *numbers = calloc(opaque(7), sizeof *numbers);
    use(numbers[opaque(bug ? 7 : 6)]); // FINDS heap-overflow calloc_past_end
    free(numbers);
}

SEPARATE void realloc_shrunk(bool bug) {
    char *block = realloc(filled(100), opaque(50));
    block[opaque(bug ? 50 : 49)] = 1; // FINDS heap-overflow realloc_shrunk
    escape(block);
    free(block);
}

/* A megabyte does not fit where the record is, so it moves. */
SEPARATE void realloc_moved(bool bug) {
    struct record *old = new_record("moved");
    struct record *moved = realloc(opaque(old), 1 << 20);
    struct record *record = opaque(bug ? old : moved);
    use(record->count); // FINDS use-after-free realloc_moved
    free(moved);
}

SEPARATE void aligned_past_end(bool bug) {
    void *block;
    REQUIRE(posix_memalign(&block, 256, opaque(100)) == 0);
    ((char *)block)[opaque(bug ? 100 : 99)] = 1; // FINDS heap-overflow aligned_past_end
    escape(block);
    free(block);
}

/* Large enough to get a mapping of its own. */
SEPARATE void huge_past_end(bool bug) {
    size_t size = opaque((4 << 20) + 3);
    char *block = malloc(size);
    block[opaque(bug ? size : size - 1)] = 1; // FINDS heap-overflow huge_past_end
    escape(block);
    free(block);
}

SEPARATE void strdup_past_end(bool bug) {
    char *copy = strdup(opaque("planted"));
    use(copy[opaque(bug ? 8 : 7)]); // FINDS heap-overflow strdup_past_end
    free(copy);
}

SEPARATE void asprintf_freed(bool bug) {
    char *text;
    REQUIRE(asprintf(&text, "the answer is still %d", opaque(42)) == 22);
    if (bug) free(opaque(text));
    use(text[20]); // FINDS use-after-free asprintf_freed
    if (!bug) free(text);
}

SEPARATE void getline_past_end(bool bug) {
    char input[] = "one line\n", *line = NULL;
    size_t capacity = 0;
    FILE *file = fmemopen(input, strlen(input), "r");
    REQUIRE(getline(&line, &capacity, file) == 9);
    line[capacity - 1] = 0;
    use(line[opaque(bug ? capacity : capacity - 1)]); // FINDS heap-overflow getline_past_end
    free(line);
    fclose(file);
}

/* The C library's memory and string functions. */

SEPARATE void memcpy_past_end(bool bug) {
    char *from = filled(64), *to = filled(35);
    memcpy(to, from, opaque(bug ? 36 : 35)); // FINDS heap-overflow memcpy_past_end
    escape(to);
    free(from);
    free(to);
}

SEPARATE void memmove_from_past_end(bool bug) {
    char *block = filled(200);
    memmove(block, block + 1, opaque(bug ? 200 : 199)); // FINDS heap-overflow memmove_from_past_end
    escape(block);
    free(block);
}

/* Long enough for memset to use a string instruction. */
SEPARATE void memset_past_end(bool bug) {
    char *block = filled(5001);
    memset(block, 0, opaque(bug ? 5002 : 5001)); // FINDS heap-overflow memset_past_end
    escape(block);
    free(block);
}

SEPARATE void memcmp_past_end(bool bug) {
    char *small = filled(10), *large = filled(20);
    use(memcmp(small, large, opaque(bug ? 11 : 10))); // FINDS heap-overflow memcmp_past_end
    free(small);
    free(large);
}

SEPARATE void strcpy_no_room(bool bug) {
    const char *text = "no room for the end";
    char *copy = filled(strlen(text) + !bug);
    strcpy(copy, opaque(text)); // FINDS heap-overflow strcpy_no_room
    escape(copy);
    free(copy);
}

/* The text fits, but the zeros that follow it do not. */
SEPARATE void strncpy_pads_past_end(bool bug) {
    char *copy = filled(10);
    size_t limit = opaque(bug ? 12 : 10);
    strncpy(copy, opaque("abc"), limit); // FINDS heap-overflow strncpy_pads_past_end
    escape(copy);
    free(copy);
}

SEPARATE void strcat_no_room(bool bug) {
    char *text = filled(bug ? 9 : 10);
    strcpy(text, "left");
    strcat(opaque(text), opaque("right")); // FINDS heap-overflow strcat_no_room
    escape(text);
    free(text);
}

/* The limit does not count the terminator. */
SEPARATE void strncat_no_room(bool bug) {
    char *text = filled(10);
    strcpy(text, "left");
    size_t limit = opaque(bug ? 6 : 5);
    strncat(text, opaque("and then more"), limit); // FINDS heap-overflow strncat_no_room
    escape(text);
    free(text);
}

SEPARATE void strlen_unterminated(bool bug) {
    char *text = filled(13);
    if (!bug) text[12] = 0;
    use(strlen(text)); // FINDS heap-overflow strlen_unterminated
    free(text);
}

SEPARATE void strchr_unterminated(bool bug) {
    char *text = filled(37);
    if (!bug) text[36] = 0;
    use(strchr(text, '/')); // FINDS heap-overflow strchr_unterminated
    free(text);
}

SEPARATE void strcmp_unterminated(bool bug) {
    char *text = filled(5);
    if (!bug) text[4] = 0;
    use(strcmp(text, opaque("xxxxxxxx"))); // FINDS heap-overflow strcmp_unterminated
    free(text);
}

SEPARATE void wcscpy_no_room(bool bug) {
    wchar_t *copy = malloc(opaque(bug ? 5 : 6) * sizeof *copy);
    wcscpy(copy, opaque(L"broad")); // FINDS heap-overflow wcscpy_no_room
    escape(copy);
    free(copy);
}

SEPARATE void snprintf_wrong_size(bool bug) {
    char *text = filled(9);
    size_t size = opaque(bug ? 11 : 9);
    snprintf(text, size, "number %d", opaque(123456)); // FINDS heap-overflow snprintf_wrong_size
    escape(text);
    free(text);
}

SEPARATE void printf_freed(bool bug) {
    struct record *record = new_record("printed");
    if (bug) free(opaque(record));
    printf("[%s]\n", record->name); // FINDS use-after-free printf_freed
    barrier();
    if (!bug) free(record);
}

/* Buffers of system calls. */

SEPARATE void pipe_holding(int ends[2], const char *text) {
    REQUIRE(pipe(ends) == 0);
    REQUIRE(write(ends[1], text, strlen(text)) == (ssize_t)strlen(text));
}

SEPARATE void close_pipe(int ends[2]) {
    close(ends[0]);
    close(ends[1]);
}

SEPARATE void read_call_past_end(bool bug) {
    int ends[2];
    pipe_holding(ends, "more than ten bytes");
    char *buffer = filled(10);
    use(read(ends[0], buffer, opaque(bug ? 12 : 10))); // FINDS heap-overflow read_call_past_end
    free(buffer);
    close_pipe(ends);
}

SEPARATE void write_call_past_end(bool bug) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    char *buffer = filled(10);
    size_t size = opaque(bug ? 11 : 10);
    use(write(ends[1], buffer, size)); // FINDS heap-overflow write_call_past_end
    free(buffer);
    close_pipe(ends);
}

SEPARATE void readv_call_past_end(bool bug) {
    int ends[2];
    pipe_holding(ends, "more than ten bytes");
    struct iovec parts[2] = {{filled(4), 4}, {filled(6), bug ? 7 : 6}};
    use(readv(ends[0], parts, 2)); // FINDS heap-overflow readv_call_past_end
    free(parts[0].iov_base);
    free(parts[1].iov_base);
    close_pipe(ends);
}

SEPARATE void open_freed_path(bool bug) {
    struct record *record = new_record("/dev/null");
    if (bug) free(opaque(record));
    int fd = open(record->name, O_RDONLY); // FINDS use-after-free open_freed_path
    if (!bug) free(record);
    if (fd >= 0) close(fd);
}

/* Lifetimes. */

SEPARATE void write_freed(bool bug) {
    struct record *record = new_record("written");
    if (bug) free(opaque(record));
    record->count = 1; // FINDS use-after-free write_freed
    escape(record);
    if (!bug) free(record);
}

SEPARATE void *free_argument(void *block) {
    free(block);
    return NULL;
}

SEPARATE void freed_by_other_thread(bool bug) {
    struct record *record = new_record("handed over");
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, free_argument, bug ? record : NULL) == 0);
    REQUIRE(pthread_join(thread, NULL) == 0);
    use(record->count); // FINDS use-after-free freed_by_other_thread
    if (!bug) free(record);
}

SEPARATE void double_free(bool bug) {
    char *block = filled(40);
    free(opaque(block));
    free(opaque(bug ? block : NULL)); // FINDS invalid-free double_free
    barrier();
}

SEPARATE void free_stack(bool bug) {
    _Alignas(16) char local[64] = {0};
    char *buffer = bug ? local + 16 : filled(48);
    free(opaque(buffer)); // FINDS invalid-free free_stack
    barrier();
}

SEPARATE void free_global(bool bug) {
    static _Alignas(16) char global[64];
    char *buffer = bug ? global + 16 : filled(48);
    free(opaque(buffer)); // FINDS invalid-free free_global
    barrier();
}

/* Where the bad free returns, the block is freed properly so that it does not also leak. */
SEPARATE void free_interior(bool bug) {
    struct record *record = new_record("inside");
    free(opaque(bug ? record->name : (char *)record)); // FINDS invalid-free free_interior
    barrier();
    if (bug) free(record);
}

static const struct test_case cases[] = {
    CASE(read_past_end),
    CASE(write_past_odd_end),
    CASE(read_before_start),
    CASE(write_before_start),
    CASE(wide_read_overlaps_end),
    CASE(vector_write_overlaps_end),
    CASE(empty_block),
    CASE(calloc_past_end),
    CASE(realloc_shrunk),
    CASE(realloc_moved),
    CASE(aligned_past_end),
    CASE(huge_past_end),
    CASE(strdup_past_end),
    CASE(asprintf_freed),
    CASE(getline_past_end),
    CASE(memcpy_past_end),
    CASE(memmove_from_past_end),
    CASE(memset_past_end),
    CASE(memcmp_past_end),
    CASE(strcpy_no_room),
    CASE(strncpy_pads_past_end),
    CASE(strcat_no_room),
    CASE(strncat_no_room),
    CASE(strlen_unterminated),
    CASE(strchr_unterminated),
    CASE(strcmp_unterminated),
    CASE(wcscpy_no_room),
    CASE(snprintf_wrong_size),
    CASE(printf_freed),
    CASE(read_call_past_end),
    CASE(write_call_past_end),
    CASE(readv_call_past_end),
    CASE(open_freed_path),
    CASE(write_freed),
    CASE(freed_by_other_thread),
    CASE(double_free),
    CASE(free_stack),
    CASE(free_global),
    CASE(free_interior),
};

int main(int argc, char **argv) { return RUN_CASES(argc, argv, cases); }
