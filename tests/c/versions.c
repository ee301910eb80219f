// What keeps a program working with another version of the library.
#include "check.h"

#if RANKWIRE_VERSION < RANKWIRE_VERSION_CODE(0, 1, 0)
#error "the version macros do not work in the preprocessor"
#endif

#define ENDS_AT(type, field, end) CHECK(offsetof(type, field) + sizeof((type *)0)->field == (end))

// These figures are those of version 0.1, and must never change.
static void layouts(void) {
  // The caller allocates these, and the library does not learn their size.
  CHECK(sizeof(rankwire_party) == 184 && sizeof(rankwire_link) == 372 && sizeof(rankwire_interface) == 232);
  CHECK(sizeof(rankwire_unique_id) == 128 && sizeof(rankwire_endpoint) == 96 && sizeof(rankwire_group_info) == 24);
  CHECK(sizeof(rankwire_payload) == 32 && sizeof(rankwire_proxy_reply) == 96 && sizeof(rankwire_transfer) == 56);
  CHECK(sizeof(rankwire_wakeup) == 8 && sizeof(rankwire_rank_range) == 8 && sizeof(rankwire_value) == 16);
  // These may grow, but only at their end.
  ENDS_AT(rankwire_socket_options, magic, 16);
  ENDS_AT(rankwire_handler, release, 32);
  ENDS_AT(rankwire_proxy_request, more, 56);
  ENDS_AT(rankwire_diagnosis, length, 496);
  ENDS_AT(rankwire_call, payload, 72);
  ENDS_AT(rankwire_release_info, release, 48);
}

static void a_later_header(void) {
  struct {
    rankwire_socket_options known;
    uint64_t added;
  } later = {{RANKWIRE_SOCKET_RAS, 0, 0}, 0};
  rankwire_listener *listener;
  OK(rankwire_listener_new_sized(sizeof later, NULL, NULL, &later.known, &listener));
  OK(rankwire_listener_close(listener));
  later.added = 1;
  INVALID(rankwire_listener_new_sized(sizeof later, NULL, NULL, &later.known, &listener), "does not have");
  INVALID(rankwire_listener_new_sized(8, NULL, NULL, &later.known, &listener), "the least is 16");
  FAILS(rankwire_listener_new_sized(SIZE_MAX, NULL, NULL, &later.known, &listener), RANKWIRE_LIMIT_EXCEEDED, "limit");
}

// A program that was built with the first header links to the functions, and not to the macros.
#undef rankwire_listener_new
#undef rankwire_listener_adopt
#undef rankwire_dial_endpoint
#undef rankwire_dial_address
#undef rankwire_proxy_start
#undef rankwire_proxy_new
#undef rankwire_client_call
#undef rankwire_client_icall
#undef rankwire_client_post

static int echo(void *context, void **state, const rankwire_call *call) {
  (void)context, (void)state;
  return rankwire_call_reply(call, &call->payload);
}

// On the heap and no longer than it was then, so that valgrind sees any read past it.
static void *first_layout(const void *value, size_t size) {
  return memcpy(malloc(size), value, size);
}

static void the_first_header(void) {
  const rankwire_socket_options keyed = {RANKWIRE_SOCKET_PROXY, 0, 0};
  const rankwire_handler echoing = {NULL, echo, NULL, NULL};
  const rankwire_proxy_request init = {0, RANKWIRE_OP_INIT, {"hi", 2, NULL, 0}, 0, 0};
  rankwire_socket_options *options = (rankwire_socket_options *)first_layout(&keyed, 16);
  rankwire_handler *handler = (rankwire_handler *)first_layout(&echoing, 32);
  rankwire_proxy_request *call = (rankwire_proxy_request *)first_layout(&init, 56);
  rankwire_listener *listener;
  rankwire_endpoint endpoint;
  rankwire_dial *dial;
  rankwire_socket *socket;
  rankwire_proxy *proxy;
  rankwire_client *client;
  rankwire_proxy_reply reply;
  rankwire_request *request;

  INVALID(rankwire_listener_adopt(NULL, -1, options, &listener), "not an open descriptor");
  FAILS(rankwire_dial_address(NULL, "127.0.0.1:7000", options, &dial), RANKWIRE_BAD_SETTING, "no key");
  OK(rankwire_proxy_new(handler, &proxy));
  OK(rankwire_proxy_free(proxy));

  OK(rankwire_listener_new(NULL, NULL, options, &listener));
  OK(rankwire_listener_get_endpoint(listener, &endpoint));
  OK(rankwire_dial_endpoint(NULL, &endpoint, options, &dial));
  OK(rankwire_dial_progress(dial, RANKWIRE_WAIT, &socket));
  OK(rankwire_dial_free(dial));
  // The proxy gets the listener together with the caller that it has answered already.
  OK(rankwire_proxy_start(handler, &proxy));
  OK(rankwire_proxy_serve_listener(proxy, listener));
  OK(rankwire_client_on_socket(socket, &client));
  OK(rankwire_client_post(client, call));
  OK(rankwire_client_icall(client, call, NULL, &request));
  OK(finish(request));
  OK(rankwire_client_call(client, call, &reply));
  CHECK(reply.bytes == 2 && !memcmp(reply.data, "hi", 2));
  OK(rankwire_client_free(client));
  OK(rankwire_proxy_free(proxy));
  free(reply.data), free(options), free(handler), free(call);
}

void test_versions(void) {
  int major, minor, patch;
  CHECK(sscanf(rankwire_version(), "%d.%d.%d", &major, &minor, &patch) == 3);
  CHECK(RANKWIRE_VERSION_CODE(major, minor, patch) == RANKWIRE_VERSION);
  layouts();
  a_later_header();
  the_first_header();
}
