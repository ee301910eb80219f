// The C side of the benchmark: the same calls as rust.rs makes.
#include <rankwire.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

enum call { BARRIER, BROADCAST, ALLGATHER, ALLGATHERV, ALLTOALL, MESSAGE, SOCKET, PROXY, SPLIT, AMONG, SHRINK, GROW, INIT, SELECT };

struct state {
  int rank;
  rankwire_group *group;
  rankwire_socket *socket;
  rankwire_proxy *proxy;
  rankwire_client *client;
  uint64_t connection;
  sem_t accepted;
};

static void check(int status) {
  if (status) fprintf(stderr, "%s\n", rankwire_last_error()), exit(1);
}

static int silent(void *context, void **state, const rankwire_call *call) {
  return 0;
}

static void keep(void *context, rankwire_socket *socket, int rank) {
  struct state *it = context;
  it->socket = socket;
  sem_post(&it->accepted);
}

void bench_make_id(rankwire_unique_id *id) {
  check(rankwire_get_unique_id(NULL, id));
}

struct state *bench_open(const rankwire_unique_id *id, int rank) {
  struct state *it = calloc(1, sizeof *it);
  rankwire_proxy_reply reply;
  it->rank = rank;
  check(rankwire_init(NULL, id, rank, 2, &it->group));
  check(rankwire_proxy_start(&(rankwire_handler){.call = silent}, &it->proxy));
  check(rankwire_proxy_serve_group(it->proxy, it->group));
  check(rankwire_client_of_rank(it->group, 1, &it->client));
  check(rankwire_client_call(it->client, &(rankwire_proxy_request){.op = RANKWIRE_OP_INIT}, &reply));
  it->connection = reply.connection;
  if (rank == 1) {
    check(rankwire_connect(it->group, 0, RANKWIRE_SOCKET_NET_SOCKET, &it->socket));
  } else {
    sem_init(&it->accepted, 0, 0);
    check(rankwire_accept_with(it->group, RANKWIRE_SOCKET_NET_SOCKET, keep, it));
    sem_wait(&it->accepted);
  }
  return it;
}

#define EITHER(name, ...) \
  check(as_request ? rankwire_i##name(__VA_ARGS__, &request) : rankwire_##name(__VA_ARGS__))

void bench_run(struct state *it, enum call call, int as_request, int from, void *data, size_t bytes) {
  rankwire_group *group = it->group, *made = NULL;
  rankwire_request *request = NULL;
  rankwire_unique_id id;
  rankwire_interface best;
  size_t halves[2] = {bytes / 2, bytes / 2}, count;
  int sends = from == it->rank;
  if ((call == GROW || call == INIT) && it->rank == 0) bench_make_id(&id);

  switch (call) {
    case BARRIER: EITHER(barrier, group); break;
    case BROADCAST: EITHER(broadcast, group, from, data, bytes); break;
    case ALLGATHER: EITHER(allgather, group, data, bytes / 2); break;
    case ALLGATHERV: EITHER(allgatherv, group, data, halves); break;
    case ALLTOALL: EITHER(alltoall, group, data, data, bytes / 2); break;
    case MESSAGE:
      if (sends) EITHER(send, group, 1 - it->rank, 0, data, bytes);
      else if (as_request) check(rankwire_irecv(group, from, 0, data, bytes, &count, NULL, &request));
      else check(rankwire_recv(group, from, 0, data, bytes, &count));
      break;
    case SOCKET:
      check(sends ? rankwire_socket_send(it->socket, data, bytes) : rankwire_socket_recv(it->socket, data, bytes));
      break;
    case PROXY: {
      rankwire_proxy_request setup = {it->connection, RANKWIRE_OP_SETUP, {data, bytes}};
      rankwire_proxy_reply reply;
      if (it->rank == 0) check(rankwire_client_call(it->client, &setup, &reply));
      break;
    }
    case SPLIT: check(rankwire_split(group, 0, 0, &made)); break;
    case AMONG: check(rankwire_among(group, (int[]){1, 0}, 2, &made)); break;
    case SHRINK: check(rankwire_shrink(group, NULL, 0, &made)); break;
    case GROW: check(rankwire_grow(group, it->rank == 0 ? &id : NULL, 2, &made)); break;
    case INIT:
      check(rankwire_broadcast(group, 0, &id, sizeof id));
      check(rankwire_init(NULL, &id, it->rank, 2, &made));
      break;
    case SELECT: check(rankwire_select(NULL, NULL, &best, 1, &count)); break;
  }
  if (request) check(rankwire_wait(request, RANKWIRE_WAIT, NULL)), check(rankwire_request_free(request));
  if (made) check(rankwire_close(made));
}

void bench_close(struct state *it) {
  check(rankwire_client_free(it->client));
  check(rankwire_proxy_free(it->proxy));
  check(rankwire_socket_close(it->socket));
  check(rankwire_close(it->group));
  free(it);
}
