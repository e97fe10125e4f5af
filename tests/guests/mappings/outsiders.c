/* Programs whose file `data` is changed by a process that is not recorded. */
#include <vassert.h>

#include "common.h"

#define TURNS 20

/* Not recorded: stores to a page that stays dirty, which leaves the file's times alone. */
static void keep_storing(void) {
    char *view = map(CHECK_OK(open("data", O_RDWR)), PAGE, READ_WRITE, MAP_SHARED, 0);
    for (int turn = 0; turn < TURNS; turn++) {
        *view = 'a' + turn;
        CHECK_OK(mkdir("stored", 0700));
        while (exists("stored")) usleep(200);
    }
}

static void map_each_store(int flags) {
    for (int turn = 0; turn < TURNS; turn++) {
        while (!exists("stored")) usleep(200);
        int fd = CHECK_OK(open("data", O_RDONLY));
        char *view = map(fd, PAGE, PROT_READ, flags, 0);
        putchar(*view);
        CHECK_OK(munmap(view, PAGE));
        CHECK_OK(close(fd));
        CHECK_OK(rmdir("stored"));
    }
}

static void map_privately(void) { map_each_store(MAP_PRIVATE); }
static void map_shared(void) { map_each_store(MAP_SHARED); }

static char *view_after_write(void) {
    char *view = map(CHECK_OK(open("data", O_RDONLY)), PAGE, PROT_READ, MAP_SHARED, 0);
    await("written");
    return view;
}

static void print(void) {
    char *view = view_after_write();
    CHECK_EQ(write(1, view, 4), 4);
    CHECK_OK(munmap(view, PAGE));
}

/* In these, nothing but an assertion looks at the change before the mapping is gone. */
static char *asserted_view(void) {
    char *view = view_after_write();
    VASSERT(strcmp(view, "good") == 0);
    return view;
}

static void unmap(void) { CHECK_OK(munmap(asserted_view(), PAGE)); }

static void cut_off(void) {
    asserted_view();
    CHECK_OK(truncate("data", 0));
}

static void write_over(void) {
    asserted_view();
    put_at(CHECK_OK(open("data", O_WRONLY)), 0, "good");
}

static void append(void) {
    asserted_view();
    CHECK_EQ(write(CHECK_OK(open("data", O_WRONLY | O_APPEND)), "more", 4), 4);
}

static void map_over(void) {
    CHECK_OK(mmap(asserted_view(), PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
}

static void move_over(void) {
    char *zeros = map(-1, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, 0);
    CHECK_OK(mremap(zeros, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, asserted_view()));
}

/* Follows a log as it grows, by its length. */
static void follow(int flags) {
    int fd = CHECK_OK(open("data", O_RDONLY));
    off_t before = size_of(fd);
    char *view = map(fd, before, PROT_READ, flags, 0);
    await("written");
    off_t after = size_of(fd);
    view = CHECK_OK(mremap(view, before, after, MREMAP_MAYMOVE));
    CHECK_EQ(write(1, view, after), after);
}

static void follow_privately(void) { follow(MAP_PRIVATE); }
static void follow_shared(void) { follow(MAP_SHARED); }

/* The outsider's `fsync` clears what has been stored past the end, long after the last store. */
static void write_back(void) {
    int fd = CHECK_OK(open("data", O_RDWR));
    char *tail = map(fd, PAGE, READ_WRITE, MAP_SHARED, 0) + size_of(fd);
    for (int turn = 0; turn < 100; turn++) getppid();
    *tail = '!';
    await("written");
    printf("%d\n", *tail);
}

MAIN(CASE(keep_storing), CASE(map_privately), CASE(map_shared), CASE(print), CASE(unmap),
     CASE(cut_off), CASE(write_over), CASE(append),
     CASE(map_over), CASE(move_over), CASE(follow_privately), CASE(follow_shared),
     CASE(write_back))
