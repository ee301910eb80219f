// Calls the plugin as NVSHMEM's GPU stage would, which the real one cannot reach without a GPU.
#include "../c/check.h"

#include "../../crates/capi/nvshmem/bootstrap.c"

// Rank 3 ends the job, by "exit" or by a bootstrap call that "fails".
int main(int argc, char **argv) {
  struct bootstrap it;
  int send[4], recv[4];
  CHECK(nvshmemi_bootstrap_plugin_init(NULL, &it, 40000) == RANKWIRE_WRONG_VERSION);
  OK(nvshmemi_bootstrap_plugin_init(NULL, &it, 30100));
  CHECK(it.nranks == 4 && it.local_rank == it.rank % 2 && it.local_nranks == 2);

  for (int peer = 0; peer < 4; peer++) send[peer] = 10 * it.rank + peer;
  OK(it.allgather(send, recv, sizeof(int), &it));
  for (int peer = 0; peer < 4; peer++) CHECK(recv[peer] == 10 * peer);
  OK(it.alltoall(send, recv, sizeof(int), &it));
  for (int peer = 0; peer < 4; peer++) CHECK(recv[peer] == 10 * peer + it.rank);

  // NVSHMEM may be finalized and started again.
  OK(it.finalize(&it));
  OK(nvshmemi_bootstrap_plugin_init(NULL, &it, 30000));
  OK(it.barrier(&it));
  CHECK(argc == 2);
  if (it.rank == 3 && !strcmp(argv[1], "exit")) it.global_exit(7);
  if (it.rank == 3) it.allgather(send, recv, -1, &it);

  // Rank 0 is in a bootstrap call. Ranks 1 and 2 make none, like a rank that spins on its GPU.
  if (it.rank == 0) it.barrier(&it);
  while (it.rank == 1 || it.rank == 2) pause();
  puts("went on");
  return 0;
}
