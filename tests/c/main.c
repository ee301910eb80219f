#include "check.h"

enum { MOST_RANKS = 8 };

struct rank {
  const rankwire_config *config;
  const rankwire_unique_id *id;
  int rank, nranks;
  void (*body)(rankwire_group *, int);
  pthread_t thread;
};

static void *run_rank(void *argument) {
  struct rank *me = (struct rank *)argument;
  rankwire_group *group;
  OK(rankwire_init(me->config, me->id, me->rank, me->nranks, &group));
  me->body(group, me->rank);
  OK(rankwire_close(group));
  return NULL;
}

void run_ranks(const rankwire_config *config, int nranks, void (*body)(rankwire_group *, int)) {
  struct rank ranks[MOST_RANKS];
  rankwire_unique_id id;
  OK(rankwire_get_unique_id(config, &id));
  for (int i = 0; i < nranks; i++) {
    struct rank rank = {config, &id, i, nranks, body, 0};
    ranks[i] = rank;
    CHECK(!pthread_create(&ranks[i].thread, NULL, run_rank, &ranks[i]));
  }
  for (int i = 0; i < nranks; i++) pthread_join(ranks[i].thread, NULL);
}

int finish(rankwire_request *request) {
  int status = rankwire_wait(request, RANKWIRE_WAIT, NULL);
  OK(rankwire_request_free(request));
  return status;
}

rankwire_config *config_with(const char *name, const char *value) {
  rankwire_config *config;
  OK(rankwire_config_new(&config));
  OK(rankwire_config_set(config, name, value));
  return config;
}

int main(int argc, char **argv) {
  if (argc > 1 && !strcmp(argv[1], "encryption")) {
    test_encryption();
  } else {
    test_arguments();
    test_groups();
    test_failures();
    test_sockets();
    test_proxy();
    test_store();
    test_versions();
  }
  puts("passed");
  return 0;
}
