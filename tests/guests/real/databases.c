/* A guest and an outsider write to one database at the same time. Each transaction appends a row whose key is
 * one more than the last, so a lost or torn one shows. */
#include <lmdb.h>
#include <sqlite3.h>

#include "outsider.h"

enum { WRITES = 150 };

static long query(sqlite3 *database, const char *text) {
    sqlite3_stmt *statement;
    CHECK_EQ(sqlite3_prepare_v2(database, text, -1, &statement, NULL), SQLITE_OK);
    int status = sqlite3_step(statement);
    if (status != SQLITE_ROW && status != SQLITE_DONE)
        fprintf(stderr, "%s: %s (%d)\n", text, sqlite3_errmsg(database), sqlite3_extended_errcode(database));
    CHECK(status == SQLITE_ROW || status == SQLITE_DONE);
    long value = status == SQLITE_ROW ? sqlite3_column_int64(statement, 0) : 0;
    return sqlite3_finalize(statement), value;
}

static sqlite3 *open_sqlite(void) {
    sqlite3 *database;
    CHECK_EQ(sqlite3_open("wal.db", &database), SQLITE_OK);
    sqlite3_busy_timeout(database, 100000);
    query(database, "pragma synchronous = off");
    return database;
}

static void write_sqlite(sqlite3 *database, int rests) {
    /* Before 3.51.3, SQLite itself can lose pages if two connections make checkpoints: its "WAL-reset bug". */
    int take_turns = sqlite3_libversion_number() < 3051003;
    for (int i = 0; i < WRITES; i++, usleep(rests ? 1000 : 100)) {
        if (i == WRITES / 2) ask(0);
        CHECK_EQ(sqlite3_wal_autocheckpoint(database, take_turns && (i < WRITES / 2) == rests ? 0 : 50), SQLITE_OK);
        query(database, "insert into rows select count(*), randomblob(500) from rows");
        CHECK_EQ(query(database, "select count(*) - max(key) from rows"), 1);
    }
    ask(0);
    CHECK_EQ(query(database, "select count(*) from rows"), 2 * WRITES);
    CHECK(query(database, "select integrity_check = 'ok' from pragma_integrity_check"));
    ask(0);
    CHECK_EQ(sqlite3_close(database), SQLITE_OK);
}

static void sqlite(void) {
    meet_outsider();
    sqlite3 *database = open_sqlite();
    ask(0);
    write_sqlite(database, 0);
}

static void sqlite_outside(void) {
    sqlite3 *database = open_sqlite();
    query(database, "pragma journal_mode = wal");
    query(database, "create table rows (key integer primary key, data)");
    meet_guests();
    ask(0);
    write_sqlite(database, 1);
}

static MDB_env *open_lmdb(void) {
    MDB_env *environment;
    CHECK_EQ(mdb_env_create(&environment), 0);
    CHECK_EQ(mdb_env_set_mapsize(environment, 1L << 32), 0);
    CHECK_EQ(mdb_env_open(environment, ".", MDB_NOSYNC, 0666), 0);
    return environment;
}

/* Checks every row, appends one if it `writes`, and says how many there were. */
static size_t visit(MDB_env *environment, int writes) {
    MDB_txn *transaction;
    MDB_dbi table;
    MDB_cursor *cursor;
    MDB_val key, data;
    size_t count = 0, row[60];
    CHECK_EQ(mdb_txn_begin(environment, NULL, writes ? 0 : MDB_RDONLY, &transaction), 0);
    CHECK_EQ(mdb_dbi_open(transaction, NULL, MDB_INTEGERKEY, &table), 0);
    CHECK_EQ(mdb_cursor_open(transaction, table, &cursor), 0);
    for (; mdb_cursor_get(cursor, &key, &data, MDB_NEXT) == 0; count++) {
        CHECK(memcmp(key.mv_data, &count, sizeof count) == 0);
        CHECK(memcmp(data.mv_data, memset(row, count, sizeof row), sizeof row) == 0);
    }
    mdb_cursor_close(cursor);
    key = (MDB_val){sizeof count, &count}, data = (MDB_val){sizeof row, memset(row, count, sizeof row)};
    if (writes) CHECK_EQ(mdb_put(transaction, table, &key, &data, MDB_NOOVERWRITE), 0);
    CHECK_EQ(mdb_txn_commit(transaction), 0);
    return count;
}

static void write_lmdb(MDB_env *environment, int rests) {
    ask(0);
    for (int i = 0; i < WRITES; i++, usleep(rests ? 1000 : 100)) CHECK(visit(environment, 1) < visit(environment, 0));
    ask(0);
    CHECK_EQ(visit(environment, 0), 2 * WRITES);
    mdb_env_close(environment);
}

static void lmdb(void) {
    meet_outsider();
    write_lmdb(open_lmdb(), 0);
}

static void lmdb_outside(void) {
    MDB_env *environment = open_lmdb();
    meet_guests();
    write_lmdb(environment, 1);
}

MAIN(WITH_OUTSIDER(sqlite), WITH_OUTSIDER(lmdb))
