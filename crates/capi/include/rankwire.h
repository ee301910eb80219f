// rankwire: the bootstrap under a collective library. Licensed under MIT or Apache-2.0.
// Generated from the Rust sources by crates/capi/header.
//
// Status    A function that returns int gives 0, or a rankwire_cause. rankwire_last_error and
//           rankwire_last_diagnosis then have the rest, on that thread. Outputs are written only on
//           success, unless a function says otherwise. A buffer's content is undefined after a failure.
// Handles   They are checked, not dereferenced: one that is NULL, freed or of another type gives
//           RANKWIRE_INVALID_ARGUMENT. Freeing or closing NULL does nothing.
// Pointers  Any other pointer is NULL or valid for its stated length. NULL gives
//           RANKWIRE_INVALID_ARGUMENT, unless the length is 0 or the function allows it. Text is UTF-8.
// Lists     A function with `capacity` and `count` writes what fits, and sets `*count` to the whole
//           length. Pass a capacity of 0 to learn it.
// Waiting   A call sleeps in the kernel, for at most RANKWIRE_TIMEOUT. Where there is a `timeout_ms`,
//           0 never blocks, running out of it is no failure, and RANKWIRE_WAIT waits to the end.
// Threads   Any thread may make any call, but no signal handler. A callback must return: no longjmp,
//           and no C++ exception.
// Structs   Start one that you fill in from zero, as `= {0}` and designated fields do. Later versions
//           may add fields at its end, whose default is zero. A built program is not affected.
// Fork      A child cannot use the groups, sockets and proxies that it inherits. It can make its own.

#ifndef RANKWIRE_H
#define RANKWIRE_H

#include <stddef.h>
#include <stdint.h>

// Why something failed. The names and numbers are stable.
typedef enum rankwire_cause {
  // It did not.
  RANKWIRE_OK = 0,
  // A setting cannot be understood.
  RANKWIRE_BAD_SETTING = 1,
  // The interface setting selects nothing usable.
  RANKWIRE_NO_INTERFACE = 2,
  // A host name has no address.
  RANKWIRE_NAME_UNRESOLVED = 3,
  // Another socket holds the port.
  RANKWIRE_PORT_IN_USE = 4,
  // Connections to our port end up somewhere else.
  RANKWIRE_PORT_HIJACKED = 5,
  // No local port is free.
  RANKWIRE_PORTS_EXHAUSTED = 6,
  // No file descriptor is free.
  RANKWIRE_FDS_EXHAUSTED = 7,
  // There is no route to the peer.
  RANKWIRE_NO_ROUTE = 8,
  // Nobody answers ARP or NDP for the peer's address.
  RANKWIRE_HOST_ABSENT = 9,
  // The peer's address answered with a reset.
  RANKWIRE_REFUSED = 10,
  // A firewall or router answered with an ICMP error.
  RANKWIRE_REJECTED = 11,
  // Nothing came back.
  RANKWIRE_NO_ANSWER = 12,
  // Small packets pass and large ones vanish.
  RANKWIRE_MTU_BLACK_HOLE = 13,
  // The peer's kernel went silent on an established link.
  RANKWIRE_LINK_LOST = 14,
  // The other end does not speak this protocol.
  RANKWIRE_NOT_A_PEER = 15,
  // The other end has another magic or key.
  RANKWIRE_WRONG_JOB = 16,
  // The two ends want different socket types.
  RANKWIRE_WRONG_TYPE = 17,
  // The two ends speak different wire versions.
  RANKWIRE_WRONG_VERSION = 18,
  // Some ranks never joined.
  RANKWIRE_MISSING_RANKS = 19,
  // Two processes claim one rank.
  RANKWIRE_DUPLICATE_RANK = 20,
  // Ranks disagree on the size of the job.
  RANKWIRE_SIZE_MISMATCH = 21,
  // Ranks disagree on a setting that must agree.
  RANKWIRE_SETTINGS_MISMATCH = 22,
  // Ranks made different collective calls.
  RANKWIRE_CALL_MISMATCH = 23,
  // A rank died, or left while it was still needed.
  RANKWIRE_PEER_EXITED = 24,
  // A rank is alive and did not make the call in time.
  RANKWIRE_PEER_STALLED = 25,
  // A rank aborted the group.
  RANKWIRE_ABORTED = 26,
  // The caller passed something that cannot be used.
  RANKWIRE_INVALID_ARGUMENT = 27,
  // A stated limit was passed.
  RANKWIRE_LIMIT_EXCEEDED = 28,
  // A proxy handler failed.
  RANKWIRE_REMOTE_ERROR = 29,
  // Any other error from the operating system.
  RANKWIRE_SYSTEM = 30,
  // Traffic does not use the interface that was named.
  RANKWIRE_ROUTE_MISMATCH = 31,
  // A listener's accept queue overflowed.
  RANKWIRE_BACKLOG_OVERFLOW = 32,
  // Something that is no part of the job connected.
  RANKWIRE_STRANGER = 33,
  // This process's cancel flag ended the wait.
  RANKWIRE_CANCELLED = 34,
} rankwire_cause;

// As the `peer` of a receive: whichever rank sends first.
#define RANKWIRE_ANYONE -1

// The color of a rank that takes part in a split and wants no group.
#define RANKWIRE_NO_COLOR -1

// Something failed, and no call could return that.
#define RANKWIRE_LOG_ERROR 1

// A long wait, or a fault that was worked around.
#define RANKWIRE_LOG_WARN 2

// Listeners, links and joins.
#define RANKWIRE_LOG_INFO 3

// Single attempts.
#define RANKWIRE_LOG_DEBUG 4

// Everything.
#define RANKWIRE_LOG_TRACE 5

// An operation: opens a logical connection. The named ones have NCCL's numbers. Init comes first
// and close last, and any other order is the handler's to judge.
#define RANKWIRE_OP_INIT 1

// An operation: sets up what several connections share.
#define RANKWIRE_OP_SHARED_INIT 2

// An operation: prepares one end of a transport.
#define RANKWIRE_OP_SETUP 3

// An operation: joins it to the other end.
#define RANKWIRE_OP_CONNECT 4

// An operation: ends a logical connection. The handler sees it as a release.
#define RANKWIRE_OP_CLOSE 6

// An operation: asks for a descriptor.
#define RANKWIRE_OP_GET_FD 9

// An operation: hands over a descriptor.
#define RANKWIRE_OP_QUERY_FD 10

// An operation: registers memory.
#define RANKWIRE_OP_REGISTER 11

// An operation: undoes that.
#define RANKWIRE_OP_DEREGISTER 12

// The first number for a library's own operations.
#define RANKWIRE_OP_FIRST_CUSTOM 64

// A connection: that of the client's latest init, for calls that do not wait for the init's reply.
#define RANKWIRE_LATEST_CONNECTION 18446744073709551615ull

// The most descriptors in one request or reply.
#define RANKWIRE_MAX_FDS 16

// From a handler's `call`: not done yet, so call again shortly, in the end every 20 ms.
// It is neither -1 nor an errno, which a handler may well return for a failure.
#define RANKWIRE_AGAIN 1000

// From a handler's `release`: it goes on until `rankwire_release_finish`.
#define RANKWIRE_LATER 1001

// A release's reason: the client closed the connection.
#define RANKWIRE_RELEASE_CLOSED 0

// A release's reason: its init failed or was withdrawn, so the client never had it.
#define RANKWIRE_RELEASE_INIT_FAILED 1

// A release's reason: the client left without closing it.
#define RANKWIRE_RELEASE_CLIENT_LEFT 2

// A release's reason: the client died, or its link broke.
#define RANKWIRE_RELEASE_CLIENT_LOST 3

// A release's reason: the proxy was stopped.
#define RANKWIRE_RELEASE_STOPPED 4

// A release's reason: the proxy was aborted.
#define RANKWIRE_RELEASE_ABORTED 5

// A socket type: finding ranks. The named types have NCCL's numbers, and a library may use others.
#define RANKWIRE_SOCKET_BOOTSTRAP 1

// A socket type: calls to a proxy.
#define RANKWIRE_SOCKET_PROXY 2

// A socket type: a TCP data plane.
#define RANKWIRE_SOCKET_NET_SOCKET 3

// A socket type: setting up an InfiniBand data plane.
#define RANKWIRE_SOCKET_NET_IB 4

// A socket type: health and status.
#define RANKWIRE_SOCKET_RAS 5

// A handshake in which both ends prove a key: an endpoint's, or RANKWIRE_JOB_KEY. With none set, a
// listener makes a random one, and is dialled by its endpoint.
#define RANKWIRE_HANDSHAKE_KEYED 0

// Our handshake with no secret: whoever knows the magic is admitted.
#define RANKWIRE_HANDSHAKE_MAGIC 1

// NCCL's bare 12-byte handshake, to talk to real NCCL sockets.
#define RANKWIRE_HANDSHAKE_NCCL 2

// The version of this header: its major number, which is also the SONAME's.
#define RANKWIRE_VERSION_MAJOR 0

// Its minor number.
#define RANKWIRE_VERSION_MINOR 1

// Its patch number.
#define RANKWIRE_VERSION_PATCH 0

// As a `timeout_ms`: wait until it is done, or fail with a diagnosis at RANKWIRE_TIMEOUT.
#define RANKWIRE_WAIT -1

// A flag that ends waits with RANKWIRE_CANCELLED for as long as it is set, like NCCL's abort flag.
// It harms nothing: clear it, and make the same call again.
typedef struct rankwire_cancel rankwire_cancel;

// One socket to a proxy, with any number of logical connections and of calls in flight. It has no
// thread: it makes progress while some caller starts, polls or waits.
typedef struct rankwire_client rankwire_client;

// Settings from code, which beat the environment and nccl.conf. A call copies what it needs, so a
// config may be changed or freed afterwards. NULL stands for an empty one.
typedef struct rankwire_config rankwire_config;

// A connection in the making. It races the addresses that it has, and retries, inside
// `rankwire_dial_progress`. After RANKWIRE_TIMEOUT it fails, with a diagnosis. Of the time between
// two calls, or of a suspension, at most a second counts.
typedef struct rankwire_dial rankwire_dial;

// Ranks that have found each other. Any thread may make any call. Collectives are matched in the
// order that each rank makes them, so threads that make them at once need a group each.
typedef struct rankwire_group rankwire_group;

// Takes sockets of one type. A thread of its own answers callers, so a dial to it succeeds before
// anyone accepts, as in NCCL. Nothing that a stranger does can fail or stall it.
typedef struct rankwire_listener rankwire_listener;

// Runs a handler for any number of clients, none of which can hold up another.
typedef struct rankwire_proxy rankwire_proxy;

// A release that a handler has put off.
typedef struct rankwire_release rankwire_release;

// A call in flight, which goes on whether or not anyone waits for it.
//
// A function whose name starts with `rankwire_i` starts the call of the same name without the
// `i`. Its buffers are used in place, and its outputs are written by the `rankwire_wait` that sees
// it end. Both must stay valid until then, or until the request is freed. Lists of ranks and sizes
// are copied.
typedef struct rankwire_request rankwire_request;

// Finishes a call later, from any thread.
typedef struct rankwire_responder rankwire_responder;

// A stream whose other end has passed the handshake. Calls on one socket take turns, so to send
// and receive at once, use one `rankwire_transfer` and not two threads.
typedef struct rankwire_socket rankwire_socket;

// A client of a key-value store with the semantics of PyTorch's. In the process that serves the
// store, it also keeps that going. Any thread may make any call, and one that waits holds up no
// other. A key is any C string. A wait that times out is RANKWIRE_PEER_STALLED, and names the keys.
typedef struct rankwire_store rankwire_store;

// The ranks from `first` to `last`, both included.
typedef struct rankwire_rank_range {
  // The lowest.
  int first;
  // The highest.
  int last;
} rankwire_rank_range;

// One end of a connection or of a failure. What is not known is -1 or "".
typedef struct rankwire_party {
  // Its rank in the group that it joined.
  int rank;
  // Its process id.
  int pid;
  // Its host's name, which is only a label.
  char host[80];
  // Such as "192.0.2.7:30080" or `"[2001:db8::7]:30080"`.
  char address[64];
  // The interface that its traffic uses.
  char interface[32];
} rankwire_party;

// A failure, or a finding that was worked around. A number that does not apply is -1, and such a
// text is "". Text from peers is escaped.
typedef struct rankwire_diagnosis {
  // One of `rankwire_cause`.
  int cause;
  // All of it, for people.
  const char *message;
  // What failed, in one line.
  const char *summary;
  // "setup", "listen", "dial", "handshake", "join", "call", "proxy" or "close".
  const char *phase;
  // The explanations that fit the evidence.
  const char *likely;
  // What to try next.
  const char *advice;
  // The observations, in words.
  const char *const *notes;
  // How many `notes` there are.
  size_t nnotes;
  // The ranks that are at fault, missing or out of reach, in ascending order.
  const struct rankwire_rank_range *ranks;
  // How many ranges `ranks` has.
  size_t nranges;
  // The end that saw it first-hand, which may be another rank.
  struct rankwire_party local;
  // The other end.
  struct rankwire_party peer;
  // The kernel's errno.
  int os_error;
  // The poll(2) events seen on the socket.
  int poll_events;
  // The type of the most telling ICMP or ICMPv6 error.
  int icmp_type;
  // Its code.
  int icmp_code;
  // The address that sent it.
  const char *icmp_sender;
  // How many times it was tried.
  int64_t attempts;
  // For how many seconds it was tried or waited for.
  double elapsed;
  // The length of a message that did not fit.
  int64_t length;
} rankwire_diagnosis;

// Where a rank stands in a group. Hosts are told apart by their network namespaces, never by their
// names, and are numbered in the order of their lowest ranks.
typedef struct rankwire_group_info {
  // This rank.
  int rank;
  // How many ranks there are.
  int nranks;
  // This rank's place among the ranks of its host.
  int local_rank;
  // How many ranks its host has.
  int local_nranks;
  // Its host's number.
  int host;
  // How many hosts there are.
  int nhosts;
} rankwire_group_info;

// A connection, as the kernel has it. A Unix socket has no addresses.
typedef struct rankwire_link {
  // This end.
  struct rankwire_party local;
  // The other end.
  struct rankwire_party peer;
  // 1 if it uses TLS.
  int encrypted;
} rankwire_link;

// Is shown one finding, which lasts until it returns.
typedef void (*rankwire_finding_callback)(void *context, const struct rankwire_diagnosis *finding);

// Where a job's root listens, and the job's key. It is good for one join. Whoever has it can join,
// so keep it out of logs.
typedef struct rankwire_unique_id {
  // Copy all of them: they are not text.
  char bytes[128];
} rankwire_unique_id;

// Takes one message, which may have several lines. It runs on a thread of the library's, one
// message at a time, and must call nothing in this library. If it falls 1 MiB behind, messages are
// counted and dropped.
typedef void (*rankwire_log_callback)(void *context, int level, const char *message);

// What a request or a reply carries. Whoever is given one copies what it keeps, descriptors too.
typedef struct rankwire_payload {
  // At most 64 MiB.
  const void *data;
  // Its length.
  size_t bytes;
  // Descriptors, which pass only between processes of one user, over a Unix socket.
  const int *fds;
  // How many there are.
  size_t nfds;
} rankwire_payload;

// One call to a proxy. It is copied when the call is made.
typedef struct rankwire_proxy_request {
  // The logical connection, from its init's reply. 0 for an init.
  uint64_t connection;
  // One of RANKWIRE_OP_, or the library's own.
  uint32_t op;
  // What the handler is given.
  struct rankwire_payload payload;
  // The call's time limit, or 0 for RANKWIRE_TIMEOUT.
  int limit_ms;
  // For `rankwire_client_icall`: 1 lets it wait here for the next call or wait, so that many
  // small calls share a system call.
  int more;
} rankwire_proxy_request;

// What a call that succeeded gives. Its memory and descriptors are the caller's.
typedef struct rankwire_proxy_reply {
  // The logical connection: a new one, if the call was an init.
  uint64_t connection;
  // The handler's bytes, to free(3). NULL if there are none.
  void *data;
  // Their length.
  size_t bytes;
  // The handler's descriptors, to close.
  int fds[RANKWIRE_MAX_FDS];
  // How many there are.
  size_t nfds;
} rankwire_proxy_reply;

// A call that a handler is working on. It lasts until the handler returns.
typedef struct rankwire_call {
  // What is asked for.
  uint32_t op;
  // How often the handler has returned RANKWIRE_AGAIN for it.
  uint32_t polls;
  // Tells this call from all others of the proxy.
  uint64_t id;
  // The logical connection.
  uint64_t connection;
  // Who is calling. In a group, it is the rank that the caller joined as.
  uint64_t peer;
  // 1 if descriptors can pass to and from it.
  int passes_fds;
  // What the caller sent.
  struct rankwire_payload payload;
} rankwire_call;

// The end of a logical connection. It lasts until the handler returns.
typedef struct rankwire_release_info {
  // One of RANKWIRE_RELEASE_.
  int reason;
  // The reason in words.
  const char *text;
  // For RANKWIRE_RELEASE_CLIENT_LOST, how. Otherwise NULL.
  const struct rankwire_diagnosis *failure;
  // The logical connection.
  uint64_t connection;
  // Whose it was.
  uint64_t peer;
  // The handle to keep, if the handler returns RANKWIRE_LATER.
  struct rankwire_release *release;
} rankwire_release_info;

// Does a proxy's work. Its functions run one at a time, on the thread that drives the proxy. They
// must not block, nor drive, stop, abort or free that proxy.
typedef struct rankwire_handler {
  // The first argument of each function.
  void *context;
  // Handles a call. `*state` is the handler's own for that logical connection, and is NULL before
  // its init. Answer with one of the `rankwire_call_` functions, and return its status; 0 with no
  // answer is an empty reply. Or return RANKWIRE_AGAIN. Any other value fails the call.
  int (*call)(void *context, void **state, const struct rankwire_call *call);
  // May be NULL. Learns that the caller has given up the unfinished call with this `id`.
  void (*withdraw)(void *context, void *state, uint64_t id);
  // May be NULL. Ends a connection, exactly once for each init that `call` has seen, even one
  // that failed. Return 0, or RANKWIRE_LATER: the client's close and the proxy's stop then wait.
  int (*release)(void *context, void *state, const struct rankwire_release_info *info);
} rankwire_handler;

// For an event loop: call the object's progress function with a timeout of 0 when `fd` is
// readable or `timeout_ms` has passed, and then ask again.
typedef struct rankwire_wakeup {
  // It stays the library's, and the same for the object's life.
  int fd;
  // As poll(2) takes it: -1 is never.
  int timeout_ms;
} rankwire_wakeup;

// An interface of this host, as the selector judged it.
typedef struct rankwire_interface {
  // 1 if it can be used, and 0 if it was passed over.
  int selected;
  // If selected, its index, which is also the zone of a link-local address.
  unsigned int index;
  // Its name.
  char name[32];
  // If selected, its best address, as inet_pton(3) reads it.
  char address[48];
  // If selected, its best address of the other family, or "".
  char alternate[48];
  // If passed over, why.
  char reason[96];
} rankwire_interface;

// Is given a socket to keep, and the rank that opened it, by the number that it joined as. It runs
// on any thread while the group's sockets wait, so it must return quickly, and call no group.
typedef void (*rankwire_accept_callback)(void *context, struct rankwire_socket *socket, int rank);

// A listener's addresses and key. It leaves 32 bytes of a 128-byte handle free.
typedef struct rankwire_endpoint {
  // Copy all of them: they are not text.
  char bytes[96];
} rankwire_endpoint;

// What both ends of a socket must agree on. Zero is the default of every field.
typedef struct rankwire_socket_options {
  // What the connection is for.
  uint32_t socket_type;
  // One of RANKWIRE_HANDSHAKE_.
  int handshake;
  // The number that the handshake starts with. 0 is NCCL_SOCKET_MAGIC, or else the handshake's own.
  uint64_t magic;
} rankwire_socket_options;

// A send, a receive or one of each on a socket, and how far they have come.
typedef struct rankwire_transfer {
  // A list of transfers may name it only once.
  struct rankwire_socket *socket;
  // What to send.
  const void *send;
  // Its length, which may be 0.
  size_t send_bytes;
  // How many bytes have gone. Start it at 0.
  size_t sent;
  // What to fill.
  void *recv;
  // Its length, which may be 0.
  size_t recv_bytes;
  // How many bytes have come. Start it at 0.
  size_t received;
} rankwire_transfer;

// A value from a store.
typedef struct rankwire_value {
  // The caller's, to free(3). NULL if it is empty. No NUL is added.
  void *data;
  // Its length.
  size_t bytes;
} rankwire_value;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a config that leaves everything to the environment.
int rankwire_config_new(struct rankwire_config **config);

// Sets a setting by the name of its variable, such as "RANKWIRE_TIMEOUT" or "NCCL_SOCKET_IFNAME".
// "" unsets it. A wrong name or value is RANKWIRE_BAD_SETTING at once.
int rankwire_config_set(struct rankwire_config *config, const char *name, const char *value);

// Names the join, to keep it apart from others that overlap with it at the same address.
int rankwire_config_set_name(struct rankwire_config *config, const char *name);

// Says that all ranks are on this host, whatever a launcher around them says.
int rankwire_config_set_one_host(struct rankwire_config *config);

// Puts every wait of what is made with this config under `cancel`.
int rankwire_config_set_cancel(struct rankwire_config *config, const struct rankwire_cancel *cancel);

// Makes the join fail with RANKWIRE_SETTINGS_MISMATCH unless every rank gives `name` this `value`.
// A NULL value stands for that of the variable `name`, in the environment or nccl.conf.
int rankwire_config_must_agree(struct rankwire_config *config, const char *name, const char *value);

// Frees a config.
int rankwire_config_free(struct rankwire_config *config);

// Makes a flag that is clear.
int rankwire_cancel_new(struct rankwire_cancel **cancel);

// Sets the flag, and wakes whoever waits under it. Any thread may, but no signal handler.
int rankwire_cancel_set(struct rankwire_cancel *cancel);

// Clears the flag.
int rankwire_cancel_clear(struct rankwire_cancel *cancel);

// Frees the handle. What was made under the flag keeps it as it is.
int rankwire_cancel_free(struct rankwire_cancel *cancel);

// This thread's last failure, in full, over several lines; "" if it has had none. The text lasts
// until the thread's next failure.
const char *rankwire_last_error(void);

// This thread's last failure as data, or NULL if it has had none. It lasts until the thread's
// next failure.
const struct rankwire_diagnosis *rankwire_last_diagnosis(void);

// The name of a status, such as "no-answer": "ok" for 0, and "unknown" for what is no cause.
const char *rankwire_cause_name(int status);

// Tells this rank's place in the group.
int rankwire_get_info(const struct rankwire_group *group, struct rankwire_group_info *info);

// Tells the number of `rank`'s host, and who that rank is. Either output may be NULL.
// `party->rank` is the rank that it joined as, by which errors name it.
int rankwire_get_rank(const struct rankwire_group *group, int rank, int *host, struct rankwire_party *party);

// Lists the ranks of a host, in ascending order.
int rankwire_get_host_ranks(const struct rankwire_group *group,
                            int host,
                            int *ranks,
                            size_t capacity,
                            size_t *count);

// Lists this rank's connections, for all groups of its join.
int rankwire_get_links(const struct rankwire_group *group,
                       struct rankwire_link *links,
                       size_t capacity,
                       size_t *count);

// Shows `callback` each thing that this rank has found wrong and worked around.
int rankwire_get_findings(const struct rankwire_group *group,
                          rankwire_finding_callback callback,
                          void *context);

// Returns the group's first failure, or 0. It never sleeps, so a rank that computes can ask.
int rankwire_check(struct rankwire_group *group);

// Fails the group on every rank, with RANKWIRE_ABORTED and `reason`, which may be NULL. Calls in
// flight here end at once. The group must still be closed.
int rankwire_abort(struct rankwire_group *group, const char *reason);

// Like `rankwire_abort`, but every rank gets this thread's last failure, with its cause and evidence.
// It is for a call that has failed only here, such as one on a socket. A cause that leaves a group
// usable becomes RANKWIRE_ABORTED: RANKWIRE_INVALID_ARGUMENT, RANKWIRE_LIMIT_EXCEEDED,
// RANKWIRE_REMOTE_ERROR and RANKWIRE_CANCELLED.
int rankwire_fail(struct rankwire_group *group);

// Leaves the group, and frees the handle whatever the status. What this rank has sent is still
// delivered: the last group of a join waits for that. Other threads may be in calls on the group,
// or be about to make them: those calls fail.
int rankwire_close(struct rankwire_group *group);

// Returns once every rank has called it.
int rankwire_barrier(struct rankwire_group *group);

// Copies `root`'s `data` to every rank. The root may return before the others have called.
int rankwire_broadcast(struct rankwire_group *group, int root, void *data, size_t bytes);

// `all` has a block for each rank. Each rank fills its own, and gets the others.
int rankwire_allgather(struct rankwire_group *group, void *all, size_t bytes_per_rank);

// An allgather whose blocks have these `sizes`, one for each rank, which every rank passes alike.
int rankwire_allgatherv(struct rankwire_group *group, void *all, const size_t *sizes);

// Block j of `send` goes to rank j, and block j of `recv` comes from rank j. They may be the same
// buffer, which saves a copy.
int rankwire_alltoall(struct rankwire_group *group, const void *send, void *recv, size_t bytes_per_rank);

// Starts `rankwire_barrier`.
int rankwire_ibarrier(struct rankwire_group *group, struct rankwire_request **request);

// Starts `rankwire_broadcast`.
int rankwire_ibroadcast(struct rankwire_group *group,
                        int root,
                        void *data,
                        size_t bytes,
                        struct rankwire_request **request);

// Starts `rankwire_allgather`.
int rankwire_iallgather(struct rankwire_group *group,
                        void *all,
                        size_t bytes_per_rank,
                        struct rankwire_request **request);

// Starts `rankwire_allgatherv`.
int rankwire_iallgatherv(struct rankwire_group *group,
                         void *all,
                         const size_t *sizes,
                         struct rankwire_request **request);

// Starts `rankwire_alltoall`.
int rankwire_ialltoall(struct rankwire_group *group,
                       const void *send,
                       void *recv,
                       size_t bytes_per_rank,
                       struct rankwire_request **request);

// Starts a root in this process, which need not be a rank, and must live until every rank has
// joined. With RANKWIRE_ROOT or NCCL_COMM_ID set it starts nothing and gives the same id in every
// process, and rank 0's `rankwire_init` starts the root.
int rankwire_get_unique_id(const struct rankwire_config *config, struct rankwire_unique_id *id);

// Joins the job that `id` names. It returns once all `nranks` have come.
int rankwire_init(const struct rankwire_config *config,
                  const struct rankwire_unique_id *id,
                  int rank,
                  int nranks,
                  struct rankwire_group **group);

// Joins at the root in the settings or the launcher's variables, or else on this host alone.
int rankwire_join(const struct rankwire_config *config, int rank, int nranks, struct rankwire_group **group);

// Like `rankwire_join`, with the rank and size that torchrun, srun or an MPI launcher gave.
int rankwire_join_from_launcher(const struct rankwire_config *config, struct rankwire_group **group);

// Starts `rankwire_init`.
int rankwire_iinit(const struct rankwire_config *config,
                   const struct rankwire_unique_id *id,
                   int rank,
                   int nranks,
                   struct rankwire_group **group,
                   struct rankwire_request **request);

// Starts `rankwire_join`.
int rankwire_ijoin(const struct rankwire_config *config,
                   int rank,
                   int nranks,
                   struct rankwire_group **group,
                   struct rankwire_request **request);

// Starts `rankwire_join_from_launcher`.
int rankwire_ijoin_from_launcher(const struct rankwire_config *config,
                                 struct rankwire_group **group,
                                 struct rankwire_request **request);

// Sends a message to `peer`, which may be this rank. It returns once the message is buffered.
// Every int is a tag, and messages from one rank with one tag arrive in order.
int rankwire_send(struct rankwire_group *group, int peer, int tag, const void *data, size_t bytes);

// Receives the next message with `tag` from `peer`, or RANKWIRE_ANYONE, and sets `*received` (if
// not NULL) to its length. A message longer than `capacity` is RANKWIRE_INVALID_ARGUMENT:
// `*received` is set all the same, and the message can still be received.
int rankwire_recv(struct rankwire_group *group,
                  int peer,
                  int tag,
                  void *data,
                  size_t capacity,
                  size_t *received);

// Like `rankwire_recv`, and on success sets `*from` (if not NULL) to the sender.
int rankwire_recv_from(struct rankwire_group *group,
                       int peer,
                       int tag,
                       void *data,
                       size_t capacity,
                       size_t *received,
                       int *from);

// Starts `rankwire_send`.
int rankwire_isend(struct rankwire_group *group,
                   int peer,
                   int tag,
                   const void *data,
                   size_t bytes,
                   struct rankwire_request **request);

// Starts `rankwire_recv_from`.
int rankwire_irecv(struct rankwire_group *group,
                   int peer,
                   int tag,
                   void *data,
                   size_t capacity,
                   size_t *received,
                   int *from,
                   struct rankwire_request **request);

// Makes a group of the ranks that pass the same `color`, ordered by `key` and then by rank. Every
// rank calls it, and one that passes RANKWIRE_NO_COLOR gets NULL. The new group shares this one's
// connections, has its own tags and order of collectives, and may outlive this one.
int rankwire_split(struct rankwire_group *group, int color, int key, struct rankwire_group **subgroup);

// Gives the group of these `ranks`, in this order, for collectives over a list. Only they call it,
// and it sends nothing. Close it like any other.
int rankwire_among(struct rankwire_group *group,
                   const int *ranks,
                   size_t count,
                   struct rankwire_group **subgroup);

// Gives the group of this host's ranks, as `rankwire_among` would.
int rankwire_on_this_host(struct rankwire_group *group, struct rankwire_group **subgroup);

// Makes a group without the `excluded` ranks. Those that stay all pass the same list, and only
// they call it. It works on a group that has failed, whichever ranks have died.
int rankwire_shrink(struct rankwire_group *group,
                    const int *excluded,
                    size_t count,
                    struct rankwire_group **smaller);

// Makes a group of `nranks`, in which these ranks keep their numbers. Each calls it: one or more
// with a new `id`, and the rest with NULL. The new ranks call `rankwire_init` with that id.
int rankwire_grow(struct rankwire_group *group,
                  const struct rankwire_unique_id *id,
                  int nranks,
                  struct rankwire_group **larger);

// Starts `rankwire_split`.
int rankwire_isplit(struct rankwire_group *group,
                    int color,
                    int key,
                    struct rankwire_group **subgroup,
                    struct rankwire_request **request);

// Starts `rankwire_shrink`.
int rankwire_ishrink(struct rankwire_group *group,
                     const int *excluded,
                     size_t count,
                     struct rankwire_group **smaller,
                     struct rankwire_request **request);

// Starts `rankwire_grow`. It has two steps, and the second starts in a `rankwire_wait`.
int rankwire_igrow(struct rankwire_group *group,
                   const struct rankwire_unique_id *id,
                   int nranks,
                   struct rankwire_group **larger,
                   struct rankwire_request **request);

// Sends the process's log to `callback`, or with NULL to stderr. The setting RANKWIRE_LOG says
// what is logged. Once this returns, the old callback is not running and will not run again.
int rankwire_set_log_callback(rankwire_log_callback callback, void *context);

// Gives a client for `rank`'s proxy. It dials on first use, over a Unix socket on the same host.
// Clients for one rank share a socket, which the group keeps.
int rankwire_client_of_rank(struct rankwire_group *group, int rank, struct rankwire_client **client);

// Makes a client on a socket to a proxy. It takes the socket, whose handle is freed.
int rankwire_client_on_socket(struct rankwire_socket *socket, struct rankwire_client **client);

// Makes a call, and waits for its answer. With a NULL `reply`, the answer's content is dropped.
int rankwire_client_call(struct rankwire_client *client,
                         const struct rankwire_proxy_request *call,
                         struct rankwire_proxy_reply *reply);

// What the macro `rankwire_client_call` calls, with `sizeof *call`.
int rankwire_client_call_sized(size_t size,
                               struct rankwire_client *client,
                               const struct rankwire_proxy_request *call,
                               struct rankwire_proxy_reply *reply);

// Starts `rankwire_client_call`. Answers come in any order.
int rankwire_client_icall(struct rankwire_client *client,
                          const struct rankwire_proxy_request *call,
                          struct rankwire_proxy_reply *reply,
                          struct rankwire_request **request);

// What the macro `rankwire_client_icall` calls, with `sizeof *call`.
int rankwire_client_icall_sized(size_t size,
                                struct rankwire_client *client,
                                const struct rankwire_proxy_request *call,
                                struct rankwire_proxy_reply *reply,
                                struct rankwire_request **request);

// Sends a call that gets no answer. The handler sees it before any later call of this client.
int rankwire_client_post(struct rankwire_client *client, const struct rankwire_proxy_request *call);

// What the macro `rankwire_client_post` calls, with `sizeof *call`.
int rankwire_client_post_sized(size_t size,
                               struct rankwire_client *client,
                               const struct rankwire_proxy_request *call);

// Tells a descriptor for an event loop, which stays the library's. Once the client has connected,
// it is readable whenever polling a call may get further.
int rankwire_client_get_fd(const struct rankwire_client *client, int *fd);

// Frees a client. Once its socket has no other user, the proxy releases what is still open.
int rankwire_client_free(struct rankwire_client *client);

// Inside a handler: answers `call` with a copy of `payload`.
int rankwire_call_reply(const struct rankwire_call *call, const struct rankwire_payload *payload);

// Inside a handler: fails `call`. Its caller gets RANKWIRE_REMOTE_ERROR, with `reason`.
int rankwire_call_fail(const struct rankwire_call *call, const char *reason);

// Inside a handler: leaves `call` to a responder, which must be used once, even if the call is
// withdrawn or the proxy has gone.
int rankwire_call_defer(const struct rankwire_call *call, struct rankwire_responder **responder);

// Answers the call with a copy of `payload`, and on success frees the responder.
int rankwire_responder_reply(struct rankwire_responder *responder, const struct rankwire_payload *payload);

// Fails the call with RANKWIRE_REMOTE_ERROR and `reason`, and frees the responder.
int rankwire_responder_fail(struct rankwire_responder *responder, const char *reason);

// Ends a release that was put off, from any thread, and frees its handle.
int rankwire_release_finish(struct rankwire_release *release);

// Makes a proxy that runs on a thread of its own. It has no client until it is told whom to serve.
int rankwire_proxy_start(const struct rankwire_handler *handler, struct rankwire_proxy **proxy);

// What the macro `rankwire_proxy_start` calls, with `sizeof *handler`.
int rankwire_proxy_start_sized(size_t size,
                               const struct rankwire_handler *handler,
                               struct rankwire_proxy **proxy);

// Makes a proxy that runs only inside `rankwire_proxy_progress`.
int rankwire_proxy_new(const struct rankwire_handler *handler, struct rankwire_proxy **proxy);

// What the macro `rankwire_proxy_new` calls, with `sizeof *handler`.
int rankwire_proxy_new_sized(size_t size,
                             const struct rankwire_handler *handler,
                             struct rankwire_proxy **proxy);

// Makes it this rank's proxy, for `group` and every other group of its join. To change proxies,
// first call `rankwire_accept_with` with RANKWIRE_SOCKET_PROXY and a NULL callback.
int rankwire_proxy_serve_group(struct rankwire_proxy *proxy, struct rankwire_group *group);

// Serves whoever `listener` admits. The proxy takes the listener, whose handle is freed.
int rankwire_proxy_serve_listener(struct rankwire_proxy *proxy, struct rankwire_listener *listener);

// Serves the client on `socket`, whom the handler sees as `peer`. The proxy takes the socket,
// whose handle is freed.
int rankwire_proxy_serve_socket(struct rankwire_proxy *proxy, struct rankwire_socket *socket, uint64_t peer);

// Sleeps until there is work or `timeout_ms` has passed, and does one round of it. `*running` (if
// not NULL) says whether the proxy goes on. RANKWIRE_WAIT has no time limit here.
int rankwire_proxy_progress(struct rankwire_proxy *proxy, int timeout_ms, int *running);

// Tells an event loop when to call `rankwire_proxy_progress`.
int rankwire_proxy_get_wakeup(struct rankwire_proxy *proxy, struct rankwire_wakeup *wakeup);

// Finishes what is in flight, releases every connection, and ends. If that takes longer than
// `limit_ms`, it aborts and fails.
int rankwire_proxy_stop(struct rankwire_proxy *proxy, int limit_ms);

// Releases every connection and ends, with no wait for any peer. Calls in flight fail with
// RANKWIRE_ABORTED and `reason`, which may be NULL. A proxy with its own thread is waited for no
// longer than 100 ms: if its handler is still blocked, the status is RANKWIRE_PEER_STALLED.
int rankwire_proxy_abort(struct rankwire_proxy *proxy, const char *reason);

// Aborts the proxy unless it has ended, waits for its handler to return, and frees it. The
// handler is not called after that.
int rankwire_proxy_free(struct rankwire_proxy *proxy);

// Waits for a request for up to `timeout_ms`, and sets `*done` (if not NULL) to whether it has
// ended. The status is the call's own, as often as it is asked for. After RANKWIRE_CANCELLED the
// call is still in flight.
int rankwire_wait(struct rankwire_request *request, int timeout_ms, int *done);

// Frees a request, whose buffers are then the caller's again. If it is still in flight, a receive
// is withdrawn and leaves its message for the next one, a join or a proxy call is given up, and a
// send or a collective counts as made and finishes unseen, on a copy of its buffer. If there is no
// room for that, this waits for the call to end.
int rankwire_request_free(struct rankwire_request *request);

// Lists this host's interfaces: the selected ones, best first, and then the rest. They are judged
// as for a job whose root is `peer`, an address or a name, or with NULL as the settings say. It
// fails with RANKWIRE_NO_INTERFACE if none is selected, so the first is always one to use.
int rankwire_select(const struct rankwire_config *config,
                    const char *peer,
                    struct rankwire_interface *interfaces,
                    size_t capacity,
                    size_t *count);

// Opens a new socket to `rank`, which takes it in `rankwire_accept_with`. On one host it is a Unix
// socket. A dial that fails is diagnosed with that rank's help.
int rankwire_connect(struct rankwire_group *group,
                     int rank,
                     uint32_t socket_type,
                     struct rankwire_socket **socket);

// Starts `rankwire_connect`.
int rankwire_iconnect(struct rankwire_group *group,
                      int rank,
                      uint32_t socket_type,
                      struct rankwire_socket **socket,
                      struct rankwire_request **request);

// Gives `callback` every socket of this type that a rank opens to this one, starting with those
// that have come already. With a NULL callback, later ones wait for the next callback.
int rankwire_accept_with(struct rankwire_group *group,
                         uint32_t socket_type,
                         rankwire_accept_callback callback,
                         void *context);

// Makes a socket of a copy of `fd`, a connected TCP or Unix stream, with no handshake. Under
// RANKWIRE_ENCRYPT, TCP is refused.
int rankwire_socket_adopt(const struct rankwire_config *config,
                          int fd,
                          uint32_t socket_type,
                          struct rankwire_socket **socket);

// Tells the addresses and the interface that a socket really uses.
int rankwire_socket_get_link(const struct rankwire_socket *socket, struct rankwire_link *link);

// Tells the socket's descriptor, to poll. It stays the library's. Poll only after a progress call
// has stopped short, since TLS may hold bytes that the descriptor does not show.
int rankwire_socket_get_fd(const struct rankwire_socket *socket, int *fd);

// Frees the handle, and gives the caller the descriptor. An encrypted socket is refused, and stays.
int rankwire_socket_into_fd(struct rankwire_socket *socket, int *fd);

// Shuts down one direction or both. `how` is SHUT_RD, SHUT_WR or SHUT_RDWR.
int rankwire_socket_shutdown(struct rankwire_socket *socket, int how);

// Closes a socket. A call that another thread is in goes on to its end: the cancel flag ends that.
int rankwire_socket_close(struct rankwire_socket *socket);

// Makes a dial to the listener that gave `endpoint`.
int rankwire_dial_endpoint(const struct rankwire_config *config,
                           const struct rankwire_endpoint *endpoint,
                           const struct rankwire_socket_options *options,
                           struct rankwire_dial **dial);

// What the macro `rankwire_dial_endpoint` calls, with `sizeof *options`.
int rankwire_dial_endpoint_sized(size_t size,
                                 const struct rankwire_config *config,
                                 const struct rankwire_endpoint *endpoint,
                                 const struct rankwire_socket_options *options,
                                 struct rankwire_dial **dial);

// Makes a dial to `address`, such as "192.0.2.7:29500" or "node0:29500".
int rankwire_dial_address(const struct rankwire_config *config,
                          const char *address,
                          const struct rankwire_socket_options *options,
                          struct rankwire_dial **dial);

// What the macro `rankwire_dial_address` calls, with `sizeof *options`.
int rankwire_dial_address_sized(size_t size,
                                const struct rankwire_config *config,
                                const char *address,
                                const struct rankwire_socket_options *options,
                                struct rankwire_dial **dial);

// Goes on for up to `timeout_ms`, and gives the socket, or NULL if it has not connected yet. The
// dial must be freed either way.
int rankwire_dial_progress(struct rankwire_dial *dial, int timeout_ms, struct rankwire_socket **socket);

// Returns why the dial has not connected so far, as a failure. The dial goes on.
int rankwire_dial_diagnose(const struct rankwire_dial *dial);

// Tells an event loop when to call `rankwire_dial_progress`.
int rankwire_dial_get_wakeup(struct rankwire_dial *dial, struct rankwire_wakeup *wakeup);

// Frees a dial, and gives it up if it has not connected.
int rankwire_dial_free(struct rankwire_dial *dial);

// Listens at `address`, such as "192.0.2.7:29500", with port 0 for any. With NULL it takes any
// port, on the interfaces that the settings select.
int rankwire_listener_new(const struct rankwire_config *config,
                          const char *address,
                          const struct rankwire_socket_options *options,
                          struct rankwire_listener **listener);

// What the macro `rankwire_listener_new` calls, with `sizeof *options`.
int rankwire_listener_new_sized(size_t size,
                                const struct rankwire_config *config,
                                const char *address,
                                const struct rankwire_socket_options *options,
                                struct rankwire_listener **listener);

// Makes a listener of a copy of `fd`, a TCP or Unix stream socket that is bound.
int rankwire_listener_adopt(const struct rankwire_config *config,
                            int fd,
                            const struct rankwire_socket_options *options,
                            struct rankwire_listener **listener);

// What the macro `rankwire_listener_adopt` calls, with `sizeof *options`.
int rankwire_listener_adopt_sized(size_t size,
                                  const struct rankwire_config *config,
                                  int fd,
                                  const struct rankwire_socket_options *options,
                                  struct rankwire_listener **listener);

// Tells all that `rankwire_dial_endpoint` needs. It holds the key, so pass it on with care.
int rankwire_listener_get_endpoint(const struct rankwire_listener *listener,
                                   struct rankwire_endpoint *endpoint);

// Tells, in `party->address`, the best address at which the listener is reached.
int rankwire_listener_get_address(const struct rankwire_listener *listener, struct rankwire_party *party);

// Waits for up to `timeout_ms` for a caller that passes the handshake, and gives its socket, or
// NULL if none has come. It fails at once if a caller proves the key and wants another type. The
// listener goes on after any failure.
int rankwire_listener_accept(struct rankwire_listener *listener,
                             int timeout_ms,
                             struct rankwire_socket **socket);

// Tells an event loop when to call `rankwire_listener_accept`. Call that until it gives NULL.
int rankwire_listener_get_wakeup(struct rankwire_listener *listener, struct rankwire_wakeup *wakeup);

// Shows `callback` the listener's new findings: strangers, refused callers, overflows.
int rankwire_listener_take_findings(struct rankwire_listener *listener,
                                    rankwire_finding_callback callback,
                                    void *context);

// Closes a listener. The sockets that it gave stay open.
int rankwire_listener_close(struct rankwire_listener *listener);

// Advances all `transfers` side by side for up to `timeout_ms`, and sets `*done` (if not NULL) to
// whether all are complete. It moves `sent` and `received` even if it fails. The first socket's
// config gives the time limit and the cancel flag. The end of a stream is RANKWIRE_PEER_EXITED.
int rankwire_socket_progress(struct rankwire_transfer *transfers, size_t count, int timeout_ms, int *done);

// Sends all of `data`.
int rankwire_socket_send(struct rankwire_socket *socket, const void *data, size_t bytes);

// Fills all of `data`.
int rankwire_socket_recv(struct rankwire_socket *socket, void *data, size_t bytes);

// Sends and receives at once, so that two ends that both do so cannot deadlock.
int rankwire_socket_send_recv(struct rankwire_socket *socket,
                              const void *send,
                              size_t send_bytes,
                              void *recv,
                              size_t recv_bytes);

// If a byte has come, fills all of `data` and sets `*outcome` to 1. Otherwise it sets it at once:
// to 0 if nothing has come yet, or -1 if the peer has closed the stream.
int rankwire_socket_try_recv(struct rankwire_socket *socket, void *data, size_t bytes, int *outcome);

// Opens a new, empty store, which rank 0 serves. Every rank of `group` does so, in the same order.
// A failure of the group fails its calls.
int rankwire_store_open(struct rankwire_group *group, struct rankwire_store **store);

// Serves a new, empty store with no group, at RANKWIRE_ROOT or else for this host alone.
int rankwire_store_serve(const struct rankwire_config *config, struct rankwire_store **store);

// Connects to a store that some process serves under the same root, key and name, or will within
// RANKWIRE_TIMEOUT.
int rankwire_store_connect(const struct rankwire_config *config, struct rankwire_store **store);

// Sets a key, and returns once that is sent. This client's later calls see it, and so does any
// client that waits for the key.
int rankwire_store_set(struct rankwire_store *store, const char *key, const void *data, size_t bytes);

// Adds bytes to the end of a value, or sets a key that is missing.
int rankwire_store_append(struct rankwire_store *store, const char *key, const void *data, size_t bytes);

// Waits for a key, and gives its value. With a NULL `value` it only waits.
int rankwire_store_get(struct rankwire_store *store, const char *key, struct rankwire_value *value);

// Starts `rankwire_store_get`, whose `value` must not be NULL here.
int rankwire_store_iget(struct rankwire_store *store,
                        const char *key,
                        struct rankwire_value *value,
                        struct rankwire_request **request);

// Sets `*exists` to whether a key has a value, or an item in its queue. It does not wait for one.
int rankwire_store_check(struct rankwire_store *store, const char *key, int *exists);

// Adds to a counter, which is decimal text and starts at 0. `sum` may be NULL.
int rankwire_store_add(struct rankwire_store *store, const char *key, int64_t amount, int64_t *sum);

// Sets a key to `desired` if its value is `expected`, and gives the value that it then has. A
// missing key is set only if `expected` is empty, and otherwise gives `expected`.
int rankwire_store_compare_set(struct rankwire_store *store,
                               const char *key,
                               const void *expected,
                               size_t expected_bytes,
                               const void *desired,
                               size_t desired_bytes,
                               struct rankwire_value *value);

// Deletes a key's value, and sets `*existed` (if not NULL) to whether it had one.
int rankwire_store_delete(struct rankwire_store *store, const char *key, int *existed);

// Adds an item to the back of a key's queue, which is apart from its value.
int rankwire_store_queue_push(struct rankwire_store *store, const char *key, const void *data, size_t bytes);

// Waits for an item at the front of a key's queue, and takes it.
int rankwire_store_queue_pop(struct rankwire_store *store, const char *key, struct rankwire_value *item);

// Adds 1 to a counter, and waits until it has reached `count`.
int rankwire_store_barrier(struct rankwire_store *store, const char *key, int64_t count);

// Closes a store, and frees the handle whatever the status. It fails unless all of this client's
// writes are known to have arrived. The server first goes on until its clients have left, for at
// most `linger_ms`, or with RANKWIRE_WAIT for RANKWIRE_TIMEOUT. Other threads' calls then fail.
int rankwire_store_close(struct rankwire_store *store, int linger_ms);

// The release of the library that is loaded, such as "0.1.0".
const char *rankwire_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// Versions as one number, for `#if RANKWIRE_VERSION >= RANKWIRE_VERSION_CODE(0, 2, 0)`.
#define RANKWIRE_VERSION_CODE(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define RANKWIRE_VERSION \
  RANKWIRE_VERSION_CODE(RANKWIRE_VERSION_MAJOR, RANKWIRE_VERSION_MINOR, RANKWIRE_VERSION_PATCH)

// These tell the library the size that a struct had when the caller was compiled, so that it can grow.
#define rankwire_listener_new(...) rankwire_listener_new_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_listener_adopt(...) rankwire_listener_adopt_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_dial_endpoint(...) rankwire_dial_endpoint_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_dial_address(...) rankwire_dial_address_sized(sizeof(rankwire_socket_options), __VA_ARGS__)
#define rankwire_proxy_start(...) rankwire_proxy_start_sized(sizeof(rankwire_handler), __VA_ARGS__)
#define rankwire_proxy_new(...) rankwire_proxy_new_sized(sizeof(rankwire_handler), __VA_ARGS__)
#define rankwire_client_call(...) rankwire_client_call_sized(sizeof(rankwire_proxy_request), __VA_ARGS__)
#define rankwire_client_icall(...) rankwire_client_icall_sized(sizeof(rankwire_proxy_request), __VA_ARGS__)
#define rankwire_client_post(...) rankwire_client_post_sized(sizeof(rankwire_proxy_request), __VA_ARGS__)

#endif  /* RANKWIRE_H */
