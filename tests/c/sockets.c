// Typed sockets: blocking, polled, and in the caller's event loop.
#include "check.h"

#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { LARGE = 1 << 20 };

static const rankwire_socket_options KEYED = {RANKWIRE_SOCKET_NET_IB, RANKWIRE_HANDSHAKE_KEYED, 0};

// One thread drives both ends, and sleeps only in its own poll. It frees the dial.
static void pair_up(rankwire_listener *listener, rankwire_dial *dial, rankwire_socket *ends[2]) {
  ends[0] = ends[1] = NULL;
  while (!ends[0] || !ends[1]) {
    rankwire_wakeup wakeups[2];
    struct pollfd fds[2];
    unsigned timeout = -1;
    OK(rankwire_listener_get_wakeup(listener, &wakeups[0]));
    OK(rankwire_dial_get_wakeup(dial, &wakeups[1]));
    for (int i = 0; i < 2; i++) {
      fds[i].fd = ends[i] ? -1 : wakeups[i].fd, fds[i].events = POLLIN;
      if (!ends[i] && (unsigned)wakeups[i].timeout_ms < timeout) timeout = wakeups[i].timeout_ms;
    }
    poll(fds, 2, timeout);
    if (!ends[0]) OK(rankwire_listener_accept(listener, 0, &ends[0]));
    if (!ends[1]) OK(rankwire_dial_progress(dial, 0, &ends[1]));
  }
  OK(rankwire_dial_free(dial));
}

static void transfers(const char *encrypt) {
  rankwire_config *config = config_with("RANKWIRE_ENCRYPT", encrypt);
  rankwire_listener *listener;
  rankwire_endpoint endpoint;
  rankwire_dial *dial;
  rankwire_socket *ends[2];
  rankwire_link link;
  rankwire_party at;
  OK(rankwire_listener_new(config, NULL, &KEYED, &listener));
  OK(rankwire_listener_get_endpoint(listener, &endpoint));
  OK(rankwire_listener_get_address(listener, &at));
  OK(rankwire_dial_endpoint(config, &endpoint, &KEYED, &dial));
  pair_up(listener, dial, ends);
  OK(rankwire_listener_close(listener));
  OK(rankwire_config_free(config));
  OK(rankwire_socket_get_link(ends[1], &link));
  CHECK(strstr(at.address, "10.0.0.1:") && !strcmp(link.peer.address, at.address));
  CHECK(link.encrypted == atoi(encrypt));

  char *out = (char *)calloc(1, LARGE), *in = (char *)malloc(LARGE), word[5] = "";
  int done = 1, outcome = 9, fd = -1;
  out[LARGE - 1] = 'z';
  rankwire_transfer both[2] = {{ends[1], NULL, 0, 0, in, LARGE, 0}, {ends[0], out, 1000, 0, NULL, 0, 0}};
  while (both[0].received < 1000) OK(rankwire_socket_progress(both, 2, 10, &done));
  CHECK(!done && both[0].received == 1000 && both[1].sent == 1000);
  both[1].send_bytes = LARGE;
  OK(rankwire_socket_progress(both, 2, RANKWIRE_WAIT, &done));
  CHECK(done && both[0].received == LARGE && !memcmp(in, out, LARGE));
  both[1].sent = LARGE + 1;
  INVALID(rankwire_socket_progress(both, 2, 0, NULL), "past the end");
  both[1].socket = ends[1];
  INVALID(rankwire_socket_progress(both, 2, 0, NULL), "one socket");
  free(out), free(in);

  OK(rankwire_socket_try_recv(ends[0], word, 4, &outcome));
  CHECK(outcome == 0);
  OK(rankwire_socket_send(ends[1], "ping", 4));
  OK(rankwire_socket_send_recv(ends[0], "pong", 4, word, 4));
  CHECK(!strcmp(word, "ping"));
  OK(rankwire_socket_get_fd(ends[1], &fd));
  struct pollfd readable = {fd, POLLIN, 0};
  CHECK(poll(&readable, 1, -1) == 1);
  OK(rankwire_socket_try_recv(ends[1], word, 4, &outcome));
  CHECK(outcome == 1 && !strcmp(word, "pong"));

  if (link.encrypted) {
    INVALID(rankwire_socket_into_fd(ends[1], &fd), "encrypted");
  } else {
    OK(rankwire_socket_into_fd(ends[1], &fd));
    OK(rankwire_socket_adopt(NULL, fd, RANKWIRE_SOCKET_NET_IB, &ends[1]));
    CHECK(close(fd) == 0);
  }
  INVALID(rankwire_socket_shutdown(ends[1], 17), "17");
  OK(rankwire_socket_shutdown(ends[1], SHUT_WR));
  FAILS(rankwire_socket_recv(ends[0], word, 4), RANKWIRE_PEER_EXITED, "closed the connection");
  OK(rankwire_socket_try_recv(ends[0], word, 4, &outcome));
  CHECK(outcome == -1);
  OK(rankwire_socket_close(ends[0]));
  OK(rankwire_socket_close(ends[1]));
}

static void note_cause(void *cause, const rankwire_diagnosis *finding) {
  *(int *)cause = finding->cause;
}

static void nccl_dialect(void) {
  const rankwire_socket_options nccl = {RANKWIRE_SOCKET_RAS, RANKWIRE_HANDSHAKE_NCCL, 0xfeed000000001234};
  struct sockaddr_in address;
  socklen_t length = sizeof address;
  rankwire_listener *listener;
  rankwire_socket *accepted;
  int bound = socket(AF_INET, SOCK_STREAM, 0), finding = 0;
  memset(&address, 0, sizeof address);
  address.sin_family = AF_INET, address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  CHECK(!bind(bound, (struct sockaddr *)&address, length) && !getsockname(bound, (struct sockaddr *)&address, &length));
  OK(rankwire_listener_adopt(NULL, bound, &nccl, &listener));
  CHECK(close(bound) == 0);
  INVALID(rankwire_listener_adopt(NULL, bound, &nccl, &listener), "not an open descriptor");

  int stranger = socket(AF_INET, SOCK_STREAM, 0), caller = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!connect(stranger, (struct sockaddr *)&address, length) && write(stranger, "GET / HTTP/1.1\r\n", 16) == 16);
  while (!finding) {
    OK(rankwire_listener_accept(listener, 10, &accepted));
    OK(rankwire_listener_take_findings(listener, note_cause, &finding));
    CHECK(accepted == NULL);
  }
  CHECK(!connect(caller, (struct sockaddr *)&address, length));
  CHECK(write(caller, &nccl.magic, 8) == 8 && write(caller, &nccl.socket_type, 4) == 4);
  OK(rankwire_listener_accept(listener, RANKWIRE_WAIT, &accepted));
  close(stranger), close(caller);
  OK(rankwire_socket_close(accepted));
  OK(rankwire_listener_close(listener));
}

static void by_address(void) {
  rankwire_socket_options options = {RANKWIRE_SOCKET_BOOTSTRAP, RANKWIRE_HANDSHAKE_MAGIC, 0};
  rankwire_config *config = config_with("RANKWIRE_TIMEOUT", "0.5");
  rankwire_listener *listener;
  rankwire_dial *dial;
  rankwire_socket *ends[2];
  FAILS(rankwire_dial_address(NULL, "127.0.0.1:7000", &KEYED, &dial), RANKWIRE_BAD_SETTING, "RANKWIRE_JOB_KEY");
  FAILS(rankwire_dial_address(NULL, "127.0.0.1", &options, &dial), RANKWIRE_BAD_SETTING, "no port");

  // A dial that is only ever polled still ends, with its evidence.
  int status;
  OK(rankwire_dial_address(config, "127.0.0.1:7000", &options, &dial));
  while (!(status = rankwire_dial_progress(dial, 20, &ends[1]))) CHECK(ends[1] == NULL);
  const rankwire_diagnosis *why = rankwire_last_diagnosis();
  CHECK(status == RANKWIRE_REFUSED && why->os_error == ECONNREFUSED && why->attempts >= 1 && why->elapsed > 0.4);
  CHECK(!strcmp(why->peer.address, "127.0.0.1:7000") && why->peer.rank == -1);
  CHECK(rankwire_dial_diagnose(dial) == RANKWIRE_REFUSED);
  OK(rankwire_dial_free(dial));
  OK(rankwire_config_free(config));

  OK(rankwire_listener_new(NULL, "127.0.0.1:7000", &options, &listener));
  OK(rankwire_dial_address(NULL, "127.0.0.1:7000", &options, &dial));
  pair_up(listener, dial, ends);
  OK(rankwire_socket_close(ends[0]));
  OK(rankwire_socket_close(ends[1]));
  OK(rankwire_listener_close(listener));
  options.handshake = 3;
  INVALID(rankwire_listener_new(NULL, NULL, &options, &listener), "handshake is 3");
}

static void keep(void *pipe, rankwire_socket *socket, int rank) {
  CHECK(rank == 1 && write(((int *)pipe)[1], &socket, sizeof socket) == sizeof socket);
}

static void between_ranks(rankwire_group *group, int rank) {
  rankwire_socket *sockets[2];
  rankwire_request *request;
  int accepted[2];
  char word[3] = "";
  if (rank == 0) {
    CHECK(!pipe(accepted));
    OK(rankwire_accept_with(group, 100, keep, accepted));
    for (int i = 0; i < 2; i++) CHECK(read(accepted[0], &sockets[i], sizeof *sockets) == sizeof *sockets);
    OK(rankwire_accept_with(group, 100, NULL, NULL));
    close(accepted[0]), close(accepted[1]);
  } else {
    OK(rankwire_connect(group, 0, 100, &sockets[0]));
    OK(rankwire_iconnect(group, 0, 100, &sockets[1], &request));
    OK(finish(request));
  }
  for (int i = 0; i < 2; i++) OK(rankwire_socket_send(sockets[i], "hi", 2));
  for (int i = 0; i < 2; i++) {
    OK(rankwire_socket_recv(sockets[i], word, 2));
    CHECK(!strcmp(word, "hi"));
    OK(rankwire_socket_close(sockets[i]));
  }
}

// NCCL's order: every rank connects to the next and sends, and only then does any accept.
static void ring(rankwire_group *group, int rank) {
  rankwire_listener *listener;
  rankwire_endpoint endpoints[3];
  rankwire_dial *dial;
  rankwire_socket *next, *previous;
  int from = -1;
  OK(rankwire_listener_new(NULL, NULL, &KEYED, &listener));
  OK(rankwire_listener_get_endpoint(listener, &endpoints[rank]));
  OK(rankwire_allgather(group, endpoints, sizeof *endpoints));
  OK(rankwire_dial_endpoint(NULL, &endpoints[(rank + 1) % 3], &KEYED, &dial));
  OK(rankwire_dial_progress(dial, RANKWIRE_WAIT, &next));
  OK(rankwire_socket_send(next, &rank, sizeof rank));
  OK(rankwire_barrier(group));
  OK(rankwire_listener_accept(listener, RANKWIRE_WAIT, &previous));
  OK(rankwire_socket_recv(previous, &from, sizeof from));
  CHECK(from == (rank + 2) % 3);
  OK(rankwire_dial_free(dial));
  OK(rankwire_socket_close(next));
  OK(rankwire_socket_close(previous));
  OK(rankwire_listener_close(listener));
}

void test_encryption(void) {
  transfers("1");
}

void test_sockets(void) {
  transfers("0");
  nccl_dialect();
  by_address();
  run_ranks(NULL, 2, between_ranks);
  run_ranks(NULL, 3, ring);
}
