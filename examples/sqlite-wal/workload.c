/* Connections in several threads write to one SQLite database in WAL mode, and run checkpoints, in an order that they
 * choose at random. At the end every committed row must be there. Nothing here knows of any bug. */
#include <pthread.h>
#include <sqlite3.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vassert.h>

enum { THREADS = 3, STEPS = 8 };

static const char *path;
static atomic_int committed;

static sqlite3 *connect_to_database(void) {
    sqlite3 *db;
    if (sqlite3_open(path, &db) != SQLITE_OK) exit(2);
    sqlite3_busy_timeout(db, 10000);
    return db;
}

static void *work(void *unused) {
    sqlite3 *db = connect_to_database();
    for (int step = 0; step < STEPS; step++) {
        if (vassert_choose(2)) {
            sqlite3_exec(db, "pragma wal_checkpoint", NULL, NULL, NULL);
            continue;
        }
        char *sql = sqlite3_mprintf("insert into t%u values (zeroblob(%u))", vassert_choose(3), 1 + 3000 * vassert_choose(3));
        committed += sqlite3_exec(db, sql, NULL, NULL, NULL) == SQLITE_OK;
        sqlite3_free(sql);
    }
    sqlite3_close(db);
    return unused;
}

static int differs(void *expected, int count, char **values, char **names) {
    (void)count, (void)names;
    if (strcmp(values[0], expected) == 0) return 0;
    fprintf(stderr, "expected %s, and found %s\n", (char *)expected, values[0]);
    return 1;
}

static void expect(sqlite3 *db, const char *sql, char *answer) {
    if (sqlite3_exec(db, sql, differs, answer, NULL) == SQLITE_OK) return;
    fprintf(stderr, "SQLite %s: %s: %s\n", sqlite3_libversion(), sql, sqlite3_errmsg(db));
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: workload NEW-DATABASE\n", stderr), 2;
    path = argv[1];
    sqlite3 *db = connect_to_database();
    expect(db, "pragma journal_mode = wal; create table t0 (a); create table t1 (a); create table t2 (a)", "wal");

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    sqlite3_close(db);
    db = connect_to_database();
    expect(db, "pragma integrity_check", "ok");
    expect(db, "select count(*) from (select a from t0 union all select a from t1 union all select a from t2)",
           sqlite3_mprintf("%d", committed));
}
