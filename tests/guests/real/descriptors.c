/* Each process has a whole table of descriptors, with nothing of the recorder's in it. */
#include <poll.h>
#include <sched.h>
#include <sys/resource.h>

#include "outsider.h"

static struct rlimit limits(void) {
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &limit));
    return limit;
}

static void *nothing(void *unused) { return unused; }

/* Does what needs no descriptor on Linux, but might in a recorder. */
static void use_no_descriptor(int fd) {
    char *text = CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0));
    CHECK_STR(text, "text");
    int *word = shared_page();
    CHECK_EXITS(IN_CHILD(*word = 1), 0);
    CHECK_EQ(*word, 1);
    finish(start(nothing, 0));
}

static void after_exec(void) { put(1, "went on\n"); }

static void together(void) {
    enum { CHILDREN = 6 };
    struct gate done = new_gate();
    pid_t children[CHILDREN];
    for (int i = 0; i < CHILDREN; i++) {
        struct gate full = new_gate();
        children[i] = IN_CHILD({
            close(done.ends[1]);
            for (rlim_t n = limits().rlim_cur * 3 / 4; n > 0; n--) CHECK_OK(open("/dev/null", O_RDONLY));
            open_gate(full);
            pass_gate(done);
        });
        close(full.ends[1]);
        pass_gate(full);
    }
    for (int i = 0; i < CHILDREN; i++) open_gate(done);
    for (int i = 0; i < CHILDREN; i++) CHECK_EXITS(children[i], 0);
}

static void exhausted(void) {
    int fd = file_with("file", "text"), last = fd;
    for (int next; (next = open("file", O_RDONLY | O_CLOEXEC)) != -1;) last = next;
    CHECK_EQ(errno, EMFILE);
    CHECK_EQ(last, limits().rlim_cur - 1);
    use_no_descriptor(fd);
    /* A child's limit is its own. */
    struct rlimit raised = {last + 2, limits().rlim_max};
    CHECK_EXITS(IN_CHILD(CHECK_OK(setrlimit(RLIMIT_NOFILE, &raised)); CHECK_EQ(dup(fd), last + 1)), 0);
    CHECK_ERRNO(dup(fd), EMFILE);
    exec_case("after_exec");
}

static void high_numbers(void) {
    struct gate gate = new_gate();
    int top = limits().rlim_cur - 1, fd = file_with("file", "text");
    CHECK_EQ(fcntl(gate.ends[0], F_DUPFD, 1500), 1500);
    CHECK_ERRNO(dup2(fd, top + 1), EBADF);
    for (int number = top; number > top - 16; number--) {
        CHECK_ERRNO(fcntl(number, F_GETFD), EBADF);
        CHECK_EQ(dup2(gate.ends[1], number), number);
        CHECK_EXITS(IN_CHILD(put(number, "high")), 0);
        CHECK_EQ(poll(&(struct pollfd){1500, POLLIN, 0}, 1, -1), 1);
        CHECK_READS(1500, "high");
    }
    CHECK_EQ(dup2(fd, top), top);
    use_no_descriptor(top);
    exec_case("high_after_exec");
}

/* As Valgrind takes its own. */
static void lowest_of_the_highest(void) {
    int end = limits().rlim_cur - 2, fd = file_with("file", "text");
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){end, limits().rlim_max}));
    for (int number = end - 12; number < end; number++) CHECK_EQ(fcntl(fd, F_DUPFD, end - 12), number);
    CHECK_ERRNO(fcntl(fd, F_DUPFD, end - 12), EMFILE);
    exec_case("high_after_exec");
}

static void high_after_exec(void) { CHECK_READS(limits().rlim_cur - 1, "text"); }

/* The recorder has the first process's id, and files of its own under such numbers. */
static void linked(void) {
    CHECK_OK(mkdir("inner", 0777));
    CHECK_OK(chdir("inner"));
    char path[64];
    sprintf(path, "/proc/%d/cwd", getpid());
    CHECK_OK(symlink(path, "here"));
    CHECK_OK(close(CHECK_OK(open("here/made", O_WRONLY | O_CREAT, 0666))));
    int file = CHECK_OK(open("made", O_RDONLY));
    for (int number = 100; number > file; number--) {
        CHECK_EQ(dup2(file, number), number);
        sprintf(path, "/proc/%d/fd/%d", getpid(), number);
        CHECK_OK(symlink(path, "link"));
        struct stat own, reached;
        int opened = CHECK_OK(open("link", O_RDONLY));
        CHECK(fstat(file, &own) == 0 && fstat(opened, &reached) == 0 && own.st_ino == reached.st_ino);
        CHECK(close(opened) == 0 && close(number) == 0 && unlink("link") == 0);
    }
}

static void closing_all(void) {
    int limit = limits().rlim_cur;
    CHECK_OK(close_range(3, ~0U, 0));
    use_no_descriptor(file_with("file", "text"));
    CHECK_OK(close(3));
    for (int fd = 3; fd < limit; fd++) CHECK_ERRNO(close(fd), EBADF);
    use_no_descriptor(file_with("other", "text"));
    CHECK_OK(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC));
    exec_case("after_exec");
}

/* Runs the statements in a child that shares the descriptors, but not the memory. */
#define SHARING_FILES(...)                                                             \
    ({                                                                                 \
        pid_t cloned_ = CHECK_OK(syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0)); \
        if (cloned_ == 0) {                                                            \
            __VA_ARGS__;                                                               \
            _exit(0);                                                                  \
        }                                                                              \
        cloned_;                                                                       \
    })

static void shared_table(void) {
    static volatile int own;
    struct gate opened = new_gate(), closed = new_gate();
    pid_t child = SHARING_FILES({
        own = 1;
        move_descriptor(file_with("file", "text"), 30);
        CHECK_OK(lock_byte(30, F_SETLK, F_WRLCK, 0));
        open_gate(opened);
        pass_gate(closed);
        CHECK_ERRNO(fcntl(30, F_GETFD), EBADF);
        put(31, "through the parent's descriptor\n");
    });
    pass_gate(opened);
    CHECK_EQ(own, 0);
    CHECK_READS(30, "text");
    /* Locks belong to the table. */
    CHECK_EQ(holder_of(30, 0), 0);
    move_descriptor(30, 31);
    CHECK_OK(dup2(1, 31));
    open_gate(closed);
    CHECK_EXITS(child, 0);

    /* An exec takes a copy of the table before it closes anything. */
    int fd = CHECK_OK(open("file", O_RDWR | O_CLOEXEC));
    CHECK_EXITS(SHARING_FILES(exec_case("after_exec")), 0);
    use_no_descriptor(fd);
}

MAIN(CASE(linked), CASE(together), CASE(exhausted), CASE(high_numbers), CASE(lowest_of_the_highest), CASE(high_after_exec), CASE(closing_all),
     CASE(shared_table), CASE(after_exec))
