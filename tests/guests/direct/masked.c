/* Makes a page with hazards hot, so that it is masked, and then looks at it or changes it in one of many ways. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "check.h"

#define PAGE 4096

extern char page[];
long harmless(void), identify(void), counter(void), bare(void);
/* Its neighbours have a function each, so that nothing unknown reaches into it. */
__asm__(".pushsection .text.masked, \"ax\"\n .balign 4096, 0xcc\n"
        ".cfi_startproc\n .skip 4096, 0xc3\n .cfi_endproc\n"
        "page: harmless: .cfi_startproc\n mov $42, %eax; ret\n .cfi_endproc\n"
        "identify: .cfi_startproc\n push %rbx; mov $1, %eax; cpuid; shl $32, %rbx; lea (%rbx,%rcx), %rax; pop %rbx; ret\n .cfi_endproc\n"
        "counter: .cfi_startproc\n mov $1, %ecx; rdtscp; ret\n .cfi_endproc\n"
        /* It has no unwind table, and bytes before it that mislead a sweep. */
        ".byte 0x48, 0xb8\n bare: rdtsc; ret\n .balign 4096, 0xcc\n"
        ".cfi_startproc\n .skip 4096, 0xc3\n .cfi_endproc\n .popsection");

static char original[PAGE], seen[PAGE];
static long shift;

static long call(long (*function)(void)) {
    for (volatile int i = 0; i < 50000; i++) {}
    return ((long (*)(void))((char *)function + shift))();
}

static void heat(void) {
    for (int i = 0; i < 400; i++) CHECK_EQ(call(harmless), 42);
    long times = call(counter) + call(bare);
    printf("%lx\n", call(identify));
    CHECK_OK(dprintf(2, "%lx\n", times));
    fflush(stdout);
}

static void *load(void *unused) {
    return memcpy(seen, page + shift, PAGE);
}

static void on_signal(int signal) {
    load(NULL);
}

static void loaded(void) {
    load(NULL);
}

static void in_handler(void) {
    signal(SIGUSR1, on_signal);
    raise(SIGUSR1);
}

static void in_thread(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, load, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void in_child(void) {
    int status;
    if (CHECK_OK(fork()) == 0) {
        heat();
        _exit(memcmp(page, original, PAGE) != 0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    load(NULL);
}

static void sent(void) {
    int ends[2];
    CHECK_OK(pipe(ends));
    CHECK_EQ(write(ends[1], page, PAGE), PAGE);
    CHECK_EQ(read(ends[0], seen, PAGE), PAGE);
}

static int full[2];

static void *send_later(void *unused) {
    CHECK_EQ(write(full[1], page, PAGE), PAGE);
    return NULL;
}

/* The host reads the page only after it has become hot again. */
static void sent_later(void) {
    pthread_t thread;
    CHECK_OK(pipe(full));
    CHECK_EQ(fcntl(full[1], F_SETPIPE_SZ, PAGE), PAGE);
    CHECK_EQ(write(full[1], seen, PAGE), PAGE);
    CHECK_EQ(pthread_create(&thread, NULL, send_later, NULL), 0);
    usleep(20000);
    heat();
    for (int i = 0; i < 2; i++) CHECK_EQ(read(full[0], seen, PAGE), PAGE);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

static void through_proc(void) {
    CHECK_EQ(pread(CHECK_OK(open("/proc/self/mem", O_RDONLY)), seen, PAGE, (off_t)page), PAGE);
}

static void from_afar(void) {
    struct iovec to = {seen, PAGE}, from[] = {{page, 8}, {page + 8, PAGE - 8}};
    CHECK_EQ(process_vm_readv(getpid(), &to, 1, from, 2, 0), PAGE);
}

static void made_writable(void) {
    CHECK_OK(mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
    load(NULL);
}

/* The two come to be one mapping again, of which a part has been writable. Only a digest looks at the page. */
static void beside_writable(void) {
    CHECK_OK(mprotect(page + PAGE, PAGE, PROT_READ | PROT_WRITE));
    heat();
    CHECK_OK(mprotect(page + PAGE, PAGE, PROT_READ | PROT_EXEC));
    exit(0);
}

static void moved(void) {
    char *place = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK_EQ(mremap(page, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, place), place);
    shift = place - page;
    load(NULL);
}

static void discarded(void) {
    CHECK_OK(madvise(page, PAGE, MADV_DONTNEED));
    heat();
    load(NULL);
}

int main(int count, char **arguments) {
    memcpy(original, page, PAGE);
    heat();
#define WAY(name) \
    if (!strcmp(arguments[1], #name)) name();
    WAY(loaded) WAY(in_handler) WAY(in_thread) WAY(in_child) WAY(sent) WAY(sent_later) WAY(through_proc)
    WAY(from_afar) WAY(made_writable) WAY(beside_writable) WAY(moved) WAY(discarded)
    CHECK(memcmp(seen, original, PAGE) == 0);
    heat();
}
