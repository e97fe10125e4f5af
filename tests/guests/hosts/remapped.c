/* Maps one small file again and again, as a build does a library, and then changes something about it. */
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "tree/family.h"

static volatile char *map(const char *path, int protection, long pages, long first) {
    int fd = CHECK_OK(open(path, O_RDONLY));
    void *start = CHECK_OK(mmap(NULL, pages * PAGE, protection, MAP_PRIVATE, fd, first * PAGE));
    CHECK_OK(close(fd));
    return start;
}

/* Its two pages start with 1 and 2. Another file is mapped as often after it. */
static void make_familiar(void) {
    CHECK_OK(mkdir("old", 0700));
    for (int i = 0; i < 2; i++) {
        const char *path = i ? "old/other" : "old/file";
        int fd = CHECK_OK(open(path, O_WRONLY | O_CREAT, 0600));
        CHECK(write(fd, i ? "\7" : "\1", 1) == 1 && pwrite(fd, "\2", 1, PAGE) == 1 && close(fd) == 0);
        usleep(50000);
        for (int round = 0; round < 8; round++) {
            volatile char *start = map(path, PROT_READ | PROT_WRITE, 2, 0);
            CHECK(start[0]++ == (i ? 7 : 1) && start[PAGE]++ == 2 && start[PAGE + 1]++ == 0);
            CHECK_OK(munmap((char *)start, 2 * PAGE));
        }
    }
}

static void expect_name(volatile char *start, const char *ending) {
    char line[4200];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps) && strtoul(line, NULL, 16) != (unsigned long)start) {}
    CHECK_STR(line + strlen(line) - strlen(ending), ending);
    fclose(maps);
}

static void expect_bus_error(volatile char *at) {
    int status;
    CHECK_OK(waitpid(IN_CHILD((void)*at), &status, 0));
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGBUS);
}

static void past_the_end(void) {
    make_familiar();
    volatile char *start = map("old/file", PROT_READ, 2, 1);
    CHECK_EQ(start[0], 2);
    expect_bus_error(start + PAGE);
    expect_bus_error(map("old/file", PROT_READ, 1, 2));
    start = CHECK_OK(mremap((char *)start, 2 * PAGE, 64 * PAGE, MREMAP_MAYMOVE));
    CHECK_EQ(start[0], 2);
    expect_bus_error(start + PAGE);
}

static void written(void) {
    make_familiar();
    int fd = CHECK_OK(open("old/file", O_WRONLY));
    CHECK_ERRNO(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, fd, 0), EACCES);
    volatile char *start = map("old/file", PROT_READ, 2, 0);
    CHECK(write(fd, "\3", 1) == 1 && start[0] == 3);
    fd = CHECK_OK(open("old/other", O_WRONLY));
    CHECK(write(fd, "\4", 1) == 1 && *map("old/other", PROT_READ, 1, 0) == 4);
}

static void renamed(void) {
    make_familiar();
    map("old/other", PROT_READ, 1, 0);
    CHECK_OK(rename("old", "new"));
    expect_name(map("new/file", PROT_READ, 1, 1), "/new/file\n");
    expect_name(map("new/other", PROT_READ, 1, 0), "/new/other\n");
    CHECK_OK(link("new/file", "alias"));
    usleep(50000);
    for (int round = 0; round < 3; round++) map("new/file", PROT_READ, 1, 0);
    expect_name(map("alias", PROT_READ, 1, 0), "/alias\n");
}

static void all_closed(void) {
    make_familiar();
    CHECK_OK(close_range(3, ~0U, 0));
    for (int fd = 1020; fd < 1032; fd++) CHECK(dup2(0, fd) == fd || errno == EBADF);
    CHECK_EQ(*map("old/file", PROT_READ, 1, 1), 2);
}

static void shared_table(void) {
    make_familiar();
    pid_t child = CHECK_OK(syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0));
    if (child == 0) _exit(dup2(0, 1000) != 1000);
    CHECK_EXITS(child, 0);
    CHECK_EQ(*map("old/file", PROT_READ, 1, 0), 1);
}

MAIN(CASE(past_the_end), CASE(written), CASE(renamed), CASE(all_closed), CASE(shared_table))
