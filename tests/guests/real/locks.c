/* Record locks belong to the process that took them. */
#include "outsider.h"

enum { LOCKED = 22 };
enum { RELEASED = -1 };

/* Lets another guest and then the outsider look for the lock. */
static void check_held(int line) {
    pid_t own = getpid();
    CHECK_EXITS(IN_CHILD(CHECK_EQ(holder_of(LOCKED, 0), own)), 0);
    ask(line);
}

#define KEEPS_LOCK(call) (CHECK_OK(call), check_held(__LINE__))

static void hold(void) {
    struct stat status;
    char *view;
    move_descriptor(file_with("file", "text"), LOCKED);
    CHECK_OK(ftruncate(LOCKED, 4 * PAGE));
    tell(getpid());
    KEEPS_LOCK(lock_byte(LOCKED, F_SETLK, F_WRLCK, 0));
    for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
        KEEPS_LOCK(view = mmap(NULL, PAGE, READ_WRITE, sharing, LOCKED, 0));
        CHECK_EQ(view[0], 't');
        KEEPS_LOCK(view = mremap(view, PAGE, 4 * PAGE, MREMAP_MAYMOVE));
        view[3 * PAGE] = 1;
        KEEPS_LOCK(munmap(view, 4 * PAGE));
    }
    KEEPS_LOCK(stat("/proc/self/fd/22", &status));
    CHECK_EQ(status.st_ino, status_of("file").st_ino);
    CHECK_OK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, LOCKED, 0));
    exec_case("after_exec");
}

static void after_exec(void) {
    check_held(__LINE__);
    CHECK_OK(close(CHECK_OK(dup(LOCKED))));
    ask(RELEASED);
}

static void held_by_first(void) {
    meet_outsider();
    hold();
}

static void held_by_child(void) {
    meet_outsider();
    CHECK_EXITS(IN_CHILD(hold()), 0);
}

/* The first process has the recorder's pid, so outsiders see its locks under another. */
static void watch_lock(void) {
    meet_guests();
    pid_t guest = hear();
    int fd = CHECK_OK(open("file", O_RDWR));
    for (long line; (line = hear()) != RELEASED; tell(0)) {
        pid_t holder = holder_of(fd, 0);
        if (guest == first_pid() ? !is_in_run(holder) : holder != guest)
            CHECK_FAILED("after line %ld the holder is %d, not %d", line, holder, guest);
    }
    CHECK_EQ(holder_of(fd, 0), 0);
    tell(0);
}

static void contended(void) {
    pid_t outsider = meet_outsider();
    int fd = CHECK_OK(open("file", O_RDWR));
    CHECK_EQ(holder_of(fd, 0), outsider);
    CHECK_ERRNO(lock_byte(fd, F_SETLK, F_RDLCK, 0), EAGAIN);
    pid_t child = IN_CHILD({
        CHECK_OK(lock_byte(fd, F_SETLKW, F_WRLCK, 0));
        CHECK_READS(fd, "released");
        ask(0);
        await_state(outsider, 'S');
        put(fd, " again");
    });
    await_state(child, 'S');
    tell(child);
    CHECK_EXITS(child, 0);
}

static void contended_outside(void) {
    int fd = file_with("file", "");
    CHECK_OK(lock_byte(fd, F_SETLK, F_WRLCK, 0));
    meet_guests();
    pid_t child = hear();
    put(fd, "released");
    CHECK_OK(lock_byte(fd, F_SETLK, F_UNLCK, 0));
    hear();
    CHECK_EQ(holder_of(fd, 0), child);
    tell(0);
    CHECK_OK(lock_byte(fd, F_SETLKW, F_WRLCK, 0));
    CHECK_READS(CHECK_OK(open("file", O_RDONLY)), "released again");
}

static void reading(void) {
    int fd = CHECK_OK(open("file", O_RDONLY));
    CHECK_OK(lock_byte(fd, F_SETLK, F_RDLCK, 0));
    CHECK_ERRNO(lock_byte(fd, F_SETLK, F_WRLCK, 1), EBADF);
    CHECK_EXITS(IN_CHILD(CHECK_EQ(holder_of(fd, 0), getppid()); CHECK_OK(lock_byte(fd, F_SETLKW, F_RDLCK, 0))), 0);
}

MAIN(CASE(held_by_first), {"held_by_first_outside", watch_lock}, CASE(held_by_child),
     {"held_by_child_outside", watch_lock}, CASE(after_exec), WITH_OUTSIDER(contended), CASE(reading))
