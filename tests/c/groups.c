// Each call of a group, blocking and as a request.
#include "check.h"

#include <unistd.h>

enum { N = 3, LARGE = 300000 };

// Makes the call blocking, or as a request that is then waited for.
#define EITHER(name, ...)                                      \
  do {                                                         \
    rankwire_request *request;                                 \
    if (!as_request) OK(rankwire_##name(__VA_ARGS__));         \
    else {                                                     \
      OK(rankwire_i##name(__VA_ARGS__, &request));             \
      OK(finish(request));                                     \
    }                                                          \
  } while (0)

static int as_request;

static void check_members(rankwire_group *group, int own, const int *members, int count) {
  int all[N + 1];
  rankwire_group_info info;
  OK(rankwire_get_info(group, &info));
  CHECK(info.nranks == count);
  all[info.rank] = own;
  OK(rankwire_allgather(group, all, sizeof(int)));
  CHECK(!memcmp(all, members, count * sizeof(int)));
  OK(rankwire_close(group));
}

static void no_finding(void *context, const rankwire_diagnosis *finding) {
  CHECK(!context && !finding);
}

static void places(rankwire_group *group, int rank) {
  rankwire_group_info info;
  rankwire_party party;
  rankwire_link link;
  int host = -1, ranks[N] = {-1, -1, -1};
  size_t count;
  OK(rankwire_get_info(group, &info));
  CHECK(info.rank == rank && info.nranks == N && info.local_rank == rank && info.local_nranks == N);
  CHECK(info.host == 0 && info.nhosts == 1);
  OK(rankwire_get_rank(group, 2, &host, &party));
  CHECK(host == 0 && party.rank == 2 && party.pid == getpid() && !strcmp(party.host, "node0"));
  OK(rankwire_get_host_ranks(group, 0, ranks, 2, &count));
  CHECK(count == N && ranks[1] == 1 && ranks[2] == -1);
  OK(rankwire_get_links(group, &link, 1, &count));
  CHECK(count >= 1 && link.peer.rank != rank && !link.encrypted);
  OK(rankwire_get_findings(group, no_finding, NULL));
  OK(rankwire_barrier(group));
}

static void collectives(rankwire_group *group, int rank) {
  char *all = (char *)malloc(N * LARGE), word[4] = "", uneven[] = "....";
  memset(all + rank * LARGE, 'a' + rank, LARGE);
  EITHER(allgather, group, all, LARGE);
  for (int i = 0; i < N * LARGE; i += 1000) CHECK(all[i] == 'a' + i / LARGE);
  free(all);

  if (rank == 1) strcpy(word, "one");
  EITHER(broadcast, group, 1, word, sizeof word);
  CHECK(!strcmp(word, "one"));

  size_t sizes[N] = {1, 0, 3};
  memset(uneven + (rank > 0), '0' + rank, sizes[rank]);
  EITHER(allgatherv, group, uneven, sizes);
  CHECK(!strcmp(uneven, "0222"));

  int send[N], recv[N];
  for (int peer = 0; peer < N; peer++) send[peer] = 10 * rank + peer;
  EITHER(alltoall, group, send, recv, sizeof(int));
  for (int peer = 0; peer < N; peer++) CHECK(recv[peer] == 10 * peer + rank && send[peer] == 10 * rank + peer);
  EITHER(alltoall, group, recv, recv, sizeof(int));
  CHECK(!memcmp(send, recv, sizeof send));
  EITHER(barrier, group);
}

static void messages(rankwire_group *group, int rank) {
  char text[16];
  size_t length = 0;
  int from = -1, done = 1, before = (rank + N - 1) % N;
  rankwire_request *request;

  // A request that is freed leaves its message, and its buffer, alone.
  char *gone = (char *)malloc(16);
  OK(rankwire_irecv(group, before, -9, gone, 16, NULL, NULL, &request));
  OK(rankwire_wait(request, 0, &done));
  CHECK(!done);
  OK(rankwire_wait(request, 2, &done));
  CHECK(!done);
  OK(rankwire_request_free(request));
  free(gone);
  OK(rankwire_barrier(group));

  EITHER(send, group, (rank + 1) % N, -9, "eleven long", 12);
  INVALID(rankwire_recv(group, before, -9, text, 4, &length), "12 bytes");
  CHECK(length == 12 && rankwire_last_diagnosis()->length == 12);
  length = 0;
  OK(rankwire_irecv(group, before, -9, NULL, 0, &length, NULL, &request));
  INVALID(rankwire_wait(request, RANKWIRE_WAIT, NULL), "12 bytes");
  INVALID(finish(request), "12 bytes");
  CHECK(length == 12);

  length = 0;
  if (as_request) {
    OK(rankwire_irecv(group, RANKWIRE_ANYONE, -9, text, sizeof text, &length, &from, &request));
    OK(finish(request));
  } else {
    OK(rankwire_recv_from(group, RANKWIRE_ANYONE, -9, text, sizeof text, &length, &from));
  }
  CHECK(length == 12 && from == before && !strcmp(text, "eleven long"));

  // A send and a collective that are freed in flight still count, and need their buffers no more.
  char *large = (char *)calloc(N, LARGE);
  large[LARGE - 1] = 'z';
  OK(rankwire_isend(group, (rank + 1) % N, 1, large, LARGE, &request));
  OK(rankwire_request_free(request));
  OK(rankwire_iallgather(group, large, LARGE, &request));
  OK(rankwire_request_free(request));
  free(large);
  large = (char *)malloc(LARGE);
  OK(rankwire_recv(group, before, 1, large, LARGE, NULL));
  CHECK(large[LARGE - 1] == 'z');
  free(large);
  OK(rankwire_barrier(group));
}

static void *join_as_newcomer(void *id) {
  const int everyone[] = {0, 1, 2, 3};
  rankwire_group *group;
  EITHER(init, NULL, (rankwire_unique_id *)id, N, N + 1, &group);
  check_members(group, N, everyone, N + 1);
  return NULL;
}

static void subgroups(rankwire_group *group, int rank) {
  const int ends[] = {2, 0}, everyone[] = {0, 1, 2, 3}, last[] = {2};
  rankwire_group *made = group;
  EITHER(split, group, rank == 1 ? RANKWIRE_NO_COLOR : 5, -rank, &made);
  CHECK((made == NULL) == (rank == 1));
  if (made) {
    check_members(made, rank, ends, 2);
    OK(rankwire_among(group, ends, 2, &made));
    check_members(made, rank, ends, 2);
  }
  OK(rankwire_on_this_host(group, &made));
  check_members(made, rank, everyone, N);
  if (rank != 2) {
    EITHER(shrink, group, last, 1, &made);
    check_members(made, rank, everyone, 2);
  }

  rankwire_unique_id id;
  pthread_t newcomer = pthread_self();
  if (rank == 0) {
    OK(rankwire_get_unique_id(NULL, &id));
    CHECK(!pthread_create(&newcomer, NULL, join_as_newcomer, &id));
  }
  EITHER(grow, group, rank == 0 ? &id : NULL, N + 1, &made);
  check_members(made, rank, everyone, N + 1);
  if (rank == 0) pthread_join(newcomer, NULL);
}

static void joins_with_no_id(void) {
  const int alone[] = {0};
  rankwire_group *group;
  rankwire_config *config = config_with("RANKWIRE_TIMEOUT", "30");
  OK(rankwire_config_set_name(config, "second"));
  OK(rankwire_config_set_one_host(config));
  EITHER(join, config, 0, 1, &group);
  check_members(group, 0, alone, 1);
  setenv("RANK", "0", 1), setenv("WORLD_SIZE", "1", 1);
  EITHER(join_from_launcher, config, &group);
  check_members(group, 0, alone, 1);
  unsetenv("RANK"), unsetenv("WORLD_SIZE");
  OK(rankwire_config_free(config));
}

static void all_calls(rankwire_group *group, int rank) {
  places(group, rank);
  collectives(group, rank);
  messages(group, rank);
  subgroups(group, rank);
}

void test_groups(void) {
  for (as_request = 0; as_request < 2; as_request++) {
    run_ranks(NULL, N, all_calls);
    joins_with_no_id();
  }
}
