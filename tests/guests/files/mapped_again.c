/* A file that is mapped again and again, as a server does it, always shows what it holds by then. */
#include <sys/inotify.h>

#include "common.h"

enum use { TOUCH, WRITE_AND_TOUCH, WRITE };

static void show(const char *name, const char *text, enum use use) {
    int fd = CHECK_OK(open(name, O_RDONLY));
    char *view = CHECK_OK(mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0));
    if (use != TOUCH) CHECK_EQ(write(1, view, 3), 3);
    if (use != WRITE) CHECK_STR(view, text);
    CHECK_OK(munmap(view, 4096));
    CHECK_ERRNO(write(1, view, 3), EFAULT);
    CHECK_OK(close(fd));
}

static void show_often(const char *name, const char *text) {
    for (int turn = 0; turn < 6; turn++) show(name, text, turn % 3);
}

int main(void) {
    int fd = file_with("page", "one");
    show_often("page", "one");
    CHECK_EQ(pwrite(fd, "two", 3, 0), 3);
    show_often("page", "two");
    char *view = CHECK_OK(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, fd, 0));
    view[1] = 'o';
    CHECK_OK(munmap(view, 4096));
    CHECK_OK(close(fd));
    show_often("page", "too");

    int watcher = CHECK_OK(inotify_init1(IN_NONBLOCK));
    struct inotify_event event;
    CHECK_OK(inotify_add_watch(watcher, "page", IN_DELETE_SELF));
    fd = CHECK_OK(open("page", O_RDONLY));
    view = CHECK_OK(mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0));
    CHECK_OK(unlink("page"));
    CHECK_OK(munmap(view, 4096));
    CHECK_OK(close(fd));
    CHECK_EQ(read(watcher, &event, sizeof event), sizeof event);
    CHECK_EQ(event.mask, IN_DELETE_SELF);
}
