/* Reads into memory that ends early: what each kind of file answers, and what it keeps. */
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "common.h"

#define PAGE 4096

/* The compiler must not know how short the buffer is. */
static char *room_for(size_t len) {
    size_t pages = len / PAGE + 1;
    char *volatile start =
        CHECK_OK(mmap(0, (pages + 1) * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    CHECK_OK(mprotect(start + pages * PAGE, PAGE, PROT_NONE));
    return start + pages * PAGE - len;
}

/* The same, but the next page is mapped and lies past the end of its file. */
static char *room_in_file(size_t len) {
    int fd = file_with("backing", "");
    CHECK_OK(ftruncate(fd, PAGE));
    char *start = CHECK_OK(mmap(0, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    return start + PAGE - len;
}

static int unread(int fd) {
    int count;
    CHECK_OK(ioctl(fd, FIONREAD, &count));
    return count;
}

static void regular_files(void) {
    int fd = file_with("file", "0123456789");
    CHECK_ERRNO(read(fd, bad_pointer, 4), EFAULT);
    CHECK_EQ(read(fd, room_for(3), 8), 3);
    CHECK_EQ(read(fd, room_in_file(2), 8), 2);
    CHECK_READS(fd, "56789");
    CHECK_EQ(read(fd, bad_pointer, 4), 0);
    CHECK_EQ(readv(fd, &(struct iovec){bad_pointer, 4}, 1), 0);
    CHECK_EQ(pread(fd, bad_pointer, 4, 10), 0);
    CHECK_EQ(preadv(fd, &(struct iovec){bad_pointer, 4}, 1, 99), 0);
    CHECK_ERRNO(pread(fd, bad_pointer, 4, 9), EFAULT);

    char text[64];
    int name = CHECK_OK(open("/proc/self/comm", O_RDONLY));
    CHECK_ERRNO(read(name, bad_pointer, 4), EFAULT);
    CHECK_EQ(read(name, text, sizeof text), strlen("bad_buffers\n"));
    CHECK_EQ(read(name, bad_pointer, 4), 0);

    CHECK_EQ(read(open("/dev/null", O_RDONLY), bad_pointer, 4), 0);
    CHECK_ERRNO(read(open("/dev/zero", O_RDONLY), bad_pointer, 4), EFAULT);
    CHECK_ERRNO(read(open(".", O_RDONLY), bad_pointer, 4), EISDIR);
}

static void directories(const char *path) {
    char records[8192];
    int fd = CHECK_OK(open(path, O_RDONLY));
    CHECK_ERRNO(syscall(SYS_getdents64, fd, bad_pointer, 8), EINVAL);
    CHECK_ERRNO(syscall(SYS_getdents64, fd, bad_pointer, 4096), EFAULT);
    CHECK_ERRNO(syscall(SYS_getdents64, fd, room_for(8), 4096), EFAULT);
    /* Each of ".", ".." and a short name takes 24 bytes. */
    CHECK_EQ(syscall(SYS_getdents64, fd, room_for(30), 4096), 24);
    CHECK_EQ(syscall(SYS_getdents64, fd, records, sizeof records), 48);
    CHECK_EQ(syscall(SYS_getdents64, fd, bad_pointer, 4096), 0);
    CHECK_EQ(syscall(SYS_getdents, fd, bad_pointer, 4096), 0);
}

static void *feed(void *fd) {
    linger();
    put((long)fd, "late");
    return NULL;
}

/* What pipes and stream sockets have in common. */
static void stream(int ends[2]) {
    put(ends[1], "0123456789");
    CHECK_ERRNO(read(ends[0], bad_pointer, 10), EFAULT);
    CHECK_ERRNO(read(ends[0], room_for(4), 10), EFAULT);
    CHECK_ERRNO(read(ends[0], room_in_file(4), 10), EFAULT);
    struct iovec parts[] = {{room_for(4), 4}, {bad_pointer, 6}};
    CHECK_ERRNO(readv(ends[0], parts, 2), EFAULT);
    CHECK_ERRNO(pread(ends[0], bad_pointer, 10, 0), ESPIPE);
    char *enough = room_for(10);
    CHECK_EQ(read(ends[0], enough, 100), 10);
    CHECK(memcmp(enough, "0123456789", 10) == 0);

    pthread_t feeder = start(feed, ends[1]);
    CHECK_ERRNO(read(ends[0], bad_pointer, 10), EFAULT);
    finish(feeder);
    CHECK_READS(ends[0], "late");

    CHECK_OK(fcntl(ends[0], F_SETFL, O_NONBLOCK));
    CHECK_ERRNO(read(ends[0], bad_pointer, 10), EAGAIN);
    CHECK_OK(close(ends[1]));
    CHECK_EQ(read(ends[0], bad_pointer, 10), 0);
}

static void pipes(void) {
    static char pages[3 * PAGE];
    int ends[2];
    CHECK_OK(pipe(ends));
    for (size_t i = 0; i < sizeof pages; i++)
        pages[i] = i % 251;
    CHECK_EQ(write(ends[1], pages, sizeof pages), sizeof pages);
    char *room = room_for(2 * PAGE + 100);
    CHECK_EQ(read(ends[0], room, sizeof pages), 2 * PAGE);
    CHECK_EQ(unread(ends[0]), PAGE);
    CHECK(memcmp(room, pages, 2 * PAGE) == 0);
    CHECK_EQ(read(ends[0], room, sizeof pages), PAGE);
    CHECK(memcmp(room, pages + 2 * PAGE, PAGE) == 0);
    stream(ends);
}

static void sockets(void) {
    int ends[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    CHECK_ERRNO(recv(ends[0], bad_pointer, 10, MSG_DONTWAIT), EAGAIN);
    put(ends[1], "received");
    CHECK_ERRNO(recv(ends[0], room_for(4), 10, 0), EFAULT);
    CHECK_EQ(recv(ends[0], room_for(8), 10, 0), 8);
    stream(ends);
    CHECK_EQ(recv(ends[0], bad_pointer, 10, 0), 0);

    /* A datagram that cannot be stored is dropped whole. */
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, ends));
    CHECK_ERRNO(read(ends[0], bad_pointer, 10), EAGAIN);
    put(ends[1], "dropped");
    put(ends[1], "fits");
    CHECK_ERRNO(read(ends[0], room_for(4), 10), EFAULT);
    CHECK_EQ(read(ends[0], room_for(4), 10), 4);
    put(ends[1], "dropped");
    CHECK_ERRNO(recv(ends[0], room_for(4), 10, 0), EFAULT);
    CHECK_ERRNO(recv(ends[0], room_for(4), 10, 0), EAGAIN);
}

static void counters_and_events(void) {
    int event = CHECK_OK(eventfd(0, EFD_NONBLOCK));
    CHECK_ERRNO(read(event, bad_pointer, 8), EAGAIN);
    CHECK_OK(eventfd_write(event, 1));
    CHECK_ERRNO(read(event, bad_pointer, 4), EINVAL);
    CHECK_ERRNO(read(event, room_for(4), 8), EFAULT);

    /* An event with no name takes 16 bytes. Only the one that faults is lost. */
    int watcher = CHECK_OK(inotify_init1(IN_NONBLOCK)), fd = file_with("watched", "");
    CHECK_OK(inotify_add_watch(watcher, "watched", IN_MODIFY | IN_ATTRIB));
    put(fd, "x");
    CHECK_OK(fchmod(fd, 0600));
    CHECK_ERRNO(read(watcher, room_for(4), 4096), EFAULT);
    CHECK_EQ(unread(watcher), 16);

    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    int epoll = CHECK_OK(epoll_create1(0));
    CHECK_EQ(epoll_wait(epoll, bad_pointer, 1, 0), 0);
    CHECK_ERRNO(epoll_wait(fd, bad_pointer, 1, 0), EINVAL);
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, watcher, &ready));
    CHECK_ERRNO(epoll_wait(epoll, bad_pointer, 1, 0), EFAULT);
    CHECK_ERRNO(epoll_wait(epoll, (void *)room_in_file(4), 1, 0), EFAULT);
    CHECK_EQ(epoll_wait(epoll, &ready, 1, 0), 1);
}

int main(void) {
    regular_files();
    CHECK_OK(mkdir("directory", 0700));
    file_with("directory/a", "");
    directories("directory");
    CHECK_ERRNO(syscall(SYS_getdents64, open("file", O_RDONLY), bad_pointer, 4096), ENOTDIR);
    pipes();
    sockets();
    counters_and_events();
    CHECK_EQ(syscall(SYS_getrandom, room_in_file(5), 100, 0), 5);
}
