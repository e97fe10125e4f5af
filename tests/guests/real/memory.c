/* Memory that a guest shares with an outsider, who writes to it. */
#include <immintrin.h>
#include <linux/futex.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <vassert.h>

#include "outsider.h"

/* More than are relayed one at a time. */
enum { ROUNDS = 300, LEN = 16 * PAGE };

static int fd;

static void *map_part(size_t len, off_t size) {
    fd = CHECK_OK(open("data", O_RDWR | O_CREAT, 0666));
    if (size) CHECK_OK(ftruncate(fd, size));
    return CHECK_OK(mmap(NULL, len, READ_WRITE, MAP_SHARED, fd, 0));
}

static void *as_guest(void) { return meet_outsider(), map_part(LEN, 0); }

static void *as_outsider(void) {
    void *memory = map_part(LEN, LEN);
    return meet_guests(), memory;
}

static void spin(void) {
    volatile long *words = as_guest();
    for (long round = 1; round <= ROUNDS; round++) {
        words[0] = round;
        while (words[8] != round) {}
        CHECK_EQ(words[PAGE], 3 * round);
    }
}

static void spin_outside(void) {
    volatile long *words = as_outsider();
    for (long round = 1; round <= ROUNDS; round++) {
        while (words[0] != round) usleep(20);
        words[PAGE] = 3 * round;
        words[8] = round;
    }
}

struct counters {
    _Alignas(16) unsigned __int128 wide;
    long sum, swapped, guarded;
    int lock, is_done;
    unsigned short small;
    unsigned bits[4];
};

static void count(struct counters *shared) {
    __atomic_fetch_add(&shared->sum, 1, __ATOMIC_SEQ_CST);
    __asm__ volatile("lock incw %0" : "+m"(shared->small)::"cc");
    for (long old = 0; !__atomic_compare_exchange_n(&shared->swapped, &old, old + 1, 0, 5, 5);) {}
    uint64_t low = 0, high = 0;
    for (char is_done = 0; !is_done;)
        __asm__ volatile("lock cmpxchg16b %0" : "+m"(shared->wide), "+a"(low), "+d"(high), "=@ccz"(is_done)
                         : "b"(low + 1), "c"(high + 1) : "memory");
    __asm__ volatile("lock btcl %1, %0" : "+m"(shared->bits) : "r"(77) : "cc");
    while (__atomic_exchange_n(&shared->lock, 1, __ATOMIC_ACQUIRE)) sched_yield();
    shared->guarded++;
    __atomic_store_n(&shared->lock, 0, __ATOMIC_RELEASE);
}

static void atomics(void) {
    struct counters *shared = as_guest();
    for (int i = 0; i < ROUNDS; i++) count(shared);
    __atomic_store_n(&shared->is_done, 1, __ATOMIC_SEQ_CST);
    long total = ROUNDS + hear();
    CHECK_EQ(shared->sum, total);
    CHECK_EQ(shared->swapped, total);
    CHECK_EQ(shared->guarded, total);
    CHECK_EQ(shared->small, total % 65536);
    CHECK(shared->wide == ((unsigned __int128)total << 64 | total));
    CHECK_EQ(shared->bits[2], total % 2 << 13);
    printf("%ld\n", total);
}

/* It never rests, and the guest must get on all the same. */
static void atomics_outside(void) {
    struct counters *shared = as_outsider();
    long done = 0;
    for (; !__atomic_load_n(&shared->is_done, __ATOMIC_SEQ_CST); done++) {
        count(shared);
        for (int i = 0; i < 2000; i++) __builtin_ia32_pause();
    }
    tell(done);
}

static void fill_on_request(char *bytes) {
    for (long value; (value = hear()) != 0; tell(0)) memset(bytes, value, LEN);
}

static void check_all(const char *bytes, size_t len, char value) {
    for (size_t i = 0; i < len; i++) CHECK_EQ(bytes[i], value);
}

static void copy(void *to, const void *from, size_t len) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(len)::"memory");
}

static void wide_loads(void) {
    static char own[2 * LEN];
    char *area = CHECK_OK(mmap(NULL, 2 * LEN, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    as_guest();
    char *bytes = CHECK_OK(mmap(area + LEN, LEN, READ_WRITE, MAP_SHARED | MAP_FIXED, fd, 0));
    for (int value = 1; value < 100; value += 4) {
        ask(value);
        for (int i = 0; i + 16 <= LEN; i += 1021) {
            _mm_storeu_si128((void *)own, _mm_loadu_si128((void *)(bytes + i)));
            check_all(own, 16, value);
        }
        /* Both start in private memory. */
        ask(value + 1);
        copy(own, area + 100, 2 * LEN - 100);
        check_all(own + LEN - 100, LEN, value + 1);
        ask(value + 2);
        check_all((char *)(long[]){*(volatile long *)(bytes - 4)} + 4, 4, value + 2);
        ask(value + 3);
        char *at = bytes;
        size_t left = -1;
        bytes[5000] = 0;
        __asm__ volatile("repne scasb" : "+D"(at), "+c"(left) : "a"(0) : "memory", "cc");
        CHECK(at == bytes + 5001 && memcmp(bytes, memset(own, value + 3, 5000), 5000) == 0);
    }
    copy(bytes - 10, memset(own, 'x', LEN), LEN);
    CHECK_EQ(pread(fd, own, LEN, 0), LEN);
    check_all(own, LEN - 10, 'x');
    check_all(own + LEN - 10, 10, 100);
    tell(0);
}

static void wide_loads_outside(void) { fill_on_request(as_outsider()); }

static void calls(void) {
    char *bytes = as_guest(), own[LEN];
    struct gate gate = new_gate();
    ask('a');
    CHECK_EQ(writev(gate.ends[1], (struct iovec[]){{"-", 1}, {bytes + 10, 3}}, 2), 4);
    CHECK_EQ(read(gate.ends[0], bytes + PAGE - 2, 100), 4);
    CHECK_EQ(pread(fd, own, 6, PAGE - 3), 6);
    CHECK(memcmp(own, "a-aaaa", 6) == 0);
    ask('\n');
    CHECK_EQ(write(1, bytes, 3), 3);
    ask('b');
    bytes[4] = 0;
    int file = CHECK_OK(open(bytes, O_RDWR | O_CREAT, 0666));
    CHECK_OK(access("bbbb", F_OK));
    CHECK_OK(fstat(file, (struct stat *)bytes));
    CHECK(S_ISREG(((struct stat *)bytes)->st_mode));

    /* Longer than is copied on the way. */
    enum { LONG = 3 << 20 };
    char *all = map_part(LONG, LONG);
    ask('c');
    CHECK_EQ(write(file, all, LONG), LONG);
    ask('d');
    CHECK_EQ(pread(file, all + 1, LONG - 1, 0), LONG - 1);
    CHECK(all[0] == 'd' && all[LEN] == 'c' && all[LEN + 1] == 0);
    tell(0);
}

static void calls_outside(void) { fill_on_request(as_outsider()); }

static sigjmp_buf faulted;

static void on_bus_error(int signal) { siglongjmp(faulted, signal); }

#define IS_BUS_ERROR(access) (sigsetjmp(faulted, 1) ? 1 : ((void)(access), 0))

static void lengths(void) {
    volatile char *bytes = as_guest();
    signal(SIGBUS, on_bus_error);
    for (int round = 0; round < 40; round++) {
        ask(LEN);
        bytes[3 * PAGE] = 1;
        CHECK_EQ(bytes[LEN - 1], 'e');
        ask(PAGE + 10);
        CHECK(IS_BUS_ERROR(bytes[3 * PAGE]) && IS_BUS_ERROR(bytes[2 * PAGE] = 1));
        CHECK(IS_BUS_ERROR(__atomic_fetch_add(&bytes[2 * PAGE], 1, __ATOMIC_SEQ_CST)));
        CHECK(bytes[PAGE + 9] == 'e' && bytes[PAGE + 10] == 0);
        ask(5 * PAGE);
        CHECK_EQ(bytes[3 * PAGE], 0);
        ask(PAGE);
        CHECK_ERRNO(write(new_gate().ends[1], (char *)bytes + PAGE, 1), EFAULT);
    }
    tell(0);
}

static void lengths_outside(void) {
    as_outsider();
    for (long len; (len = hear()) != 0; tell(0)) {
        CHECK_OK(ftruncate(fd, len));
        CHECK_EQ(pwrite(fd, "e", 1, len - 1), 1);
    }
}

/* Whether write-back clears the byte depends on the file system. */
static void tail(void) {
    volatile char *bytes = as_guest();
    for (int round = 0; round < 10; round++) {
        bytes[200] = 'x';
        tell(1);
        for (int i = 0; i < 100000 && bytes[200]; i++) {}
        printf("%d %d\n", bytes[200], (hear(), bytes[200]));
    }
    tell(0);
}

static void tail_outside(void) {
    map_part(PAGE, 100);
    meet_guests();
    for (; hear(); tell(0)) CHECK_OK(fsync(fd));
}

static void unread(void) {
    char *bytes = as_guest();
    bytes[0] = 1;
    ask('a');
    bytes[1] = 2;
    CHECK_EQ(pwrite(fd, "w", 1, 2), 1);
    CHECK_OK(munmap(bytes + PAGE, PAGE));
    ask('b');
    tell(0);
}

static void unread_outside(void) { fill_on_request(as_outsider()); }

static void asserted(void) {
    volatile char *bytes = as_guest();
    VASSERT(bytes[7] == 0);
    ask('!');
    printf("%c\n", bytes[7]);
    VASSERT(bytes[7] == 0);
    tell(0);
}

static void asserted_outside(void) { fill_on_request(as_outsider()); }

static int connected(int is_server) {
    struct sockaddr address = {AF_UNIX, "socket"};
    int end = CHECK_OK(socket(AF_UNIX, SOCK_DGRAM, 0));
    CHECK_OK(is_server ? bind(end, &address, sizeof address) : connect(end, &address, sizeof address));
    return end;
}

/* Sends `fd`, or receives it. */
static void pass(int end, ssize_t how()) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){(char[]){0}, 1}, 1, control, sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    CHECK_EQ(how(end, &message, 0), 1);
    memcpy(&fd, CMSG_DATA(rights), sizeof fd);
}

static void given_away(void) {
    meet_outsider();
    CHECK_OK(ftruncate(fd = CHECK_OK(memfd_create("gift", 0)), LEN));
    volatile char *bytes = CHECK_OK(mmap(NULL, LEN, READ_WRITE, MAP_SHARED, fd, 0));
    struct gate gate = new_gate();
    pid_t child = IN_CHILD(pass_gate(gate); CHECK_EQ(bytes[PAGE], 'b'); bytes[1] = 'c');
    bytes[0] = 'k';
    pass(connected(0), sendmsg);
    ask('a');
    CHECK_EQ(bytes[0], 'a');
    ask('b');
    open_gate(gate);
    CHECK_EXITS(child, 0);
    CHECK_EQ(bytes[1], 'c');
    tell(0);
}

static void given_away_outside(void) {
    int end = connected(1);
    meet_guests();
    pass(end, recvmsg);
    char *bytes = CHECK_OK(mmap(NULL, LEN, READ_WRITE, MAP_SHARED, fd, 0));
    CHECK_EQ(bytes[0], 'k');
    fill_on_request(bytes);
}

static void *wait_in_memory(void *semaphore) { return CHECK_OK(sem_wait(semaphore)), NULL; }

static void *write_from_memory(void *bytes) {
    CHECK_EQ(write(30, bytes, 4 * LEN), 4 * LEN);
    return NULL;
}

/* Calls that wait on the memory go on, and a file that is sealed can still be sent. */
static void sent_while_in_use(void) {
    static char drained[LEN];
    int ends[2];
    struct gate gate = new_gate();
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    move_descriptor(gate.ends[1], 30);
    for (int seals = 0; seals <= F_SEAL_FUTURE_WRITE; seals += F_SEAL_FUTURE_WRITE) {
        pthread_t threads[2];
        CHECK_OK(ftruncate(fd = CHECK_OK(memfd_create("busy", MFD_ALLOW_SEALING)), 4 * LEN));
        void *memory = CHECK_OK(mmap(NULL, 4 * LEN, READ_WRITE, MAP_SHARED, fd, 0));
        CHECK(sem_init(memory, 1, 0) == 0 && fcntl(fd, F_ADD_SEALS, seals) == 0);
        CHECK_EQ(pthread_create(&threads[0], NULL, wait_in_memory, memory), 0);
        CHECK_EQ(pthread_create(&threads[1], NULL, write_from_memory, memory), 0);
        usleep(30000);
        pass(ends[0], sendmsg);
        for (long left = 4 * LEN; left > 0;) left -= CHECK_OK(read(gate.ends[0], drained, LEN));
        CHECK_OK(sem_post(memory));
        CHECK(pthread_join(threads[0], NULL) == 0 && pthread_join(threads[1], NULL) == 0);
    }
}

static void unusual(void) {
    static const char code[] = {0xb8, 42, 0, 0, 0, 0xc3};
    as_guest();
    char own[16], *bytes = CHECK_OK(mmap(NULL, LEN, READ_WRITE | PROT_EXEC, MAP_SHARED, fd, 0));
    ask(7);
    CHECK_EQ(*(volatile char *)(bytes + 3 * PAGE), 7);
    CHECK_EQ(((int (*)(void))memcpy(bytes + PAGE - 3, code, sizeof code))(), 42);
    _mm_maskmoveu_si128(_mm_setzero_si128(), _mm_set1_epi16(0x80), bytes + 5 * PAGE);
    CHECK(pread(fd, own, 4, 5 * PAGE) == 4 && memcmp(own, "\0\7\0\7", 4) == 0);
    tell(0);
}

static void unusual_outside(void) { fill_on_request(as_outsider()); }

/* The operands reach past the mapping, where their masks leave them nothing. */
__attribute__((target("avx512f,avx512bw"))) static void store_with_opmasks(char *end) {
    _mm512_mask_storeu_epi8(end - 4, 5, _mm512_setzero_si512());
    _mm512_mask_compressstoreu_epi32(end - 12, 0x100, _mm512_setzero_si512());
}

static void masked(void) {
    as_guest();
    char own[12], *bytes = CHECK_OK(mmap(NULL, LEN + PAGE, READ_WRITE, MAP_SHARED, fd, 0));
    CHECK_OK(munmap(bytes + LEN, PAGE));
    ask(7);
    if (__builtin_cpu_supports("avx512bw")) {
        store_with_opmasks(bytes + LEN);
        CHECK(pread(fd, own, 12, LEN - 12) == 12 && memcmp(own, "\0\0\0\0\7\7\7\7\0\7\0\7", 12) == 0);
    }
    tell(0);
}

static void masked_outside(void) { fill_on_request(as_outsider()); }

static void killed_holder(void) {
    pthread_mutex_t *locks = as_guest();
    pid_t child = IN_CHILD({
        for (int i = 0; i < ROUNDS; i++) {
            CHECK_EQ(pthread_mutex_lock(&locks[i % 40]), 0);
            CHECK_EQ(pthread_mutex_unlock(&locks[i % 40]), 0);
        }
        CHECK(pthread_mutex_lock(&locks[0]) == 0 && pthread_mutex_lock(&locks[200]) == 0);
        for (tell(getpid());;) {}
    });
    CHECK_DIES(child, SIGKILL);
    CHECK_EQ(pthread_mutex_lock(&locks[200]), EOWNERDEAD);
}

static void killed_holder_outside(void) {
    pthread_mutex_t *locks = map_part(LEN, LEN);
    for (int i = 0; i <= 200; i++) init_robust_mutex(&locks[i]);
    meet_guests();
    CHECK_OK(kill(hear_guest(), SIGKILL));
    CHECK_EQ(pthread_mutex_lock(&locks[0]), EOWNERDEAD);
    CHECK_EQ(pthread_mutex_trylock(&locks[39]), 0);
}

/* The host makes the change, as an outsider would. */
static void unseen_write(void) {
    volatile int *words = map_part(PAGE, PAGE);
    CHECK_OK(syscall(SYS_futex, words, FUTEX_WAKE_OP, 1, 1, words + 1, FUTEX_OP(FUTEX_OP_SET, 7, 0, 0)));
    CHECK_EQ(words[1], 7);
}

/* It has no outsider. */
static void own_memfd(void) {
    CHECK_OK(ftruncate(fd = CHECK_OK(memfd_create("own", 0)), 100));
    CHECK_OK(munmap(strcpy(CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0)), "text"), PAGE));
    char text[5];
    CHECK_EQ(read(fd, text, sizeof text), sizeof text);
    CHECK_STR(text, "text");
}

/* The fast path stores through a mapping, until another process takes the pages away. */
static void shrunk_buffer(void) {
    fd = CHECK_OK(memfd_create("own", 0));
    for (int round = 0; round < 4; round++) {
        CHECK_OK(ftruncate(fd, 3 * PAGE));
        char *pages = CHECK_OK(mmap(NULL, 3 * PAGE, READ_WRITE, round % 2 ? MAP_PRIVATE : MAP_SHARED, fd, 0));
        if (round < 2) memset(pages, 1, 3 * PAGE);
        for (int call = 0; call < 8; call++) CHECK_OK(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, pages + 2 * PAGE, 8));
        CHECK_EXITS(IN_CHILD(CHECK_OK(ftruncate(fd, PAGE))), 0);
        CHECK_ERRNO(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, pages + 2 * PAGE, 8), EFAULT);
        CHECK_ERRNO(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, pages + PAGE - 4, 8), EFAULT);
        CHECK_OK(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, pages + PAGE - 8, 8));
        CHECK_OK(munmap(pages, 3 * PAGE));
    }
}

MAIN(CASE(shrunk_buffer), CASE(sent_while_in_use), WITH_OUTSIDER(unusual), WITH_OUTSIDER(masked),
     CASE(unseen_write), CASE(own_memfd), WITH_OUTSIDER(spin), WITH_OUTSIDER(atomics), WITH_OUTSIDER(wide_loads), WITH_OUTSIDER(calls),
     WITH_OUTSIDER(lengths), WITH_OUTSIDER(tail), WITH_OUTSIDER(unread), WITH_OUTSIDER(asserted),
     WITH_OUTSIDER(given_away), WITH_OUTSIDER(killed_holder))
