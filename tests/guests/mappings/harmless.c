/* Programs that never change the file `data`, while others do. */
#include "common.h"

/* Not recorded: leaves bytes past the file's end, where an append is about to land. */
static void store_past_end(void) {
    int fd = CHECK_OK(open("data", O_RDWR));
    map(fd, PAGE, READ_WRITE, MAP_SHARED, 0)[size_of(fd)] = '!';
}

static void read_and_map(void) {
    int fd = CHECK_OK(open("data", O_RDONLY));
    char first;
    CHECK_EQ(read(fd, &first, 1), 1);
    for (int turn = 0; turn < 4; turn++) {
        char *view = map(fd, PAGE, PROT_READ, turn % 2 ? MAP_PRIVATE : MAP_SHARED, 0);
        CHECK_EQ(*view, first);
        CHECK_OK(msync(view, PAGE, MS_SYNC));
        CHECK_OK(munmap(view, PAGE));
    }
    *map(fd, PAGE, READ_WRITE, MAP_PRIVATE, 0) = '?';
}

/* It may store, and never does. */
static void hold_writable(void) {
    map(CHECK_OK(open("data", O_RDWR)), 1, READ_WRITE, MAP_SHARED, 0);
    dprintf(1, "done\n");
    while (!exists("done")) {}
}

/* Counts the lines of a log again and again. */
static void scan_log(void) {
    dprintf(1, "done\n");
    long lines = 0;
    while (!exists("done")) {
        int fd = CHECK_OK(open("data", O_RDONLY));
        off_t size = size_of(fd);
        char *view = map(fd, size, PROT_READ, MAP_SHARED, 0);
        for (off_t at = 0; at < size; at++) lines += view[at] == '\n';
        CHECK_OK(munmap(view, size));
        CHECK_OK(close(fd));
    }
    dprintf(1, "%ld\n", lines);
}

MAIN(CASE(store_past_end), CASE(read_and_map), CASE(hold_writable), CASE(scan_log))
