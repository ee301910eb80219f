// NVSHMEM's bootstrap, over a rankwire group. Rank, size and root come from the launcher.
//
//   NVSHMEM_BOOTSTRAP=plugin NVSHMEM_BOOTSTRAP_PLUGIN=nvshmem_bootstrap_rankwire.so srun ./program

#include <rankwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// An ABI's number is major * 10000 + minor * 100 + patch. A later minor only adds to the handle.
enum { ABI = 30000, MAJOR = 10000 };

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

// NVSHMEM would report only that the bootstrap failed.
static int explained(int status) {
  if (status) fprintf(stderr, "rankwire: NVSHMEM's bootstrap failed: %s\n", rankwire_last_error());
  return status;
}

static int allgather(const void *own, void *all, int bytes, struct bootstrap *bootstrap) {
  if (bytes > 0) memmove((char *)all + (size_t)bootstrap->rank * bytes, own, bytes);
  return explained(rankwire_allgather(group, all, bytes));
}

static int alltoall(const void *send, void *recv, int bytes, struct bootstrap *bootstrap) {
  (void)bootstrap;
  return explained(rankwire_alltoall(group, send, recv, bytes));
}

static int barrier(struct bootstrap *bootstrap) {
  (void)bootstrap;
  return explained(rankwire_barrier(group));
}

static int finalize(struct bootstrap *bootstrap) {
  rankwire_group *closing = group;
  (void)bootstrap;
  group = NULL;
  return explained(rankwire_close(closing));
}

static void global_exit(int status) {
  char reason[64];
  snprintf(reason, sizeof reason, "it called nvshmem_global_exit(%d)", status);
  rankwire_abort(group, reason);
  finalize(NULL);
  exit(status);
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
