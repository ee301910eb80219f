// The proxy, with a handler in C.
#include "check.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { ECHO = RANKWIRE_OP_FIRST_CUSTOM, SLOW, HOLD, FREE_HELD, REFUSE, BROKEN };

struct books {
  int withdrawn, released, last_reason, put_off;
  rankwire_responder *held;
  rankwire_release *release;
};

static int on_call(void *context, void **state, const rankwire_call *call) {
  struct books *books = (struct books *)context;
  const rankwire_payload late = {"late", 5, NULL, 0};
  switch (call->op) {
    case RANKWIRE_OP_INIT: {
      const rankwire_payload peer = {&call->peer, sizeof call->peer, NULL, 0};
      CHECK(*state == NULL);
      *state = malloc(1);
      return rankwire_call_reply(call, &peer);
    }
    case ECHO:
      OK(rankwire_call_reply(call, &call->payload));
      INVALID(rankwire_call_fail(call, "twice"), "answered already");
      return 0;
    case SLOW: return call->polls < 3 ? RANKWIRE_AGAIN : 0;
    case HOLD: return rankwire_call_defer(call, &books->held);
    case FREE_HELD: return rankwire_responder_reply(books->held, &late);
    case REFUSE: return rankwire_call_fail(call, "no such device");
    default: return 42;
  }
}

static void on_withdraw(void *context, void *state, uint64_t id) {
  struct books *books = (struct books *)context;
  books->withdrawn++;
  CHECK(state && id);
  OK(rankwire_responder_fail(books->held, "too late"));
}

static int on_release(void *context, void *state, const rankwire_release_info *info) {
  struct books *books = (struct books *)context;
  free(state);
  CHECK(strlen(info->text) > 0 && (info->failure != NULL) == (info->reason == RANKWIRE_RELEASE_CLIENT_LOST));
  books->released++, books->last_reason = info->reason, books->release = info->release;
  return books->put_off ? RANKWIRE_LATER : 0;
}

static rankwire_proxy_request asking(uint64_t connection, uint32_t op) {
  rankwire_proxy_request request = {connection, op, {NULL, 0, NULL, 0}, 0, 0};
  return request;
}

static void every_kind_of_call(rankwire_client *client, uint64_t peer) {
  rankwire_proxy_reply reply;
  rankwire_request *request;
  rankwire_proxy_request call = asking(0, RANKWIRE_OP_INIT);
  OK(rankwire_client_call(client, &call, &reply));
  CHECK(reply.bytes == sizeof peer && *(uint64_t *)reply.data == peer);
  free(reply.data);
  const uint64_t connection = reply.connection;

  int ends[2], done = 1;
  char byte = 0;
  CHECK(!pipe(ends));
  const rankwire_payload with_fd = {"echo", 5, &ends[1], 1};
  call = asking(connection, ECHO), call.payload = with_fd;
  OK(rankwire_client_call(client, &call, &reply));
  CHECK(!strcmp((char *)reply.data, "echo") && reply.nfds == 1 && write(reply.fds[0], "x", 1) == 1);
  OK(rankwire_client_call(client, &call, NULL));
  free(reply.data), close(reply.fds[0]), close(ends[1]);
  INVALID(rankwire_client_call(client, &call, NULL), "not an open descriptor");
  // The end of the pipe shows that no copy of its writing end is left.
  CHECK(read(ends[0], &byte, 1) == 1 && byte == 'x' && read(ends[0], &byte, 1) == 0);
  close(ends[0]);

  call = asking(connection, HOLD), call.more = 1;
  OK(rankwire_client_icall(client, &call, &reply, &request));
  call = asking(connection, SLOW);
  OK(rankwire_client_call(client, &call, NULL));
  OK(rankwire_wait(request, 0, &done));
  CHECK(!done);
  call = asking(connection, FREE_HELD);
  OK(rankwire_client_post(client, &call));
  OK(finish(request));
  CHECK(!strcmp((char *)reply.data, "late"));
  free(reply.data);

  call = asking(connection, HOLD), call.limit_ms = 50;
  FAILS(rankwire_client_call(client, &call, NULL), RANKWIRE_PEER_STALLED, "no answer");
  call = asking(connection, REFUSE);
  FAILS(rankwire_client_call(client, &call, NULL), RANKWIRE_REMOTE_ERROR, "no such device");
  call = asking(connection, BROKEN);
  FAILS(rankwire_client_call(client, &call, NULL), RANKWIRE_REMOTE_ERROR, "returned 42");
  call = asking(connection, RANKWIRE_OP_CLOSE);
  OK(rankwire_client_call(client, &call, NULL));
  call = asking(connection, ECHO);
  CHECK(rankwire_client_call(client, &call, NULL) == RANKWIRE_INVALID_ARGUMENT);
}

static void in_a_group(rankwire_group *group, int rank) {
  struct books books = {0, 0, -1, 0, NULL, NULL};
  const rankwire_handler handler = {&books, on_call, on_withdraw, on_release};
  rankwire_proxy *proxy;
  rankwire_client *client;
  OK(rankwire_proxy_start(&handler, &proxy));
  OK(rankwire_proxy_serve_group(proxy, group));
  INVALID(rankwire_proxy_progress(proxy, 0, NULL), "its own thread");
  OK(rankwire_client_of_rank(group, 1 - rank, &client));
  every_kind_of_call(client, rank);
  OK(rankwire_barrier(group));
  OK(rankwire_client_free(client));
  OK(rankwire_proxy_stop(proxy, 30000));
  OK(rankwire_proxy_free(proxy));
  CHECK(books.withdrawn == 1 && books.released == 1 && books.last_reason == RANKWIRE_RELEASE_CLOSED);
}

// One turn of an event loop that holds both ends. Returns whether the request has ended.
static int turn(rankwire_proxy *proxy, rankwire_client *client, rankwire_request *request) {
  rankwire_wakeup wakeup;
  int fd, done, running = 0;
  OK(rankwire_proxy_get_wakeup(proxy, &wakeup));
  OK(rankwire_client_get_fd(client, &fd));
  struct pollfd fds[2] = {{wakeup.fd, POLLIN, 0}, {fd, POLLIN, 0}};
  poll(fds, 2, wakeup.timeout_ms);
  OK(rankwire_proxy_progress(proxy, 0, &running));
  OK(rankwire_wait(request, 0, &done));
  CHECK(running);
  return done;
}

static void driven_by_the_caller(void) {
  struct books books = {0, 0, -1, 1, NULL, NULL};
  const rankwire_handler handler = {&books, on_call, NULL, on_release};
  rankwire_proxy *proxy;
  rankwire_client *client;
  rankwire_socket *ends[2];
  int pair[2];
  CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
  for (int i = 0; i < 2; i++) {
    OK(rankwire_socket_adopt(NULL, pair[i], RANKWIRE_SOCKET_PROXY, &ends[i]));
    close(pair[i]);
  }
  OK(rankwire_proxy_new(&handler, &proxy));
  OK(rankwire_proxy_serve_socket(proxy, ends[0], 77));
  OK(rankwire_client_on_socket(ends[1], &client));
  INVALID(rankwire_socket_close(ends[0]), "freed");

  rankwire_proxy_reply reply;
  rankwire_request *request;
  rankwire_proxy_request call = asking(0, RANKWIRE_OP_INIT);
  OK(rankwire_client_icall(client, &call, &reply, &request));
  while (!turn(proxy, client, request)) continue;
  OK(finish(request));
  CHECK(*(uint64_t *)reply.data == 77);
  free(reply.data);

  // The close is answered only when the handler says that the release is over.
  call = asking(reply.connection, RANKWIRE_OP_CLOSE);
  OK(rankwire_client_icall(client, &call, NULL, &request));
  while (!books.released) CHECK(!turn(proxy, client, request));
  OK(rankwire_release_finish(books.release));
  while (!turn(proxy, client, request)) continue;
  OK(finish(request));
  OK(rankwire_client_free(client));
  OK(rankwire_proxy_free(proxy));
}

static void behind_a_listener(void) {
  struct books books = {0, 0, -1, 0, NULL, NULL};
  rankwire_handler handler = {&books, NULL, NULL, on_release};
  const rankwire_socket_options options = {RANKWIRE_SOCKET_PROXY, RANKWIRE_HANDSHAKE_KEYED, 0};
  rankwire_proxy *proxy;
  rankwire_listener *listener;
  rankwire_endpoint endpoint;
  rankwire_dial *dial;
  rankwire_socket *socket;
  rankwire_client *client;
  INVALID(rankwire_proxy_start(&handler, &proxy), "handler->call is NULL");
  INVALID(rankwire_call_fail(NULL, ""), "no handler");
  handler.call = on_call;
  OK(rankwire_proxy_start(&handler, &proxy));
  OK(rankwire_listener_new(NULL, NULL, &options, &listener));
  OK(rankwire_listener_get_endpoint(listener, &endpoint));
  OK(rankwire_proxy_serve_listener(proxy, listener));
  OK(rankwire_dial_endpoint(NULL, &endpoint, &options, &dial));
  OK(rankwire_dial_progress(dial, RANKWIRE_WAIT, &socket));
  OK(rankwire_dial_free(dial));
  OK(rankwire_client_on_socket(socket, &client));

  rankwire_proxy_request call = asking(0, RANKWIRE_OP_INIT);
  OK(rankwire_client_call(client, &call, NULL));
  // Under valgrind the thread may need longer than an abort waits for it.
  int status = rankwire_proxy_abort(proxy, "the GPU fell off the bus");
  CHECK(status == RANKWIRE_OK || status == RANKWIRE_PEER_STALLED);
  OK(rankwire_proxy_free(proxy));
  CHECK(books.released == 1 && books.last_reason == RANKWIRE_RELEASE_ABORTED);
  FAILS(rankwire_client_call(client, &call, NULL), RANKWIRE_ABORTED, "fell off");
  OK(rankwire_client_free(client));
}

void test_proxy(void) {
  run_ranks(NULL, 2, in_a_group);
  driven_by_the_caller();
  behind_a_listener();
}
