/* Programs that must leave a file as it is, or as others make it. */
#include <sys/file.h>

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

static void overwrite_running_program(void) {
    struct stat before, after;
    CHECK_OK(stat(program_invocation_name, &before));
    CHECK_ERRNO(open(program_invocation_name, O_RDWR), ETXTBSY);
    CHECK_ERRNO(open(program_invocation_name, O_RDONLY | O_TRUNC), ETXTBSY);
    CHECK_ERRNO(creat("/proc/self/exe", 0700), ETXTBSY);
    CHECK_ERRNO(truncate(program_invocation_name, 0), ETXTBSY);
    CHECK_OK(stat(program_invocation_name, &after));
    CHECK_EQ(after.st_size, before.st_size);
}

/* Another open of the file would break the lease, and send a fatal SIGIO. */
static void map_leased_file(void) {
    int fd = CHECK_OK(open("leased", O_RDWR | O_CREAT, 0600));
    put_at(fd, 0, "text");
    if (fcntl(fd, F_SETLEASE, F_WRLCK) == -1) return;
    CHECK_STR(map(fd, PAGE, PROT_READ, MAP_PRIVATE, 0), "text");
    CHECK_STR(map(fd, PAGE, READ_WRITE, MAP_SHARED, 0), "text");
    CHECK_EQ(fcntl(fd, F_GETLEASE), F_WRLCK);
}

/* A file that is mapped again holds a lock only through the mappings of that description. */
static void map_locked_file(void) {
    put_at(CHECK_OK(creat("locked", 0600)), 0, "text");
    for (int turn = 0; turn < 3; turn++) {
        int locked = CHECK_OK(open("locked", O_RDONLY)), other = CHECK_OK(open("locked", O_RDONLY));
        CHECK_OK(flock(locked, LOCK_EX | LOCK_NB));
        char *first = map(locked, PAGE, PROT_READ, MAP_SHARED, 0);
        fcntl(locked, F_SETFL, O_DIRECT);
        if (turn == 1) CHECK_OK(munmap(first, PAGE));
        char *second = map(other, PAGE, PROT_READ, MAP_SHARED, 0);
        if (turn != 1) CHECK_OK(munmap(first, PAGE));
        CHECK_OK(close(locked));
        CHECK_OK(flock(other, LOCK_EX | LOCK_NB));
        CHECK_STR(second, "text");
        CHECK_OK(munmap(second, PAGE));
        CHECK_OK(close(other));
    }
}

MAIN(CASE(map_locked_file), CASE(overwrite_running_program), CASE(map_leased_file),
     CASE(store_past_end), CASE(read_and_map), CASE(hold_writable), CASE(scan_log))
