// Bad arguments, the config, the selector and the log.
#include "check.h"

#include <sys/wait.h>
#include <unistd.h>

static void bad_calls(rankwire_group *group, int rank) {
  char bytes[8] = "";
  int list[] = {0, -2};
  size_t huge = SIZE_MAX, count = 77;
  rankwire_group *untouched = group;
  rankwire_request *request = NULL;

  INVALID(rankwire_allgather(group, NULL, 8), "all is NULL");
  OK(rankwire_allgather(group, NULL, 0));
  FAILS(rankwire_allgather(group, bytes, SIZE_MAX), RANKWIRE_LIMIT_EXCEEDED, "limit");
  FAILS(rankwire_allgatherv(group, bytes, &huge), RANKWIRE_LIMIT_EXCEEDED, "limit");
  INVALID(rankwire_allgatherv(group, bytes, NULL), "sizes is NULL");
  INVALID(rankwire_alltoall(group, NULL, bytes, 8), "send is NULL");
  INVALID(rankwire_broadcast(group, -1, bytes, 8), "root is -1");
  INVALID(rankwire_broadcast(group, 5, bytes, 8), "5");
  INVALID(rankwire_send(group, RANKWIRE_ANYONE, 0, bytes, 8), "peer is -1");
  INVALID(rankwire_recv(group, -2, 0, bytes, 8, &count), "peer is -2");
  INVALID(rankwire_get_rank(group, 1, NULL, NULL), "no rank 1");
  INVALID(rankwire_get_host_ranks(group, 3, list, 2, &count), "no host 3");
  INVALID(rankwire_get_findings(group, NULL, NULL), "callback is NULL");
  INVALID(rankwire_among(group, list, 2, &untouched), "-2");
  INVALID(rankwire_split(group, 0, 0, NULL), "NULL");
  INVALID(rankwire_isplit(group, 0, 0, NULL, &request), "NULL");
  INVALID(rankwire_ibarrier(group, NULL), "request is NULL");
  CHECK(untouched == group && count == 77 && request == NULL && rank == 0);

  OK(rankwire_ibarrier(group, &request));
  INVALID(rankwire_wait(request, -7, NULL), "timeout_ms is -7");
  OK(finish(request));
  INVALID(rankwire_wait(request, 0, NULL), "freed");
  INVALID(rankwire_config_free((rankwire_config *)group), "is not a rankwire_config");
  OK(rankwire_barrier(group));
}

static void bad_joins(void) {
  rankwire_group *group = NULL;
  rankwire_unique_id id;
  memset(&id, 0, sizeof id);
  INVALID(rankwire_barrier(NULL), "the rankwire_group is NULL");
  INVALID(rankwire_get_unique_id(NULL, NULL), "id is NULL");
  INVALID(rankwire_init(NULL, NULL, 0, 1, &group), "id is NULL");
  INVALID(rankwire_init(NULL, &id, 0, 1, &group), "not a rankwire unique id");
  INVALID(rankwire_join(NULL, -1, 1, &group), "rank is -1");
  INVALID(rankwire_join(NULL, 3, 2, &group), "3");
  INVALID(rankwire_join(NULL, 0, 0, &group), "0");
  CHECK(rankwire_join_from_launcher(NULL, &group) != 0 && group == NULL);
  OK(rankwire_close(NULL));

  OK(rankwire_join(NULL, 0, 1, &group));
  OK(rankwire_close(group));
  INVALID(rankwire_close(group), "closed");
  INVALID(rankwire_barrier(group), "closed");
}

static void settings_and_selector(void) {
  rankwire_interface interfaces[4];
  size_t count, again;
  rankwire_config *config = config_with("NCCL_SOCKET_IFNAME", "=lo");
  FAILS(rankwire_config_set(config, "RANKWIRE_TIMOUT", "1"), RANKWIRE_BAD_SETTING, "RANKWIRE_TIMEOUT");
  FAILS(rankwire_config_set(config, "RANKWIRE_TIMEOUT", "soon"), RANKWIRE_BAD_SETTING, "soon");
  INVALID(rankwire_config_set(config, "RANKWIRE_ROOT", "\xff"), "UTF-8");
  INVALID(rankwire_config_set(config, NULL, ""), "name is NULL");

  OK(rankwire_select(config, NULL, NULL, 0, &count));
  OK(rankwire_select(config, NULL, interfaces, 4, &again));
  CHECK(count == 2 && again == 2);
  CHECK(interfaces[0].selected && !strcmp(interfaces[0].address, "127.0.0.1"));
  CHECK(!interfaces[1].selected && !strcmp(interfaces[1].name, "eth0") && strstr(interfaces[1].reason, "match"));
  OK(rankwire_select(NULL, "10.0.0.9", interfaces, 1, &count));
  CHECK(count == 2 && !strcmp(interfaces[0].name, "eth0") && !strcmp(interfaces[0].address, "10.0.0.1"));
  OK(rankwire_config_set(config, "NCCL_SOCKET_IFNAME", "ib"));
  FAILS(rankwire_select(config, NULL, interfaces, 4, &count), RANKWIRE_NO_INTERFACE, "eth0");
  OK(rankwire_config_free(config));
}

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;

static void count_info(void *lines, int level, const char *message) {
  pthread_mutex_lock(&log_lock);
  *(int *)lines += level == RANKWIRE_LOG_INFO && strlen(message) > 0;
  pthread_mutex_unlock(&log_lock);
}

static void meet(rankwire_group *group, int rank) {
  (void)rank;
  OK(rankwire_barrier(group));
}

static void logging(void) {
  int lines = 0;
  rankwire_config *config = config_with("RANKWIRE_LOG", "info");
  OK(rankwire_set_log_callback(count_info, &lines));
  run_ranks(config, 2, meet);
  OK(rankwire_config_set(config, "RANKWIRE_LOG", "warn"));
  run_ranks(config, 1, meet);
  OK(rankwire_set_log_callback(NULL, NULL));
  CHECK(lines > 0);
  OK(rankwire_config_free(config));
}

static void forking(rankwire_group *group, int rank) {
  int status;
  pid_t child = fork();
  if (child == 0) {
    rankwire_group *own;
    INVALID(rankwire_barrier(group), "fork");
    OK(rankwire_join(NULL, 0, 1, &own));
    OK(rankwire_close(own));
    // Not exit, after which valgrind would count the memory of the parent's threads as lost.
    execlp("true", "true", (char *)NULL);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  meet(group, rank);
}

void test_arguments(void) {
  CHECK(!strcmp(rankwire_last_error(), "") && rankwire_last_diagnosis() == NULL);
  CHECK(!strcmp(rankwire_cause_name(RANKWIRE_NO_ANSWER), "no-answer"));
  CHECK(!strcmp(rankwire_cause_name(0), "ok") && !strcmp(rankwire_cause_name(-5), "unknown"));
  CHECK(strchr(rankwire_version(), '.'));
  bad_joins();
  run_ranks(NULL, 1, bad_calls);
  run_ranks(NULL, 1, forking);
  settings_and_selector();
  logging();
}
