// Each case ends in a crash or a false assertion, away from the line that is guilty.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vassert.h>

#define APART __attribute__((noipa))

struct node { struct node *next; char *key; int value; };
struct user { char name[16]; int *score; };
struct header { uint32_t length, count; };

volatile int sink;
int score = 7;

APART static int given(int value) { return value; }
APART static void busy(void) {
    char text[64];
    for (int i = 0; i < 50; i++) sink += snprintf(text, sizeof text, "%d", i);
}
APART static int score_of(struct user *user) { return *user->score; }
APART static struct node *push(struct node *next, const char *key) {
    struct node *node = malloc(sizeof *node);
    *node = (struct node){next, strdup(key), 1};
    return node;
}
APART static int length(struct node *node) {
    int count = 0;
    for (; node; node = node->next) count += node->value;
    return count;
}
APART static struct node *find(struct node *node, const char *key) {
    while (node && strcmp(node->key, key)) node = node->next;
    return node;
}

APART static void rename_user(struct user *user, const char *name) {
    strcpy(user->name, name); // GUILTY overrun
    sink = 0;
}
static void overrun(void) {
    struct user *user = malloc(sizeof *user);
    user->score = &score;
    rename_user(user, "a name that is much too long");
    busy();
    sink = score_of(user);
}

static void failed_allocation(void) {
    struct user user;
    user.score = malloc((size_t)given(-1)); // GUILTY failed_allocation
    busy();
    sink = score_of(&user);
}

APART static void copy_body(char *to, const char *from, struct header *header) {
    memcpy(to, from, header->length);
    sink = to[0];
}
static void length_from_input(void) {
    int ends[2];
    struct header sent = {1 << 30, 1}, got;
    if (pipe(ends) || write(ends[1], &sent, sizeof sent) < 0) return;
    if (read(ends[0], &got, sizeof got) < 0) return; // GUILTY length_from_input
    busy();
    copy_body(malloc(64), calloc(1, 64), &got);
}

static void *forget(void *user) {
    ((struct user *)user)->score = NULL; // GUILTY other_thread
    return NULL;
}
static void other_thread(void) {
    struct user user = {"u", &score};
    pthread_t thread;
    pthread_create(&thread, NULL, forget, &user);
    pthread_join(thread, NULL);
    sink = score_of(&user);
}

APART static void reset(struct header *header) {
    header->count = 0; // GUILTY zero_divisor
}
APART static int mean(struct header *header) { return header->length / header->count; }
static void zero_divisor(void) {
    struct header header = {10, 2}, copy;
    reset(&header);
    memcpy(&copy, &header, given(sizeof copy));
    busy();
    sink = mean(&copy);
}

static void freed_link(void) {
    struct node *list = push(push(push(NULL, "c"), "b"), "a");
    free(list->next); // GUILTY freed_link
    sink = length(list);
}

APART static void fill(long *slots, int count) {
    for (int i = 0; i <= count; i++) slots[i] = 0x1234; // GUILTY function_pointer
}
static void function_pointer(void) {
    static struct { long slots[4]; void (*done)(void); } job = {{0}, busy};
    fill(job.slots, 4);
    busy();
    job.done();
    sink = 0;
}

APART static void smash(const char *text) {
    char line[16], *to = line;
    __asm__("" : "+r"(to));
    strcpy(to, text); // GUILTY return_address
    sink = line[0];
}
static void return_address(void) {
    smash("this line does not fit into sixteen bytes, nor into sixty-four of them");
    sink = 0;
}

static void changed_key(void) {
    struct node *list = push(push(NULL, "key"), "other");
    list->next->key[0] = 'X'; // GUILTY changed_key
    busy();
    VASSERT(find(list, "key"));
}

APART static int is_sorted(int *values, int count) {
    while (--count > 0) if (values[count - 1] > values[count]) return 0;
    return 1;
}
static void unsorted(void) {
    static int values[32];
    for (int i = 0; i < given(32); i++) values[i] = 2 * i;
    values[given(9)] = 40; // GUILTY unsorted
    values[given(20)] = 41;
    busy();
    VASSERT(is_sorted(values, 32));
}

static void lost_tail(void) {
    struct node *list = push(push(push(push(NULL, "d"), "c"), "b"), "a");
    list->next->next = NULL; // GUILTY lost_tail
    list = push(list, "e");
    busy();
    VASSERT(length(list) == 5);
}

static void cleared_too_much(void) {
    static struct { char buffer[24]; long limit, used; } pool;
    pool.limit = given(100);
    pool.used = given(30);
    memset(pool.buffer, 0, given(32)); // GUILTY cleared_too_much
    busy();
    VASSERT(pool.used <= pool.limit);
}

static long accounts[4];
APART static long total(void) { return accounts[0] + accounts[1] + accounts[2] + accounts[3]; }
static void *charge(void *unused) {
    accounts[1] -= 5; // GUILTY unbalanced
    return unused;
}
static void unbalanced(void) {
    pthread_t thread;
    for (int i = 0; i < given(4); i++) accounts[i] = 25;
    pthread_create(&thread, NULL, charge, NULL);
    pthread_join(thread, NULL);
    VASSERT(total() == 100);
}

static void read_too_much(void) {
    static struct { char line[8]; int is_open; } file;
    int ends[2];
    file.is_open = given(1);
    if (pipe(ends) || write(ends[1], "0123456789ab", 12) < 0) return;
    if (read(ends[0], &file, given(12)) < 0) return; // GUILTY read_too_much
    busy();
    VASSERT(file.is_open == 1);
}

static void bad_element(void) {
    static int stock[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    stock[given(5)] -= 9; // GUILTY bad_element
    for (int i = 0; i < given(6); i++) VASSERT(stock[i] > 0);
}

APART static void number_user(struct user *user, int number) {
    sprintf(user->name, "user-number-%d", number); // GUILTY tail_call
}

static void tail_call(void) {
    static struct user user = {.score = &score};
    number_user(&user, given(1234567890));
    sink = score_of(&user);
}

// No one write is to blame.
static void twice_wrong(void) {
    accounts[0] = given(1);
    accounts[1] = given(2);
    VASSERT(total() == 100);
}

#define CASE(name) if (!strcmp(argv[1], #name)) name();
int main(int argc, char **argv) {
    if (argc < 2) return 2;
    CASE(overrun) CASE(failed_allocation) CASE(length_from_input) CASE(other_thread) CASE(zero_divisor)
    CASE(freed_link) CASE(function_pointer) CASE(return_address) CASE(changed_key) CASE(unsorted)
    CASE(lost_tail) CASE(cleared_too_much) CASE(unbalanced) CASE(read_too_much)
    CASE(bad_element) CASE(tail_call) CASE(twice_wrong)
}
