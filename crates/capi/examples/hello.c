// Joins the job that the launcher started, and gathers each rank's process id. It is C and C++.
//
//   cc hello.c $(pkg-config --cflags --libs rankwire) -o hello && srun ./hello

#include <rankwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void check(int status) {
  if (status == RANKWIRE_OK) return;
  fprintf(stderr, "%s\n", rankwire_last_error());
  exit(1);
}

int main(void) {
  rankwire_group *group;
  rankwire_group_info me;
  check(rankwire_join_from_launcher(NULL, &group));
  check(rankwire_get_info(group, &me));

  int *pids = (int *)calloc(me.nranks, sizeof *pids);
  pids[me.rank] = getpid();
  check(rankwire_allgather(group, pids, sizeof *pids));
  printf("rank %d of %d is local rank %d on host %d; rank 0 has pid %d\n", me.rank, me.nranks, me.local_rank,
         me.host, pids[0]);

  free(pids);
  check(rankwire_close(group));
  return 0;
}
