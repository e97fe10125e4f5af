/* Objects that a guest shares with an outsider. The outsider makes them, and has them removed. */
#include <linux/futex.h>
#include <mqueue.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>

#include "outsider.h"

#define NEW (IPC_CREAT | IPC_EXCL | 0666)

static key_t key_of(pid_t outsider) { return 0x49000000 + outsider; }

static void change(int id, int number, int by, int flags) {
    CHECK_OK(semop(id, &(struct sembuf){number, by, flags}, 1));
}

static void await_waiter(int id, int number) {
    while (CHECK_OK(semctl(id, number, GETNCNT)) == 0) usleep(500);
}

static void semaphores(void) {
    int id = CHECK_OK(semget(key_of(meet_outsider()), 0, 0));
    pid_t child = IN_CHILD({
        tell(getpid());
        change(id, 0, -1, SEM_UNDO);
        hear();
        await_waiter(id, 0);
    });
    CHECK_EXITS(child, 0);
    change(id, 1, -1, 0);
    tell(0);
}

/* The second wait is ended by the undoing of what the guest took. */
static void semaphores_outside(void) {
    int id = CHECK_OK(semget(key_of(getpid()), 2, NEW));
    AFTER_THE_END(semctl(id, 0, IPC_RMID));
    meet_guests();
    pid_t child = hear();
    await_waiter(id, 0);
    change(id, 0, 1, 0);
    while (CHECK_OK(semctl(id, 0, GETPID)) != child) usleep(500);
    tell(0);
    change(id, 0, -1, 0);
    change(id, 1, 1, 0);
    hear();
}

struct message {
    long type;
    char text[8];
};

static void exchange(int id, struct message sent, long type, const char *expected) {
    struct message got;
    CHECK_OK(msgsnd(id, &sent, sizeof sent.text, 0));
    CHECK_EQ(msgrcv(id, &got, sizeof got.text, type, 0), sizeof got.text);
    CHECK_STR(got.text, expected);
}

static void messages(void) {
    int id = CHECK_OK(msgget(key_of(meet_outsider()), 0));
    CHECK_EXITS(IN_CHILD(tell(getpid()), exchange(id, (struct message){1, "out"}, 2, "in")), 0);
    tell(0);
}

static void messages_outside(void) {
    struct msqid_ds status;
    int id = CHECK_OK(msgget(key_of(getpid()), NEW));
    AFTER_THE_END(msgctl(id, IPC_RMID, NULL));
    meet_guests();
    await_state(hear_guest(), 'S');
    exchange(id, (struct message){2, "in"}, 1, "out");
    hear();
    CHECK_OK(msgctl(id, IPC_STAT, &status));
    CHECK_EQ(status.msg_qnum, 0);
}

static char *queue_name(pid_t outsider) {
    static char name[32];
    sprintf(name, "/hindsight-test-%d", outsider);
    return name;
}

static void check_receives(mqd_t queue, const char *expected, unsigned expected_priority) {
    char text[9] = "";
    unsigned priority;
    CHECK_OK(mq_receive(queue, text, 8, &priority));
    CHECK_STR(text, expected);
    CHECK_EQ(priority, expected_priority);
}

static void named_queue(void) {
    mqd_t queue = CHECK_OK(mq_open(queue_name(meet_outsider()), O_RDWR));
    pid_t child = IN_CHILD(check_receives(queue, "in", 3));
    await_state(child, 'S');
    tell(0);
    CHECK_EXITS(child, 0);
    CHECK_OK(mq_send(queue, "out", 3, 5));
    tell(0);
}

static void named_queue_outside(void) {
    char *name = queue_name(getpid());
    struct mq_attr size = {.mq_maxmsg = 1, .mq_msgsize = 8};
    umask(0);
    mqd_t queue = CHECK_OK(mq_open(name, O_RDWR | O_CREAT | O_EXCL, 0666, &size));
    AFTER_THE_END(mq_unlink(name));
    meet_guests();
    hear();
    CHECK_OK(mq_send(queue, "in", 2, 3));
    hear();
    check_receives(queue, "out", 5);
}

static char *attach(key_t key) { return CHECK_OK(shmat(CHECK_OK(shmget(key, 0, 0)), NULL, 0)); }

static char *make_segment(void) {
    int id = CHECK_OK(shmget(key_of(getpid()), PAGE, NEW));
    AFTER_THE_END(shmctl(id, IPC_RMID, NULL));
    return attach(key_of(getpid()));
}

/* The outsider stores only before the guest attaches. */
static void segment(void) {
    char *text = attach(key_of(meet_outsider()));
    CHECK_STR(text, "before");
    strcpy(text, "guest");
    ask(0);
    CHECK_OK(shmdt(text));
    ask(0);
}

/* PostgreSQL tells by this count whether another server still uses its data. */
static int attachments(void) {
    struct shmid_ds status;
    CHECK_OK(shmctl(CHECK_OK(shmget(key_of(getpid()), 0, 0)), IPC_STAT, &status));
    return status.shm_nattch;
}

static void segment_outside(void) {
    char *text = strcpy(make_segment(), "before");
    meet_guests();
    hear();
    CHECK_STR(text, "guest");
    /* A recorder is attached for as long as a guest is. */
    CHECK(attachments() >= 2);
    ask(0);
    CHECK_EQ(attachments(), 1);
    tell(0);
}

static void changed_segment(void) {
    char *text = attach(key_of(meet_outsider()));
    CHECK_STR(text, "");
    ask(0);
    CHECK_STR(text, "after");
}

static void changed_segment_outside(void) {
    char *text = make_segment();
    meet_guests();
    hear();
    strcpy(text, "after");
    tell(0);
}

static void *map_file(void) {
    int fd = CHECK_OK(open("file", O_RDWR | O_CREAT, 0666));
    if (status_of("file").st_size == 0) CHECK_OK(ftruncate(fd, PAGE));
    return CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0));
}

static void sleep_on(int *word) { CHECK_OK(syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL)); }

static void wake_one(int *word) {
    while (CHECK_OK(syscall(SYS_futex, word, FUTEX_WAKE, 1)) == 0) usleep(500);
}

/* Nobody stores to the words. */
static void futexes(void) {
    meet_outsider();
    int *words = map_file();
    sleep_on(&words[0]);
    wake_one(&words[1]);
}

static void futexes_outside(void) {
    int *words = map_file();
    meet_guests();
    wake_one(&words[0]);
    sleep_on(&words[1]);
}

static void await_contention(pthread_mutex_t *mutex) {
    while (!(*(volatile unsigned *)mutex & FUTEX_WAITERS)) usleep(500);
}

/* Each side waits for the other once. Then a guest ends with the mutex, while the outsider waits. */
static void mutex(void) {
    meet_outsider();
    pthread_mutex_t *shared = map_file();
    CHECK_EQ(pthread_mutex_lock(shared), 0);
    CHECK_EQ(pthread_mutex_unlock(shared), 0);
    CHECK_EQ(pthread_mutex_lock(shared), 0);
    tell(0);
    await_contention(shared);
    CHECK_EQ(pthread_mutex_unlock(shared), 0);
    hear();
    CHECK_EXITS(IN_CHILD(CHECK_EQ(pthread_mutex_lock(shared), 0); tell(0); await_contention(shared)), 0);
}

static void mutex_outside(void) {
    pthread_mutex_t *shared = map_file();
    init_robust_mutex(shared);
    CHECK_EQ(pthread_mutex_lock(shared), 0);
    meet_guests();
    await_contention(shared);
    CHECK_EQ(pthread_mutex_unlock(shared), 0);
    hear();
    CHECK_EQ(pthread_mutex_lock(shared), 0);
    CHECK_EQ(pthread_mutex_unlock(shared), 0);
    ask(0);
    CHECK_EQ(pthread_mutex_lock(shared), EOWNERDEAD);
}

MAIN(WITH_OUTSIDER(semaphores), WITH_OUTSIDER(messages), WITH_OUTSIDER(named_queue),
     WITH_OUTSIDER(segment), WITH_OUTSIDER(changed_segment), WITH_OUTSIDER(futexes),
     WITH_OUTSIDER(mutex))
