/* Processes that run at the same time, while their groups join and split. What they see depends on the schedule, so
 * each leaves that in its memory for the digests, and prints only what must not vary. */
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <vassert.h>

#include "tree/family.h"

enum { CHILDREN = 5 };

#define EACH_CHILD(...) \
    for (int number = 0; number < CHILDREN; number++) IN_CHILD(__VA_ARGS__)

static volatile unsigned long seen;

static void see(unsigned long value) { seen = seen * 31 + value; }

static void compute(long steps) {
    for (long step = 0; step < steps; step++) see(step);
}

static void await_all(void) {
    for (int status; wait(&status) != -1;) CHECK_EQ(status, 0);
}

static volatile long *map(int fd, int protection, int flags) {
    return CHECK_OK(mmap(NULL, PAGE, protection, flags, fd, 0));
}

static int sized(int fd) {
    CHECK_OK(ftruncate(fd, PAGE));
    return fd;
}

static int new_file(void) { return sized(CHECK_OK(open("file", O_RDWR | O_CREAT | O_TRUNC, 0600))); }

/* The first word counts exactly, and the second loses what races. */
static void count(volatile long *words, int rounds, long pause) {
    for (int round = 0; round < rounds; round++) {
        see(__atomic_add_fetch(&words[0], 1, __ATOMIC_SEQ_CST));
        see(words[1]++);
        compute(pause);
    }
}

static void join_and_leave(int fd, int number) {
    for (int visit = 0; visit < 4; visit++) {
        compute(100000 * (number + 1));
        volatile long *words = map(fd, PROT_READ | PROT_WRITE, MAP_SHARED);
        count(words, 20, 5000);
        CHECK_OK(munmap((void *)words, PAGE));
    }
}

static void count_in(int fd) {
    EACH_CHILD(join_and_leave(fd, number));
    await_all();
    CHECK_EQ(*map(fd, PROT_READ, MAP_SHARED), CHILDREN * 80);
}

static void late_file(void) { count_in(new_file()); }

static void late_memfd(void) { count_in(sized(CHECK_OK(memfd_create("late", 0)))); }

static int pass_descriptor(int socket, int fd) {
    char space[CMSG_SPACE(sizeof fd)] __attribute__((aligned(8))) = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1,
                             .msg_control = space, .msg_controllen = sizeof space};
    struct cmsghdr *head = CMSG_FIRSTHDR(&message);
    *head = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(head), &fd, sizeof fd);
    CHECK_EQ(fd == -1 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0), 1);
    memcpy(&fd, CMSG_DATA(head), sizeof fd);
    return fd;
}

static void passed_memfd(void) {
    int ends[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    EACH_CHILD(compute(300000); join_and_leave(pass_descriptor(ends[1], -1), number));
    int fd = sized(CHECK_OK(memfd_create("passed", 0)));
    volatile long *words = map(fd, PROT_READ | PROT_WRITE, MAP_SHARED);
    for (int child = 0; child < CHILDREN; child++) count(words, 10, 20000), pass_descriptor(ends[0], fd);
    await_all();
    CHECK_EQ(words[0], CHILDREN * 90);
}

static void made_writable(void) {
    volatile long *words = map(-1, PROT_READ, MAP_SHARED | MAP_ANONYMOUS);
    EACH_CHILD(for (int visit = 0; visit < 4; visit++) {
        for (int look = 0; look < 50000; look++) see(words[1]);
        CHECK_OK(mprotect((void *)words, PAGE, PROT_READ | PROT_WRITE));
        count(words, 20, 1000);
        CHECK_OK(mprotect((void *)words, PAGE, PROT_READ));
    });
    await_all();
    CHECK_EQ(words[0], CHILDREN * 80);
}

/* The memory changes hands seldom, then too often to be lent, and then seldom again. */
static void contended(void) {
    volatile long *words = map(new_file(), PROT_READ | PROT_WRITE, MAP_SHARED);
    EACH_CHILD(count(words, 5, 200000); count(words, 20000, 10); count(words, 20, 500000));
    await_all();
    CHECK_EQ(words[0], CHILDREN * 20025);
}

/* Each mapping must come to show what is written after it, however close that is. */
static void written_while_mapped(void) {
    int fd = new_file();
    pid_t writer = IN_CHILD(for (long value = 1;; value++) {
        CHECK_EQ(pwrite(fd, &value, sizeof value, 0), sizeof value);
        compute(300);
    });
    pid_t readers[2];
    for (int number = 0; number < 2; number++) {
        readers[number] = IN_CHILD(for (int round = 0; round < 12; round++) {
            volatile long *word = map(fd, PROT_READ, (round + number) % 2 ? MAP_SHARED : MAP_PRIVATE);
            long value;
            CHECK_EQ(pread(fd, &value, sizeof value, 0), sizeof value);
            while (*word <= value) see(*word);
            CHECK_OK(munmap((void *)word, PAGE));
            compute(30000);
        });
    }
    CHECK_EXITS(readers[0], 0);
    CHECK_EXITS(readers[1], 0);
    CHECK_OK(kill(writer, SIGKILL));
    CHECK_DIES(writer, SIGKILL);
}

static void cut_while_mapped(void) {
    int fd = new_file();
    pid_t idlers[2];
    map(fd, PROT_READ, MAP_SHARED);
    for (int number = 0; number < 2; number++) idlers[number] = IN_CHILD(for (;;) compute(100000), getppid());
    for (int round = 0; round < 20; round++) {
        CHECK_OK(ftruncate(fd, round % 2 * PAGE));
        compute(100000);
    }
    for (int number = 0; number < 2; number++) {
        CHECK_OK(kill(idlers[number], SIGKILL));
        CHECK_DIES(idlers[number], SIGKILL);
    }
}

static void vforks(void) {
    EACH_CHILD(for (int round = 0; round < 4; round++) {
        pid_t child = vfork();
        if (child == 0) {
            compute(100000);
            if (round % 2) execlp("true", "true", NULL);
            _exit(0);
        }
        CHECK_EXITS(child, 0);
        compute(100000);
    });
    await_all();
}

static volatile sig_atomic_t is_guarded, handled;

static void first_handler(int signal) { CHECK(!is_guarded), see(signal), handled++; }

static void second_handler(int signal) { CHECK(!is_guarded), see(-signal), handled++; }

/* The fast path changes masks and actions unseen, and a signal from another core must heed them. */
static void signalled(void) {
    pid_t children[CHILDREN];
    sigset_t set = only(SIGUSR1);
    signal(SIGUSR1, first_handler);
    for (int number = 0; number < CHILDREN; number++) {
        children[number] = IN_CHILD(while (handled < 20) {
            CHECK_OK(sigprocmask(SIG_BLOCK, &set, NULL));
            is_guarded = 1;
            compute(300);
            is_guarded = 0;
            CHECK_OK(sigprocmask(SIG_UNBLOCK, &set, NULL));
            CHECK(signal(SIGUSR1, SIG_IGN) == first_handler);
            is_guarded = 1;
            compute(100);
            is_guarded = 0;
            CHECK(signal(SIGUSR1, second_handler) == SIG_IGN);
            compute(300);
            CHECK(signal(SIGUSR1, first_handler) == second_handler);
        });
    }
    for (int left = CHILDREN, status; left > 0; compute(20000)) {
        for (int number = 0; number < CHILDREN; number++) {
            if (!children[number]) continue;
            CHECK_OK(kill(children[number], SIGUSR1));
            if (CHECK_OK(waitpid(children[number], &status, WNOHANG)) == 0) continue;
            CHECK_EQ(status, 0);
            children[number] = 0, left--;
        }
    }
}

/* Each signal finds the other process somewhere on its way into a wait, or in it. */
static void signalled_while_waiting(void) {
    sigset_t set = only(SIGUSR1);
    CHECK_OK(sigprocmask(SIG_BLOCK, &set, NULL));
    signal(SIGUSR2, first_handler);
    struct gate answers = new_gate(), silent = new_gate();
    char byte = 0;
    pid_t child = IN_CHILD({
        struct pollfd signals = {CHECK_OK(signalfd(-1, &set, 0)), POLLIN, 0};
        for (int round = 0; round < 200; round++) {
            struct signalfd_siginfo info;
            CHECK_OK(write(answers.ends[1], &byte, 1));
            CHECK_EQ(poll(&signals, 1, -1), 1);
            CHECK_EQ(read(signals.fd, &info, sizeof info), sizeof info);
        }
        set = only(SIGUSR2);
        for (int round = 0; round < 200; round++) {
            sigset_t old;
            CHECK_OK(sigprocmask(SIG_BLOCK, &set, &old));
            CHECK_OK(write(answers.ends[1], &byte, 1));
            CHECK_EQ(ppoll(&(struct pollfd){silent.ends[0], POLLIN, 0}, 1, NULL, &old), -1);
            CHECK_OK(sigprocmask(SIG_SETMASK, &old, NULL));
        }
    });
    for (int round = 0; round < 400; round++) {
        CHECK_EQ(read(answers.ends[0], &byte, 1), 1);
        compute(round % 20 * 2000);
        CHECK_OK(kill(child, round < 200 ? SIGUSR1 : SIGUSR2));
    }
    CHECK_EXITS(child, 0);
}

static void stopped_and_killed(void) {
    for (int round = 0; round < 3; round++) {
        pid_t children[CHILDREN];
        for (int number = 0; number < CHILDREN; number++) {
            children[number] = IN_CHILD(for (;;) compute(1000), see(number % 2 ? getppid() : clock()));
        }
        for (int number = 0; number < CHILDREN; number++) {
            compute(100000);
            CHECK_OK(kill(children[number], SIGSTOP));
            CHECK_STOPS(children[number], SIGSTOP);
            CHECK_OK(kill(children[number], SIGCONT));
            compute(100000);
            CHECK_OK(kill(children[number], SIGKILL));
            CHECK_DIES(children[number], SIGKILL);
        }
    }
}

static void poked(void) {
    static volatile long word;
    pid_t child = IN_CHILD(while (word < 50) see(word));
    for (long value = 1; value <= 50; value++) {
        struct iovec here = {&value, sizeof value}, there = {(void *)&word, sizeof word};
        if (process_vm_writev(child, &here, 1, &there, 1, 0) == -1) {
            CHECK_EQ(errno, EPERM);
            CHECK_OK(kill(child, SIGKILL));
            return;
        }
        compute(20000);
    }
    CHECK_EXITS(child, 0);
}

/* A token goes round, and each prints while it has that. */
static void ordered_output(void) {
    struct gate gates[CHILDREN];
    for (int number = 0; number < CHILDREN; number++) gates[number] = new_gate();
    EACH_CHILD(for (int round = 0; round < 20; round++) {
        compute(20000 * (CHILDREN - number));
        pass_gate(gates[number]);
        dprintf(1, "%d.%d\n", round, number);
        open_gate(gates[(number + 1) % CHILDREN]);
    });
    open_gate(gates[0]);
    await_all();
}

static void racing_output(void) {
    EACH_CHILD(for (int round = 0; round < 50; round++) compute(20000), dprintf(1, "%d.%d\n", round, number));
    await_all();
}

/* Descriptors 20 and 21 are the ends of one pipe, which is given both small writes and more than it holds. */
static void piped(void) {
    static char bytes[200000];
    struct gate pipe = new_gate();
    CHECK_OK(dup2(pipe.ends[0], 20));
    CHECK_OK(dup2(pipe.ends[1], 21));
    close(pipe.ends[1]);
    IN_CHILD(for (int round = 0; round < 3000; round++) {
        long len = round % 100 ? 10 : sizeof bytes;
        CHECK_EQ(write(21, bytes, len), len);
    });
    close(21);
    while (CHECK_OK(read(20, bytes, 30000))) continue;
    await_all();
}

/* Code at a new address is a new unit, and the cache has room for 8,192. */
static void fills_the_cache(void) {
    static const unsigned char function[] = {0x8d, 0x47, 0x01, 0xc3}; /* lea eax, [rdi + 1]; ret */
    int fd = new_file();
    CHECK_EQ(write(fd, function, sizeof function), sizeof function);
    pid_t busy = IN_CHILD(for (;;) compute(100), see(strtol("12", NULL, 10)));
    pid_t fillers[2];
    for (int number = 0; number < 2; number++) {
        fillers[number] = IN_CHILD(for (long round = 0; round < 4300; round++) {
            void *at = (void *)(0x200000000000 + (2 * round + number) * 2 * PAGE);
            CHECK(mmap(at, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, fd, 0) == at);
            CHECK_EQ(((int (*)(int))at)(round), round + 1);
            CHECK_OK(munmap(at, PAGE));
        });
    }
    CHECK_EXITS(fillers[0], 0);
    CHECK_EXITS(fillers[1], 0);
    CHECK_OK(kill(busy, SIGKILL));
}

static int64_t nanos(void) {
    struct timespec now;
    CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Prints whether a child has read the clock between two of the parent's readings that are too close for a switch. */
static void at_once(void) {
    enum { READINGS = 20000, SHORTEST_SWITCH = 1000 };
    static int64_t own[READINGS], other[READINGS];
    struct gate go = new_gate(), times = new_gate();
    pid_t child = IN_CHILD(for (;;) {
        pass_gate(go);
        for (int at = 0; at < READINGS; at++) other[at] = nanos();
        CHECK_EQ(write(times.ends[1], other, sizeof other), sizeof other);
    });
    int has_met = 0;
    for (long round = atol(getenv("ROUNDS")); round > 0 && !has_met; round--) {
        open_gate(go);
        for (int at = 0; at < READINGS; at++) own[at] = nanos();
        for (size_t done = 0; done < sizeof other;) {
            done += CHECK_OK(read(times.ends[0], (char *)other + done, sizeof other - done));
        }
        for (int at = 1, next = 0; at < READINGS; at++) {
            while (next < READINGS - 1 && other[next] <= own[at - 1]) next++;
            has_met |= own[at - 1] < other[next] && other[next] < own[at] && own[at] - own[at - 1] < SHORTEST_SWITCH;
        }
    }
    CHECK_OK(kill(child, SIGKILL));
    puts(has_met ? "together" : "in turns");
}

#define HEAP ((char *)0x300000000000)
#define MIB (1L << 20)

/* One child changes a byte of the heap, and another half of it while it holds a lock. */
static void big_heap(void) {
    CHECK_OK(mmap(HEAP, 16 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    memset(HEAP, 1, 16 * MIB);
    CHECK_EXITS(IN_CHILD(HEAP[8 * MIB] = 2), 0);
    int fd = new_file();
    for (int executes = 0; executes < 2; executes++) {
        CHECK_EXITS(IN_CHILD({
            int own = CHECK_OK(open("file", O_RDONLY | O_CLOEXEC));
            CHECK_OK(flock(own, LOCK_EX));
            memset(HEAP + 4 * MIB, 3, 8 * MIB);
            CHECK_OK(mprotect(HEAP + 5 * MIB, MIB, PROT_NONE));
            if (executes) execlp("true", "true", NULL);
        }), 0);
        CHECK_OK(flock(fd, LOCK_EX | LOCK_NB));
        CHECK_OK(flock(fd, LOCK_UN));
    }
    CHECK_ERRNO(wait(NULL), ECHILD);
}

__attribute__((noinline, aligned(PAGE))) static void fail(int number) { VASSERT(number != 3); }

/* No assertion is met until the tree has run and printed for a while. */
static void late_assertion(void) {
    static void (*volatile call)(int) = fail;
    ordered_output();
    EACH_CHILD(compute(1000000), call(number));
    await_all();
}

typedef int (*Function)(void);
static char *const CODE = (char *)0x310000000000;

/* Writes `mov eax, value; ret`. */
static void put_function(int fd, long offset, int value) {
    unsigned char code[6] = {0xb8, [5] = 0xc3};
    memcpy(code + 1, &value, 4);
    CHECK_EQ(pwrite(fd, code, 6, offset), 6);
}

static void map_code(int fd, int page, int protection) {
    CHECK(mmap(CODE + page * PAGE, PAGE, protection, MAP_SHARED | MAP_FIXED, fd, page * PAGE) != MAP_FAILED);
}

/* Processes one after another run a page with the same bytes, which differs in its neighbour or changes meanwhile. */
static void shared_code(void) {
    int fd = CHECK_OK(memfd_create("code", 0));
    Function first = (Function)CODE, straddling = (Function)(CODE + PAGE - 2), jump = (Function)(CODE + 16);
    CHECK_OK(ftruncate(fd, 2 * PAGE));
    put_function(fd, PAGE - 2, 7);
    CHECK_EQ(pwrite(fd, "\xe9\xe9\x0f\0\0", 5, 16), 5);
    for (int round = 0; round < 3; round++) {
        put_function(fd, 0, 1);
        put_function(fd, 32, 1);
        CHECK_EXITS(IN_CHILD({
            map_code(fd, 0, PROT_READ | PROT_EXEC);
            map_code(fd, 1, PROT_READ | PROT_EXEC);
            CHECK_EQ(first() + straddling() + jump(), 15);
            for (int value = 2; value < 5; value++) {
                put_function(fd, round % 2 * 32, value);
                CHECK_EQ(((Function)(CODE + round % 2 * 32))(), value);
            }
            put_function(fd, PAGE - 2, 7 + (1 << 24));
            CHECK_EQ(jump(), 7 + (1 << 24));
            put_function(fd, PAGE - 2, 7);
        }), 0);
        put_function(fd, 0, 1);
        put_function(fd, 32, 1);
        int status;
        CHECK_OK(waitpid(IN_CHILD({
            map_code(fd, 0, PROT_READ | PROT_EXEC);
            if (round) map_code(fd, 1, PROT_READ);
            CHECK_EQ(((Function)(CODE + 32))(), 1);
            jump();
        }), &status, 0));
        CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
    }
}

/* The child's memory is the parent's too, but for the upper half. */
static void big_shared(void) {
    CHECK(mmap(HEAP, 4 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == HEAP);
    CHECK_EXITS(IN_CHILD({
        CHECK(mmap(HEAP + 4 * MIB, 4 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
        memset(HEAP, 1, 8 * MIB);
    }), 0);
}

/* It takes long in few ticks, so that one window of a replay does. */
static void slow(void) {
    CHECK_EXITS(IN_CHILD({
        static char bytes[16 * MIB];
        struct timespec start, now;
        clock_gettime(CLOCK_MONOTONIC, &start);
        do {
            for (volatile int round = 0; round < 4; round++) {
                char *to = bytes;
                size_t len = sizeof bytes;
                __asm__ volatile("rep stosb" : "+D"(to), "+c"(len) : "a"(round) : "memory");
            }
            clock_gettime(CLOCK_MONOTONIC, &now);
        } while ((now.tv_sec - start.tv_sec) * 1000 + (now.tv_nsec - start.tv_nsec) / 1000000 < 1500);
    }), 0);
}

MAIN(CASE(slow), CASE(shared_code), CASE(big_shared), CASE(late_file), CASE(late_memfd), CASE(passed_memfd), CASE(made_writable), CASE(contended),
     CASE(written_while_mapped), CASE(cut_while_mapped), CASE(vforks), CASE(signalled), CASE(stopped_and_killed), CASE(poked),
     CASE(ordered_output), CASE(racing_output), CASE(piped), CASE(fills_the_cache), CASE(at_once), CASE(big_heap),
     CASE(late_assertion), CASE(signalled_while_waiting))
