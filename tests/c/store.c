// The key-value store, on a group and without one.
#include "check.h"

// Whether `value` is `text`. It frees the value.
static int is(rankwire_value value, const char *text) {
  int same = value.bytes == strlen(text) && (!value.bytes || !memcmp(value.data, text, value.bytes));
  free(value.data);
  return same;
}

static void on_a_group(rankwire_group *group, int rank) {
  rankwire_store *store;
  rankwire_value value;
  rankwire_request *request;
  int64_t sum;
  int flag = 7;
  OK(rankwire_store_open(group, &store));
  if (rank == 0) {
    OK(rankwire_store_iget(store, "late", &value, &request));
    OK(rankwire_wait(request, 0, &flag));
    CHECK(!flag);
    OK(rankwire_store_set(store, "address\xff", "10.0", 4));
    OK(rankwire_store_append(store, "address\xff", ".0.7", 4));
    OK(rankwire_store_set(store, "ready", NULL, 0));
    OK(finish(request));
    CHECK(is(value, "here"));
    OK(rankwire_store_queue_pop(store, "work", &value));
    CHECK(is(value, "first"));
  } else {
    OK(rankwire_store_get(store, "ready", NULL));
    OK(rankwire_store_get(store, "address\xff", &value));
    CHECK(is(value, "10.0.0.7"));
    OK(rankwire_store_set(store, "late", "here", 4));
    OK(rankwire_store_queue_push(store, "work", "first", 5));
    OK(rankwire_store_compare_set(store, "late", "gone", 4, "no", 2, &value));
    CHECK(is(value, "here"));
    OK(rankwire_store_compare_set(store, "lock", NULL, 0, "mine", 4, &value));
    CHECK(is(value, "mine"));
    OK(rankwire_store_delete(store, "lock", &flag));
    CHECK(flag == 1);
    OK(rankwire_store_check(store, "lock", &flag));
    CHECK(flag == 0);
  }
  OK(rankwire_store_add(store, "count", 20 + rank, NULL));
  OK(rankwire_store_barrier(store, "added", 2));
  OK(rankwire_store_add(store, "count", 1, &sum));
  CHECK(sum == 42 || sum == 43);
  OK(rankwire_store_close(store, RANKWIRE_WAIT));
}

static void with_no_group(void) {
  rankwire_config *config = config_with("RANKWIRE_TIMEOUT", "2");
  rankwire_store *server, *client;
  rankwire_value value = {NULL, 77};
  OK(rankwire_store_serve(config, &server));
  OK(rankwire_store_connect(config, &client));
  OK(rankwire_config_free(config));
  FAILS(rankwire_store_get(client, "absent", &value), RANKWIRE_PEER_STALLED, "absent");
  CHECK(value.bytes == 77);
  INVALID(rankwire_store_set(client, NULL, "x", 1), "key is NULL");
  INVALID(rankwire_store_set(client, "key", NULL, 1), "data is NULL");
  INVALID(rankwire_store_queue_pop(client, "key", NULL), "item is NULL");
  OK(rankwire_store_set(client, "empty", "", 0));
  INVALID(rankwire_store_add(client, "empty", 1, NULL), "number");
  OK(rankwire_store_close(client, 0));
  OK(rankwire_store_get(server, "empty", &value));
  CHECK(value.data == NULL && value.bytes == 0);
  OK(rankwire_store_close(server, 0));
  INVALID(rankwire_store_barrier(server, "key", 1), "closed");
  OK(rankwire_store_close(NULL, 0));
}

void test_store(void) {
  run_ranks(NULL, 2, on_a_group);
  with_no_group();
}
