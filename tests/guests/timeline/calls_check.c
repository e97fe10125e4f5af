/* A check for `end_round` in calls.c. */
int is_early(long round) { return round != 400; }
