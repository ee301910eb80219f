// Calls the plugin as NVSHMEM's GPU stage would, which the real one cannot reach without a GPU.
#include "../c/check.h"

#include "../../crates/capi/nvshmem/bootstrap.c"

int main(void) {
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
  int status = it.barrier(&it);
  if (it.rank == 3) it.global_exit(7);
  CHECK((status ? status : it.barrier(&it)) == RANKWIRE_ABORTED);
  OK(it.finalize(&it));
  return 0;
}
