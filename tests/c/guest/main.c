// rankwire in a C program's process. The one argument names the test.
#include "../check.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

// Each load of the settings warns of this name.
static void ask_for_warnings(void) { CHECK(!setenv("RANKWIRE_KEY", "1", 1)); }

static void join_and_close(const rankwire_config *config) {
  rankwire_group *group;
  OK(rankwire_join(config, 0, 1, &group));
  OK(rankwire_barrier(group));
  OK(rankwire_close(group));
}

static void make_calls_that_warn(void) {
  ask_for_warnings();
  for (int i = 0; i < 200; i++) join_and_close(NULL);
}

static void full_pipe(void) {
  int ends[2];
  CHECK(!pipe(ends) && dup2(ends[1], 2) == 2 && !fcntl(2, F_SETFL, O_NONBLOCK));
  while (write(2, "x", 1) == 1) continue;
  CHECK(!fcntl(2, F_SETFL, 0));
  make_calls_that_warn();
}

static void closed_pipe(void) {
  int ends[2];
  signal(SIGPIPE, SIG_DFL);
  CHECK(!pipe(ends) && dup2(ends[1], 2) == 2 && !close(ends[0]));
  make_calls_that_warn();
}

static void never_return(void *context, int level, const char *message) {
  (void)context, (void)level, (void)message;
  for (;;) pause();
}

static void stuck_sink(void) {
  OK(rankwire_set_log_callback(never_return, NULL));
  make_calls_that_warn();
}

static void warning_then_kill(void) {
  rankwire_unique_id id;
  ask_for_warnings();
  OK(rankwire_get_unique_id(NULL, &id));
  raise(SIGKILL);
}

static void print_slowly(void *context, int level, const char *message) {
  (void)context, (void)level;
  poll(NULL, 0, 50);
  puts(message);
}

static void notes_then_exit(void) {
  CHECK(!setenv("RANKWIRE_LOG", "info", 1));
  OK(rankwire_set_log_callback(print_slowly, NULL));
  rankwire_group *groups[2];
  rankwire_request *joins[2];
  for (int rank = 0; rank < 2; rank++) OK(rankwire_ijoin(NULL, rank, 2, &groups[rank], &joins[rank]));
  for (int rank = 0; rank < 2; rank++) OK(rankwire_wait(joins[rank], RANKWIRE_WAIT, NULL));
}

static void ignore(void *context, int level, const char *message) {
  (void)context, (void)level, (void)message;
}

static rankwire_config *shared;

// Takes every lock that the process has only one of.
static void take_locks(void) {
  OK(rankwire_set_log_callback(ignore, NULL));
  OK(rankwire_config_set(shared, "RANKWIRE_LOG", "debug"));
  CHECK(!strcmp(rankwire_cause_name(RANKWIRE_ABORTED), "aborted"));
  rankwire_unique_id id;
  rankwire_group *group;
  OK(rankwire_get_unique_id(shared, &id));
  OK(rankwire_init(shared, &id, 0, 1, &group));
  OK(rankwire_close(group));
}

static void *take_locks_for_ever(void *unused) {
  for (;;) take_locks();
  return unused;
}

static void *accept_for_ever(void *listener) {
  rankwire_socket *socket;
  rankwire_listener_accept((rankwire_listener *)listener, RANKWIRE_WAIT, &socket);
  return NULL;
}

static void *make_a_handle(void *unused) {
  rankwire_cancel *cancel;
  OK(rankwire_cancel_new(&cancel));
  return unused;
}

static int is_child(void) {
  int status;
  pid_t child = fork();
  if (child == 0) alarm(30);
  if (child) CHECK(waitpid(child, &status, 0) == child && status == 0);
  return child == 0;
}

static void forks(void) {
  pthread_t thread;
  // Each of these children forks again while another thread makes its very first call.
  for (int spins = 0; spins < 200; spins++) {
    if (!is_child()) continue;
    CHECK(!pthread_create(&thread, NULL, make_a_handle, NULL));
    for (volatile int i = 0; i < spins * 300; i++) continue;
    if (is_child()) make_a_handle(NULL);
    _exit(0);
  }

  rankwire_listener *listener;
  rankwire_party party;
  rankwire_socket_options options = {RANKWIRE_SOCKET_RAS, 0, 0};
  OK(rankwire_config_new(&shared));
  OK(rankwire_listener_new(NULL, "127.0.0.1:0", &options, &listener));
  CHECK(!pthread_create(&thread, NULL, accept_for_ever, listener));
  for (int i = 0; i < 2; i++) CHECK(!pthread_create(&thread, NULL, take_locks_for_ever, NULL));
  for (int i = 0; i < 100; i++) {
    if (!is_child()) continue;
    take_locks();
    int status = rankwire_listener_get_address(listener, &party);
    CHECK(status == RANKWIRE_OK || strstr(rankwire_last_error(), "fork"));
    _exit(0);
  }
  _exit(0);
}

// To the library, a sleep between two polls is the same as a suspension.
static void polled_dial(void) {
  rankwire_dial *dial;
  rankwire_socket *socket;
  rankwire_socket_options options = {RANKWIRE_SOCKET_RAS, 0, 0};
  CHECK(!setenv("RANKWIRE_TIMEOUT", "2", 1) && !setenv("RANKWIRE_JOB_KEY", "k", 1));
  OK(rankwire_dial_address(NULL, "127.0.0.1:7000", &options, &dial));
  OK(rankwire_dial_progress(dial, 0, &socket));
  poll(NULL, 0, 2200);
  OK(rankwire_dial_progress(dial, 0, &socket));
  int status;
  while (!(status = rankwire_dial_progress(dial, 0, &socket))) poll(NULL, 0, 10);
  CHECK(status == RANKWIRE_REFUSED);
}

enum { LONG = 64 << 20 };
static char *long_text;

static int reply_at_length(void *context, void **state, const rankwire_call *call) {
  rankwire_payload payload = {long_text, call->op == RANKWIRE_OP_SETUP ? LONG : 0, NULL, 0};
  int status = rankwire_call_reply(call, &payload);
  (void)context, (void)state;
  return status == RANKWIRE_LIMIT_EXCEEDED ? rankwire_call_fail(call, rankwire_last_error()) : status;
}

static void no_memory(void) {
  rankwire_group *group;
  rankwire_proxy *proxy;
  rankwire_client *client;
  rankwire_config *config;
  rankwire_handler handler = {NULL, reply_at_length, NULL, NULL};
  rankwire_proxy_request call = {0, RANKWIRE_OP_INIT, {NULL, 0, NULL, 0}, 0, 0};
  CHECK((long_text = (char *)calloc(LONG + 1, 1)));
  OK(rankwire_config_new(&config));
  OK(rankwire_join(NULL, 0, 1, &group));
  OK(rankwire_proxy_start(&handler, &proxy));
  OK(rankwire_proxy_serve_group(proxy, group));
  OK(rankwire_client_of_rank(group, 0, &client));
  OK(rankwire_client_call(client, &call, NULL));

  // What is left is in pieces that are too short for a copy.
  struct rlimit limit = {512 << 20, 512 << 20};
  CHECK(!setrlimit(RLIMIT_AS, &limit));
  void *spare = malloc(8 << 20);
  while (malloc(1 << 20)) continue;
  free(spare);

  call.connection = RANKWIRE_LATEST_CONNECTION;
  call.op = RANKWIRE_OP_SETUP;
  FAILS(rankwire_client_call(client, &call, NULL), RANKWIRE_REMOTE_ERROR, "cannot allocate");
  call.payload.data = long_text;
  call.payload.bytes = LONG;
  FAILS(rankwire_client_call(client, &call, NULL), RANKWIRE_LIMIT_EXCEEDED, "cannot allocate");
  call.payload.fds = (const int *)long_text;
  call.payload.nfds = LONG / sizeof(int);
  FAILS(rankwire_client_post(client, &call), RANKWIRE_LIMIT_EXCEEDED, "descriptors");
  memset(long_text, 'x', LONG);
  FAILS(rankwire_config_set_name(config, long_text), RANKWIRE_LIMIT_EXCEEDED, "name");
  OK(rankwire_proxy_abort(proxy, long_text));
}

int main(int argc, char **argv) {
  const struct {
    const char *name;
    void (*run)(void);
  } tests[] = {
      {"full-pipe", full_pipe},
      {"closed-pipe", closed_pipe},
      {"stuck-sink", stuck_sink},
      {"warning-then-kill", warning_then_kill},
      {"notes-then-exit", notes_then_exit},
      {"forks", forks},
      {"polled-dial", polled_dial},
      {"no-memory", no_memory},
  };
  for (size_t i = 0; argc == 2 && i < sizeof tests / sizeof *tests; i++) {
    if (strcmp(argv[1], tests[i].name)) continue;
    tests[i].run();
    return 0;
  }
  return 2;
}
