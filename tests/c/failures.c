// Failures as data, abort, cancel, and a close that races with calls.
#include "check.h"

#include <errno.h>
#include <poll.h>

static void missing_ranks(void) {
  rankwire_group *group = NULL;
  rankwire_config *config = config_with("RANKWIRE_TIMEOUT", "0.3");
  FAILS(rankwire_join(config, 0, 4, &group), RANKWIRE_MISSING_RANKS, "1-3");
  const rankwire_diagnosis *why = rankwire_last_diagnosis();
  CHECK(why->cause == RANKWIRE_MISSING_RANKS && !strcmp(why->phase, "join") && group == NULL);
  CHECK(why->nranges == 1 && why->ranks[0].first == 1 && why->ranks[0].last == 3);
  CHECK(strstr(why->message, why->summary) == why->message && why->icmp_type == -1);
  for (size_t i = 0; i < why->nnotes; i++) CHECK(strstr(why->message, why->notes[i]));
  OK(rankwire_config_free(config));
}

static void settings_that_differ(void) {
  rankwire_group *groups[2];
  rankwire_request *joins[2];
  rankwire_config *config = config_with("RANKWIRE_TIMEOUT", "30");
  OK(rankwire_config_must_agree(config, "NCCL_ALGO", NULL));
  for (int rank = 0; rank < 2; rank++) {
    OK(rankwire_config_must_agree(config, "model", rank ? "large" : "small"));
    OK(rankwire_ijoin(config, rank, 2, &groups[rank], &joins[rank]));
  }
  OK(rankwire_config_free(config));
  for (int rank = 0; rank < 2; rank++) FAILS(finish(joins[rank]), RANKWIRE_SETTINGS_MISMATCH, "model");
}

static void aborting(rankwire_group *group, int rank) {
  if (rank == 1) OK(rankwire_abort(group, "no \033[31mGPU\xff"));
  FAILS(rankwire_barrier(group), RANKWIRE_ABORTED, "GPU");
  CHECK(!strchr(rankwire_last_error(), '\033') && !strchr(rankwire_last_diagnosis()->summary, '\033'));
  CHECK(rankwire_last_diagnosis()->ranks[0].first == 1);
  CHECK(rankwire_check(group) == RANKWIRE_ABORTED);
}

static void failing(rankwire_group *group, int rank) {
  if (rank == 1) {
    const rankwire_socket_options options = {RANKWIRE_SOCKET_RAS, RANKWIRE_HANDSHAKE_MAGIC, 0};
    rankwire_config *config = config_with("NCCL_SOCKET_RETRY_CNT", "0");
    rankwire_dial *dial;
    rankwire_socket *socket;
    INVALID(rankwire_fail(group), "no failure");
    OK(rankwire_dial_address(config, "127.0.0.1:7001", &options, &dial));
    CHECK(rankwire_dial_progress(dial, RANKWIRE_WAIT, &socket) == RANKWIRE_REFUSED);
    OK(rankwire_fail(group));
    OK(rankwire_dial_free(dial));
    OK(rankwire_config_free(config));
  }
  FAILS(rankwire_barrier(group), RANKWIRE_REFUSED, "127.0.0.1:7001");
  CHECK(rankwire_last_diagnosis()->os_error == ECONNREFUSED);
}

static rankwire_cancel *cancel;

static void *cancel_soon(void *unused) {
  poll(NULL, 0, 50);
  OK(rankwire_cancel_set(cancel));
  return unused;
}

static void cancelling(rankwire_group *group, int rank) {
  char byte = 0;
  pthread_t other;
  rankwire_request *request;
  CHECK(!pthread_create(&other, NULL, cancel_soon, NULL));
  CHECK(rankwire_recv(group, RANKWIRE_ANYONE, 0, &byte, 1, NULL) == RANKWIRE_CANCELLED);
  pthread_join(other, NULL);
  OK(rankwire_irecv(group, rank, 0, &byte, 1, NULL, NULL, &request));
  CHECK(rankwire_wait(request, RANKWIRE_WAIT, NULL) == RANKWIRE_CANCELLED);
  OK(rankwire_cancel_clear(cancel));
  OK(rankwire_send(group, rank, 0, "x", 1));
  OK(finish(request));
  CHECK(byte == 'x');
  OK(rankwire_check(group));
}

static void *wait_for_ever(void *group) {
  char byte;
  INVALID(rankwire_recv((rankwire_group *)group, 0, 7, &byte, 1, NULL), "closed");
  return NULL;
}

static void *call_until_closed(void *group) {
  while (rankwire_barrier((rankwire_group *)group) == RANKWIRE_OK) poll(NULL, 0, 1);
  CHECK(strstr(rankwire_last_error(), "closed"));
  return NULL;
}

static void close_under_other_threads(void) {
  for (int pause = 0; pause <= 40; pause += 10) {
    rankwire_group *group;
    pthread_t threads[3];
    OK(rankwire_join(NULL, 0, 1, &group));
    for (int i = 0; i < 3; i++) CHECK(!pthread_create(&threads[i], NULL, i ? wait_for_ever : call_until_closed, group));
    poll(NULL, 0, pause);
    OK(rankwire_close(group));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  }
}

void test_failures(void) {
  missing_ranks();
  settings_that_differ();
  run_ranks(NULL, 2, aborting);
  run_ranks(NULL, 2, failing);
  close_under_other_threads();

  rankwire_config *config = config_with("RANKWIRE_TIMEOUT", "30");
  OK(rankwire_cancel_new(&cancel));
  OK(rankwire_config_set_cancel(config, cancel));
  run_ranks(config, 1, cancelling);
  OK(rankwire_cancel_free(cancel));
  OK(rankwire_config_free(config));
}
