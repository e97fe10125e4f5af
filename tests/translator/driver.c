/* Runs generated cases, and reports the whole machine at every signal. It needs no C library.
 *
 * Standard input holds a header, the code, and one state for each case. A case starts by a return
 * from the signal handler and ends with a signal. Each report is the words of the state that have
 * changed since the case began or was last reported. state.rs has the same layouts. */
#include <cpuid.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>

enum { PAGE = 4096, PAGES = 3, VECTOR_LEN = 2688, XSTATE_BV = 512, SA_HAS_RESTORER = 0x4000000 };
enum mapping { READ_ONLY, WRITABLE, ALIASED };
enum alarm { NEVER, INTERRUPTS, ENDS_CASE };

static struct {
    uint64_t cases, mapping, alarm, alarm_micros, xcr0, code, code_len, alias, pages[PAGES];
} header;

static struct state {
    uint64_t signal, code, address, trap, error;
    uint64_t registers[REG_EFL + 1], fs_base, gs_base;
    /* The standard XSAVE layout, at Intel's offsets. */
    uint8_t vector[VECTOR_LEN];
    uint8_t memory[PAGES][PAGE];
} now, before;

enum { WORDS = sizeof now / 8 };

static struct {
    unsigned number, offset, len, offset_in_frame;
} components[] = {{2, 576, 256}, {5, 1088, 64}, {6, 1152, 512}, {7, 1664, 1024}};

static uint64_t started, output[2 * WORDS + 2];
static uint8_t signal_stack[1 << 16];

static long call(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    if (number < 0) __asm__ volatile("syscall" ::"a"(SYS_exit_group), "D"(-number));
    return number;
}

static void transfer(long number, long descriptor, void *bytes, long len) {
    for (long done = 0, step; done < len; done += step) {
        step = call(number, descriptor, (long)bytes + done, len - done, 0, 0);
        if (!step) call(SYS_exit_group, 200, 0, 0, 0, 0);
    }
}

static void copy(void *to, const void *from, long len) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(len)::"memory");
}

static void zero(void *to, long len) {
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(len) : "a"(0) : "memory");
}

static void map(uint64_t address, long len, long protection, long file) {
    long kind = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    call(SYS_mmap, address, len, protection, kind | MAP_FIXED_NOREPLACE, file);
}

static long new_file(const char *name, long len) {
    long file = call(SYS_open, (long)name, O_RDWR | O_CREAT | O_EXCL, 0600, 0, 0);
    call(SYS_ftruncate, file, len, 0, 0, 0);
    return file;
}

static void set_alarm(void) {
    struct itimerval once = {.it_value.tv_usec = header.alarm_micros};
    if (header.alarm != NEVER) call(SYS_setitimer, ITIMER_REAL, (long)&once, 0, 0, 0);
}

/* Hindsight zeroes the x87's pointers, its empty registers and MXCSR_MASK's vendor bits on purpose.
 * The empty registers are zeroed in the frame itself, since MMX code that goes on can see them. */
static void read_vector(uint8_t *frame) {
    for (int index = 0; index < 8; index++) {
        int full = frame[4] >> ((frame[3] >> 3) + index) % 8 & 1;
        zero(frame + 32 + 16 * index + 10 * full, 16 - 10 * full);
    }
    zero(now.vector, VECTOR_LEN);
    copy(now.vector, frame, 416);
    zero(now.vector + 5, 19);
    zero(now.vector + 28, 4);
    for (int i = 0; i < 4; i++)
        if ((header.xcr0 & frame[XSTATE_BV]) >> components[i].number & 1)
            copy(now.vector + components[i].offset, frame + components[i].offset_in_frame,
                 components[i].len);
}

static void report(siginfo_t *info, mcontext_t *context) {
    now.signal = info->si_signo;
    now.code = info->si_code;
    now.address = (uint64_t)info->si_addr;
    now.trap = context->gregs[REG_TRAPNO];
    /* The lowest bit says whether the host had the page in memory. */
    now.error = context->gregs[REG_ERR] & ~1;
    copy(now.registers, context->gregs, sizeof now.registers);
    __asm__ volatile("rdfsbase %0; rdgsbase %1" : "=r"(now.fs_base), "=r"(now.gs_base));
    read_vector((uint8_t *)context->fpregs);
    for (int page = 0; page < PAGES; page++) copy(now.memory[page], (void *)header.pages[page], PAGE);

    uint64_t *new = (uint64_t *)&now, *old = (uint64_t *)&before, *end = output + 2;
    for (int word = 0; word < WORDS; word++)
        if (new[word] != old[word]) {
            *end++ = word;
            *end++ = old[word] = new[word];
        }
    output[0] = started - 1;
    output[1] = (end - output - 2) / 2;
    transfer(SYS_write, 1, output, 8 * (end - output));
}

__attribute__((naked)) static void succeed(void) { __asm__("mov $231, %eax; xor %edi, %edi; syscall"); }

/* To exit within the handler of a fault would be a crash. */
static void finish(ucontext_t *user) {
    copy(user->uc_mcontext.gregs, before.registers, sizeof before.registers);
    user->uc_mcontext.gregs[REG_RIP] = (long)succeed;
    user->uc_mcontext.gregs[REG_EFL] = 0;
    user->uc_sigmask.__val[0] = -1;
}

static void start_case(ucontext_t *user) {
    mcontext_t *context = &user->uc_mcontext;
    if (started++ == header.cases) return finish(user);
    transfer(SYS_read, 0, &before, sizeof before);
    copy(context->gregs, before.registers, sizeof before.registers);
    __asm__ volatile("wrfsbase %0; wrgsbase %1" ::"r"(before.fs_base), "r"(before.gs_base));
    uint8_t *frame = (uint8_t *)context->fpregs;
    copy(frame, before.vector, 28);
    copy(frame + 32, before.vector + 32, 384);
    for (int i = 0; i < 4; i++)
        if (header.xcr0 >> components[i].number & 1)
            copy(frame + components[i].offset_in_frame, before.vector + components[i].offset,
                 components[i].len);
    frame[XSTATE_BV] |= header.xcr0;
    for (int page = 0; page < PAGES; page++)
        copy((void *)header.pages[page], before.memory[page], PAGE);
    set_alarm();
}

static void handle(int signal, siginfo_t *info, ucontext_t *user) {
    mcontext_t *context = &user->uc_mcontext;
    int traced = signal == SIGTRAP && info->si_code == TRAP_TRACE && header.alarm != ENDS_CASE;
    __asm__ volatile("pushfq; btrq $18, (%%rsp); popfq" ::: "cc"); /* alignment checks off */
    if (signal == SIGALRM && header.alarm == INTERRUPTS) return set_alarm();
    /* The processor traps after each element of a rep, which to Hindsight is one instruction. */
    if (traced && (uint64_t)context->gregs[REG_RIP] == before.registers[REG_RIP])
        return read_vector((uint8_t *)context->fpregs);
    if (started) report(info, context);
    if (!traced) start_case(user);
}

/* Each page of data has other neighbours, so that running off its ends gives each kind of fault. */
static void map_memory(void) {
    for (int page = 0; page < PAGES; page++) map(header.pages[page], PAGE, PROT_READ | PROT_WRITE, -1);
    map(header.pages[0] - PAGE, PAGE, PROT_NONE, -1);
    map(header.pages[0] + PAGE, PAGE, PROT_READ, -1);
    map(header.pages[1] + PAGE, PAGE, PROT_READ | PROT_WRITE, new_file("empty", 0));
    map(header.pages[2] - PAGE, PAGE, PROT_NONE, -1);

    long file = header.mapping == ALIASED ? new_file("code", header.code_len) : -1;
    map(header.code, header.code_len, PROT_READ | PROT_WRITE, file);
    if (header.mapping == ALIASED) map(header.alias, header.code_len, PROT_READ | PROT_WRITE, file);
    transfer(SYS_read, 0, (void *)header.code, header.code_len);
    long writable = header.mapping == WRITABLE ? PROT_WRITE : 0;
    call(SYS_mprotect, header.code, header.code_len, PROT_READ | PROT_EXEC | writable, 0, 0);
}

__attribute__((naked)) static void restore(void) { __asm__("mov $15, %eax; syscall"); }

__attribute__((force_align_arg_pointer)) void _start(void) {
    transfer(SYS_read, 0, &header, sizeof header);
    map_memory();
    for (unsigned i = 0, unused; i < 4; i++)
        __cpuid_count(0xd, components[i].number, unused, components[i].offset_in_frame, unused, unused);

    stack_t stack = {.ss_sp = signal_stack, .ss_size = sizeof signal_stack};
    call(SYS_sigaltstack, (long)&stack, 0, 0, 0, 0);
    long action[] = {(long)handle, SA_SIGINFO | SA_ONSTACK | SA_HAS_RESTORER, (long)restore, -1};
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGALRM};
    for (int i = 0; i < 6; i++) call(SYS_rt_sigaction, signals[i], (long)action, 0, 8, 0);
    __builtin_trap();
}
