/* Programs that map little of much, or map often. */
#include "common.h"

#define MIB (1L << 20)

static int large_file(void) {
    static char block[MIB];
    int fd = CHECK_OK(open("large", O_RDWR | O_CREAT | O_APPEND, 0600));
    for (int number = 1; number <= 12; number++)
        CHECK_EQ(write(fd, memset(block, number, MIB), MIB), MIB);
    return fd;
}

static void one_page_often(void) {
    int fd = large_file();
    for (int turn = 0; turn < 24; turn++) {
        CHECK_EQ(write(fd, "x", 1), 1);
        char *view = map(fd, PAGE, PROT_READ, turn % 2 ? MAP_SHARED : MAP_PRIVATE, turn / 2 * MIB);
        CHECK_EQ(*view, turn / 2 + 1);
        CHECK_OK(munmap(view, PAGE));
    }
}

static void map_all_often(int flags) {
    int fd = large_file();
    for (int turn = 0; turn < 6; turn++) {
        CHECK_EQ(write(fd, &turn, 1), 1);
        char *view = map(fd, size_of(fd), PROT_READ, flags, 0);
        CHECK_EQ(view[size_of(fd) - 1], turn);
        CHECK_OK(munmap(view, size_of(fd)));
    }
}

static void all_privately(void) { map_all_often(MAP_PRIVATE); }
static void all_shared(void) { map_all_often(MAP_SHARED); }

static void holes(void) {
    const off_t len = 1L << 40;
    int fd = CHECK_OK(memfd_create("holes", 0));
    CHECK_OK(ftruncate(fd, len));
    put_at(fd, len / 2, "middle");
    CHECK_STR(map(fd, PAGE, PROT_READ, MAP_PRIVATE, len / 2), "middle");
    CHECK_STR(map(fd, len, PROT_READ, MAP_PRIVATE, 0) + len / 2, "middle");
    CHECK_STR(map(fd, len, PROT_READ, MAP_SHARED, 0) + len / 2, "middle");
}

/* A mapping grows to much of a file, and replay has all of that. */
static void growing_window(void) {
    int fd = large_file();
    char *view = CHECK_OK(mremap(map(fd, PAGE, PROT_READ, MAP_SHARED, MIB), PAGE, 6 * MIB, MREMAP_MAYMOVE));
    CHECK_EQ(view[6 * MIB - 1], 7);
    CHECK_OK(madvise(view, 6 * MIB, MADV_NOHUGEPAGE));
    CHECK_EQ(write(1, view, 1), 1);
    CHECK_OK(munmap(view, 6 * MIB));
    put_at(fd, 0, "x");
    CHECK_STR(map(fd, PAGE, READ_WRITE, MAP_SHARED, 12 * MIB), "x");
}

/* More of each kind than the limit on descriptors. */
static void many(void) {
    enum { COUNT = 600 };
    static char *views[COUNT];
    for (int index = 0; index < COUNT; index++) {
        int fd = CHECK_OK(open("many", O_RDWR | O_CREAT, 0600));
        int flags[] = {MAP_PRIVATE, MAP_SHARED, MAP_SHARED | MAP_ANONYMOUS};
        dprintf(fd, "%d", index);
        views[index] = map(fd, PAGE, READ_WRITE, flags[index % 3], 0);
        if (index % 3 == 2) sprintf(views[index], "%d", index);
        CHECK_OK(close(fd));
        CHECK_OK(unlink("many"));
    }
    for (int index = 0; index < COUNT; index++) {
        CHECK_EQ(atoi(views[index]), index);
        CHECK_OK(msync(views[index], PAGE, index % 100 == 1 ? MS_SYNC : MS_ASYNC));
        if (index % 2) CHECK_OK(munmap(views[index], PAGE));
    }
}

/* Prints the first and the last page that must not have huge pages. */
static void small_pages(void) {
    char *view = map(-1, 64 * MIB, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, 0);
    madvise(view, 64 * MIB, MADV_HUGEPAGE);
    madvise(view, 64 * MIB, MADV_NOHUGEPAGE);
    view = CHECK_OK(mremap(view, 64 * MIB, 128 * MIB, MREMAP_MAYMOVE));
    dprintf(1, "%lx\n%lx\n", (long)view, (long)view + 128 * MIB - PAGE);
    await("seen");
}

MAIN(CASE(one_page_often), CASE(all_privately), CASE(all_shared),
     CASE(holes), CASE(growing_window), CASE(many), CASE(small_pages))
