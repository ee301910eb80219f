// NVSHMEM's bootstrap, over a rankwire group. Rank, size and root come from the launcher.
//
//   NVSHMEM_BOOTSTRAP=plugin NVSHMEM_BOOTSTRAP_PLUGIN=nvshmem_bootstrap_rankwire.so srun ./program

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include <pthread.h>
#include <rankwire.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// An ABI's number is major * 10000 + minor * 100 + patch. A later minor only adds to the handle.
enum { ABI = 30000, MAJOR = 10000 };
enum { WATCH_EVERY_NS = 100000000, SECOND_NS = 1000000000 };

// The reason of an abort, from which the other ranks read the status back.
#define GLOBAL_EXIT "it called nvshmem_global_exit("

// What a plugin fills in. NVSHMEM's packages do not ship the header that declares it.
struct bootstrap {
  int version, rank, nranks, local_rank, local_nranks;
  int (*allgather)(const void *own, void *all, int bytes, struct bootstrap *);
  int (*alltoall)(const void *send, void *recv, int bytes, struct bootstrap *);
  int (*barrier)(struct bootstrap *);
  void (*global_exit)(int status);
  int (*finalize)(struct bootstrap *);
  int (*show_info)(struct bootstrap *, int style);
  void *pre_init_ops, *comm_state;
};

// Not in the handle, because global_exit is given none. A process has one bootstrap.
static rankwire_group *group;

// A rank that waits for a peer spins on the GPU, and makes no call that could tell it of an abort.
static struct {
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t stopped;
  // The process that has the thread, or 0. A forked child has none.
  pid_t owner;
} watcher = {.lock = PTHREAD_MUTEX_INITIALIZER};

// NVSHMEM would report only that the bootstrap failed.
static int explained(int status) {
  if (status) fprintf(stderr, "rankwire: NVSHMEM's bootstrap failed: %s\n", rankwire_last_error());
  return status;
}

// The exit status for this thread's last failure: that of a peer's nvshmem_global_exit, or else 1.
static int exit_status(void) {
  const char *reason = strstr(rankwire_last_error(), GLOBAL_EXIT);
  return reason ? atoi(reason + strlen(GLOBAL_EXIT)) : EXIT_FAILURE;
}

// Ends this rank when the group fails, unless a peer has merely exited: it may have finished its work.
static void *watch(void *unused) {
  struct timespec next;
  pthread_mutex_lock(&watcher.lock);
  while (watcher.owner) {
    int failure = rankwire_check(group);
    if (failure && failure != RANKWIRE_PEER_EXITED) {
      int status = exit_status();
      explained(failure);
      // Closing passes the failure on. Exit handlers would wait for the GPU, so they are not run.
      rankwire_close(group);
      fflush(stdout);
      _exit(status);
    }
    clock_gettime(CLOCK_MONOTONIC, &next);
    next.tv_nsec += WATCH_EVERY_NS;
    next.tv_sec += next.tv_nsec / SECOND_NS;
    next.tv_nsec %= SECOND_NS;
    pthread_cond_timedwait(&watcher.stopped, &watcher.lock, &next);
  }
  pthread_mutex_unlock(&watcher.lock);
  return unused;
}

static int start_watcher(void) {
  pthread_condattr_t monotonic;
  sigset_t all, ours;
  if (watcher.owner) return RANKWIRE_OK;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&watcher.stopped, &monotonic);
  pthread_condattr_destroy(&monotonic);

  // The thread inherits the mask, and so takes none of the program's signals.
  watcher.owner = getpid();
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &ours);
  int error = pthread_create(&watcher.thread, NULL, watch, NULL);
  pthread_sigmask(SIG_SETMASK, &ours, NULL);
  if (!error) return RANKWIRE_OK;
  watcher.owner = 0;
  fprintf(stderr, "rankwire: NVSHMEM's bootstrap cannot start a thread: %s\n", strerror(error));
  return RANKWIRE_SYSTEM;
}

// If the watcher is ending the process, this never returns.
static void stop_watcher(void) {
  if (watcher.owner != getpid()) return;
  pthread_mutex_lock(&watcher.lock);
  watcher.owner = 0;
  pthread_cond_signal(&watcher.stopped);
  pthread_mutex_unlock(&watcher.lock);
  pthread_join(watcher.thread, NULL);
  pthread_cond_destroy(&watcher.stopped);
}

static int leave(void) {
  stop_watcher();
  rankwire_group *closing = group;
  group = NULL;
  return rankwire_close(closing);
}

static void end_job(const char *reason, int status) {
  stop_watcher();
  rankwire_abort(group, reason);
  leave();
  exit(status);
}

// NVSHMEM ignores the status of several calls, and would go on with a buffer that was never filled.
static int or_end_job(int status) {
  if (!status) return 0;
  char reason[1024];
  int ending = exit_status();
  stop_watcher();
  explained(status);
  snprintf(reason, sizeof reason, "its bootstrap call failed: %s", rankwire_last_diagnosis()->summary);
  end_job(reason, ending);
  return status;
}

static int allgather(const void *own, void *all, int bytes, struct bootstrap *bootstrap) {
  if (bytes > 0) memmove((char *)all + (size_t)bootstrap->rank * bytes, own, bytes);
  return or_end_job(rankwire_allgather(group, all, bytes));
}

static int alltoall(const void *send, void *recv, int bytes, struct bootstrap *bootstrap) {
  (void)bootstrap;
  return or_end_job(rankwire_alltoall(group, send, recv, bytes));
}

static int barrier(struct bootstrap *bootstrap) {
  (void)bootstrap;
  return or_end_job(rankwire_barrier(group));
}

static int finalize(struct bootstrap *bootstrap) {
  (void)bootstrap;
  return explained(leave());
}

static void global_exit(int status) {
  char reason[64];
  snprintf(reason, sizeof reason, GLOBAL_EXIT "%d)", status);
  end_job(reason, status);
}

static int show_info(struct bootstrap *bootstrap, int style) {
  (void)bootstrap, (void)style;
  printf("Bootstrap: rankwire %s, which reads the RANKWIRE_ and NCCL_SOCKET_ variables\n", rankwire_version());
  return 0;
}

int nvshmemi_bootstrap_plugin_init(void *argument, struct bootstrap *bootstrap, int abi) {
  rankwire_group_info info;
  (void)argument;
  if (abi / MAJOR != ABI / MAJOR) {
    fprintf(stderr, "rankwire: this NVSHMEM has bootstrap ABI %d, and the plugin is for %d\n", abi, ABI);
    return RANKWIRE_WRONG_VERSION;
  }
  int status = group ? RANKWIRE_OK : rankwire_join_from_launcher(NULL, &group);
  if (!status) status = rankwire_get_info(group, &info);
  if (status) return explained(status);
  if ((status = start_watcher())) return status;
  *bootstrap = (struct bootstrap){
      .version = ABI,
      .rank = info.rank,
      .nranks = info.nranks,
      .local_rank = info.local_rank,
      .local_nranks = info.local_nranks,
      .allgather = allgather,
      .alltoall = alltoall,
      .barrier = barrier,
      .global_exit = global_exit,
      .finalize = finalize,
      .show_info = show_info,
  };
  return 0;
}
