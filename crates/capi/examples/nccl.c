// Starts NCCL with no MPI: rankwire shares the unique id, and gives the local rank that picks a GPU.
//
//   cc nccl.c $(pkg-config --cflags --libs rankwire) -lnccl -lcudart -o nccl && srun ./nccl

#include <cuda_runtime.h>
#include <nccl.h>
#include <rankwire.h>
#include <stdio.h>
#include <stdlib.h>

static rankwire_group *group;

// The abort tells every other rank, which would otherwise wait for this one.
static void fail(const char *why) {
  fprintf(stderr, "%s\n", why);
  rankwire_abort(group, why);
  rankwire_close(group);
  exit(1);
}

static void check(int status) {
  if (status != RANKWIRE_OK) fail(rankwire_last_error());
}

static void check_nccl(ncclResult_t result) {
  if (result != ncclSuccess) fail(ncclGetErrorString(result));
}

int main(void) {
  rankwire_group_info me;
  check(rankwire_join_from_launcher(NULL, &group));
  check(rankwire_get_info(group, &me));

  ncclUniqueId id;
  if (me.rank == 0) check_nccl(ncclGetUniqueId(&id));
  check(rankwire_broadcast(group, 0, &id, sizeof id));
  printf("rank %d of %d has NCCL's id, and takes GPU %d\n", me.rank, me.nranks, me.local_rank);

  cudaError_t device = cudaSetDevice(me.local_rank);
  if (device != cudaSuccess) fail(cudaGetErrorString(device));
  // NCCL's own start has no deadline, so enter it only once every rank has its GPU.
  check(rankwire_barrier(group));

  ncclComm_t comm;
  check_nccl(ncclCommInitRank(&comm, me.nranks, id, me.rank));
  check_nccl(ncclCommDestroy(comm));
  check(rankwire_close(group));
  return 0;
}
