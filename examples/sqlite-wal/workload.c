// Writers and a checkpointer on one SQLite database in WAL mode. At the end every committed row must be there.
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WRITERS = 2, ROUNDS = 40, TABLES = 8, LONGEST_REST_US = 3000 };

static sqlite3 *db;

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void execute(char *sql) {
    if (sqlite3_exec(db, sql, NULL, NULL, NULL) != SQLITE_OK) fail(sql, sqlite3_errmsg(db));
    sqlite3_free(sql);
}

static void expect(char *sql, char *wanted) {
    sqlite3_stmt *query;
    if (sqlite3_prepare_v2(db, sql, -1, &query, NULL) != SQLITE_OK || sqlite3_step(query) != SQLITE_ROW)
        fail(sql, sqlite3_errmsg(db));
    const char *answer = (const char *)sqlite3_column_text(query, 0);
    if (sqlite3_stricmp(answer, wanted) != 0) fail(sql, sqlite3_mprintf("%s, and not %s", answer, wanted));
    sqlite3_finalize(query);
    sqlite3_free(sql);
    sqlite3_free(wanted);
}

static void connect_to(const char *path) {
    if (sqlite3_open(path, &db) != SQLITE_OK) fail(path, sqlite3_errmsg(db));
    sqlite3_busy_timeout(db, 600000);
    execute(sqlite3_mprintf("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"));
}

static unsigned below(unsigned limit) {
    unsigned number;
    if (getrandom(&number, sizeof number, 0) != sizeof number) fail("getrandom", "it failed");
    return number % limit;
}

static void write_rounds(int writer) {
    for (int round = 0; round < ROUNDS; round++) {
        usleep(below(LONGEST_REST_US));
        execute(sqlite3_mprintf("BEGIN IMMEDIATE"));
        for (unsigned rows = 1 + below(4); rows > 0; rows--)
            execute(sqlite3_mprintf("INSERT INTO t%u VALUES (%d, zeroblob(%u))", below(TABLES),
                                    writer * ROUNDS + round, below(3000)));
        execute(sqlite3_mprintf("COMMIT"));
    }
}

static void checkpoint_rounds(void) {
    for (int round = 0; round < WRITERS * ROUNDS; round++) {
        usleep(below(LONGEST_REST_US / WRITERS));
        int result = sqlite3_wal_checkpoint_v2(db, NULL, SQLITE_CHECKPOINT_PASSIVE, NULL, NULL);
        if (result != SQLITE_OK && result != SQLITE_BUSY) fail("checkpoint", sqlite3_errmsg(db));
    }
}

int main(int count, char **words) {
    if (count != 2) fail("usage", "workload NEW-DATABASE");
    connect_to(words[1]);
    char *all = sqlite3_mprintf("SELECT NULL AS round");
    for (int table = 0; table < TABLES; table++) {
        execute(sqlite3_mprintf("CREATE TABLE t%d (round, payload)", table));
        all = sqlite3_mprintf("%z UNION SELECT round FROM t%d", all, table);
    }
    sqlite3_close(db);
    for (int worker = 0; worker <= WRITERS; worker++) {
        pid_t child = fork();
        if (child < 0) fail("fork", "it failed");
        if (child != 0) continue;
        connect_to(words[1]);
        worker < WRITERS ? write_rounds(worker) : checkpoint_rounds();
        return sqlite3_close(db);
    }
    for (int status; wait(&status) > 0;)
        if (status != 0) return 1;
    connect_to(words[1]);
    expect(sqlite3_mprintf("SELECT count(round) FROM (%z)", all), sqlite3_mprintf("%d", WRITERS * ROUNDS));
    expect(sqlite3_mprintf("PRAGMA integrity_check"), sqlite3_mprintf("ok"));
    printf("SQLite %s has kept every commit\n", sqlite3_libversion());
}
