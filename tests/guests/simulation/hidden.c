/* Bugs that seeds alone do not find. The first argument chooses one, and a second mends it. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vassert.h>

static int is_mended;
static volatile int total;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *add_late(void *rounds) {
    for (volatile long done = 0; done < (long)rounds; done++) {
    }
    if (is_mended) pthread_mutex_lock(&lock);
    total = total + 1;
    if (is_mended) pthread_mutex_unlock(&lock);
    return NULL;
}

static int race(int count, long rounds) {
    pthread_t threads[100];
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, add_late, (void *)rounds);
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    return total != count;
}

/* With no lock prefix, so that another processor can store between its load and its store. */
static void *add_at_once(void *unused) {
    if (is_mended) __asm__ volatile("lock addl $1, %0" : "+m"(total));
    else __asm__ volatile("addl $1, %0" : "+m"(total));
    return unused;
}

/* The program has only two threads, of which one is its first. */
static int one_instruction(int is_pinned) {
    unsigned long first_processor = 1;
    if (is_pinned) syscall(SYS_sched_setaffinity, 0, sizeof first_processor, &first_processor);
    pthread_t thread;
    pthread_create(&thread, NULL, add_at_once, NULL);
    add_at_once(NULL);
    pthread_join(thread, NULL);
    return total != 2;
}

/* It is right, since a process stops only between instructions. */
static int while_stopped(void) {
    int status, *word = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();
    if (child != 0) kill(child, SIGSTOP), waitpid(child, &status, WUNTRACED);
    __asm__ volatile("addl $1, %0" : "+m"(*word));
    if (child == 0) _exit(0);
    if (WIFSTOPPED(status)) kill(child, SIGCONT), wait(NULL);
    return *word != 2;
}

static int combination(void) {
    volatile unsigned dial[4];
    for (int i = 0; i < 4; i++) dial[i] = vassert_choose(1000);
    return dial[0] == 314 && dial[1] == 159 && dial[2] == 265 && dial[3] == 358;
}

static int header(void) {
    struct {
        uint64_t magic;
        char name[24];
    } head = {0};
    if (read(open("header", O_RDONLY), &head, sizeof head - 1) < 8) return 0;
    return head.magic == 0x1badb002cafed00d && strcmp(head.name, "override") == 0;
}

/* A node that aborts when it cannot sync, and says how often it was held up or read back something else. */
static int journal(void) {
    int fd = open("journal", O_RDWR | O_CREAT, 0600);
    for (time_t last = time(NULL);; last = time(NULL)) {
        char back = 0;
        if (pwrite(fd, "x", 1, 0) != 1 || fsync(fd) != 0 || pread(fd, &back, 1, 0) != 1) abort();
        if (back != 'x') puts("corrupt");
        usleep(250000);
        if (time(NULL) > last + 1) puts("paused");
        fflush(stdout);
    }
}

static int sdk(void) {
    FILE *out = fopen(getenv("ANTITHESIS_SDK_LOCAL_OUTPUT"), "w");
    const char *line = "{\"antithesis_assert\": {\"hit\": true, \"must_hit\": true, \"assert_type\": \"%s\", \"id\": \"%s\","
                       " \"message\": \"%s\", \"condition\": %s, \"location\": {\"file\": \"a.go\", \"begin_line\": 7}}}\n";
    setvbuf(out, NULL, _IONBF, 0);
    fputs("{\"antithesis_sdk\": {}}\n", out);
    int fd = open("data", O_WRONLY | O_CREAT, 0600), errors = 0;
    for (int i = 0; i < 40; i++) {
        if (i == 20) fputs("{\"antithesis_setup\": {\"status\": \"complete\"}}\n", out);
        if (write(fd, "x", 1) != 1 && (errors++, i < 20)) abort();
    }
    fprintf(out, line, "sometimes", "rare", "rare", "false");
    fprintf(out, line, "always", "written", "written", errors ? "false" : "true");
    return 0;
}

static int several(void) {
    volatile char *block = malloc(8);
    unsigned way = vassert_choose(4);
    if (way == 3) block[8] = 1;
    free((void *)block);
    return way % 3;
}

int main(int argc, char **argv) {
    is_mended = argc > 2;
    if (!strcmp(argv[1], "late")) return race(2, 20000);
    if (!strcmp(argv[1], "crowd")) return race(100, 2000);
    if (!strcmp(argv[1], "instruction")) return one_instruction(0);
    if (!strcmp(argv[1], "pinned")) return one_instruction(1);
    if (!strcmp(argv[1], "stopped")) return while_stopped();
    if (!strcmp(argv[1], "combination")) return combination();
    if (!strcmp(argv[1], "header")) return header();
    if (!strcmp(argv[1], "journal")) return journal();
    return strcmp(argv[1], "sdk") ? several() : sdk();
}
