/* The untouched pages of a private mapping follow its file. */
#include <setjmp.h>
#include <signal.h>
#include <sys/uio.h>
#include <vassert.h>

#include "common.h"

static sigjmp_buf before_load;

static void on_bus_error(int signal) { siglongjmp(before_load, signal); }

static int is_past_end(volatile char *at) {
    signal(SIGBUS, on_bus_error);
    if (sigsetjmp(before_load, 1)) return 1;
    (void)*at;
    return 0;
}

#define CHECK_SHOWS(at, text)  \
    do {                       \
        CHECK_STR(at, (text)); \
        puts(at);              \
    } while (0)

static int file_of(const char *name, off_t len) {
    int fd = CHECK_OK(open(name, O_RDWR | O_CREAT | O_TRUNC, 0600));
    CHECK_OK(ftruncate(fd, len));
    return fd;
}

/* Both a file that is mapped whole, and a small part of a large one. */
static void for_each_layout(void (*check)(int fd, off_t start)) {
    for (off_t start = 0; start <= 1 << 20; start += 1 << 20) {
        int fd = file_of(start ? "part" : "whole", start + 3 * PAGE);
        for (int page = 0; page < 3; page++) put_at(fd, start + page * PAGE, "old");
        check(fd, start);
    }
}

static void check_writes(int fd, off_t start) {
    char *view = map(fd, 3 * PAGE, READ_WRITE, MAP_PRIVATE, start);
    view[PAGE] = 'O';
    view[2 * PAGE] = 'o';
    CHECK_OK(mprotect(view + 2 * PAGE, PAGE, PROT_READ));
    for (int page = 0; page < 3; page++) put_at(fd, start + page * PAGE, "new");
    CHECK_SHOWS(view, "new");
    CHECK_SHOWS(view + PAGE, "Old");
    CHECK_SHOWS(view + 2 * PAGE, "old");
    CHECK_OK(madvise(view + PAGE, PAGE, MADV_DONTNEED));
    CHECK_SHOWS(view + PAGE, "new");
    if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start + 1, 2) == 0) CHECK_STR(view, "n");
}

static void check_lengths(int fd, off_t start) {
    char *view = map(fd, 6 * PAGE, READ_WRITE, MAP_PRIVATE, start);
    view[PAGE] = 'O';
    CHECK(is_past_end(view + 4 * PAGE));
    put_at(fd, start + 4 * PAGE, "far");
    put_at(fd, start + 4 * PAGE + 3, "ther");
    CHECK_SHOWS(view + 4 * PAGE, "farther");
    CHECK_OK(ftruncate(fd, start + 2));
    CHECK_SHOWS(view, "ol");
    CHECK(is_past_end(view + PAGE));
    CHECK_OK(ftruncate(fd, start + 2 * PAGE));
    CHECK_SHOWS(view + PAGE, "");
    put_at(fd, start + 7 * PAGE, "beyond");
    view = CHECK_OK(mremap(view, 6 * PAGE, 8 * PAGE, MREMAP_MAYMOVE));
    CHECK_SHOWS(view + 7 * PAGE, "beyond");
}

static void check_stores(int fd, off_t start) {
    char *early = map(fd, 2 * PAGE, READ_WRITE, MAP_PRIVATE, start);
    early[PAGE] = 'O';
    char *shared = map(fd, 2 * PAGE, READ_WRITE, MAP_SHARED, start);
    char *late = map(fd, 3 * PAGE, PROT_READ, MAP_PRIVATE, start);
    strcpy(shared, "new");
    strcpy(shared + PAGE, "new");
    CHECK_SHOWS(early, "new");
    CHECK_SHOWS(early + PAGE, "Old");
    CHECK_SHOWS(late + PAGE, "new");
    CHECK_SHOWS(late + 2 * PAGE, "old");
    CHECK_OK(munmap(shared, 2 * PAGE));
    put_at(fd, start, "end");
    CHECK_SHOWS(late, "end");
}

static void check_other_process(int fd, off_t start) {
    char *view = map(fd, 2 * PAGE, READ_WRITE, MAP_PRIVATE, start);
    view[PAGE] = 'O';
    fflush(stdout);
    if (CHECK_OK(fork()) == 0) {
        put_at(fd, start, "new");
        put_at(fd, start + PAGE, "new");
        _exit(strcmp(view, "new") || strcmp(view + PAGE, "Old"));
    }
    int status;
    CHECK_OK(wait(&status));
    CHECK_EQ(status, 0);
    CHECK_SHOWS(view, "new");
    CHECK_SHOWS(view + PAGE, "Old");
}

/* Linux has had the flag, RWF_NOAPPEND, since 6.9. */
static void check_no_append(int fd, off_t start) {
    char *view = map(fd, PAGE, PROT_READ, MAP_PRIVATE, start);
    CHECK_OK(fcntl(fd, F_SETFL, O_APPEND));
    if (pwritev2(fd, &(struct iovec){"new", 3}, 1, start, 0x20) == 3) CHECK_STR(view, "new");
}

static int scribble(char *at) { return *at = '!'; }

static void check_assertions(int fd, off_t start) {
    char *view = map(fd, PAGE, READ_WRITE, MAP_PRIVATE, start);
    for (const char *text = "first\0later\0"; *text; text += 6) {
        VASSERT(scribble(view));
        put_at(fd, start, text);
        CHECK_SHOWS(view, text);
    }
}

static void writes(void) { for_each_layout(check_writes); }
static void no_append(void) { for_each_layout(check_no_append); }
static void lengths(void) { for_each_layout(check_lengths); }
static void stores(void) { for_each_layout(check_stores); }
static void other_process(void) { for_each_layout(check_other_process); }
static void assertions(void) { for_each_layout(check_assertions); }

/* A file system gives a removed file's inode to the next one, unless that file is still mapped. */
static void removed_files(void) {
    char *views[8], text[] = "a";
    for (int index = 0; index < 8; index++, ++*text) {
        int fd = file_of("removed", 0);
        put_at(fd, 0, text);
        views[index] = map(fd, PAGE, PROT_READ, MAP_PRIVATE, 0);
        CHECK_OK(close(fd));
        CHECK_OK(unlink("removed"));
    }
    for (int index = 0; index < 8; index++) CHECK_EQ(*views[index], 'a' + index);
}

static void code(void) {
    int fd = file_of("code", 0);
    /* mov al, 1; ret */
    put_at(fd, 0, "\xb0\x01\xc3");
    char (*function)(void) = (void *)map(fd, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, 0);
    for (char text[] = "\x01"; *text < 4; put_at(fd, 1, text)) CHECK_EQ(function(), (*text)++);
}

MAIN(CASE(writes), CASE(lengths), CASE(stores), CASE(other_process), CASE(assertions),
     CASE(no_append), CASE(removed_files), CASE(code))
