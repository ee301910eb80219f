// The real UCC, bootstrapped by rankwire alone. It prints the sum of rank + 1 over the whole team,
// and over the sub-team of ranks with this one's parity.
#include "../c/check.h"

#include <rankwire_ucc.h>
#include <sched.h>

#define UCC(call) CHECK((call) == UCC_OK)

// UCC only polls. Ranks outnumber the cores here, so each gives way.
#define POLL(test)                                \
  do {                                            \
    ucc_status_t status;                          \
    while ((status = (test)) == UCC_INPROGRESS) { \
      ucc_context_progress(context);              \
      sched_yield();                              \
    }                                             \
    UCC(status);                                  \
  } while (0)

static ucc_context_h context;

static int sum_over(rankwire_group *group, int own) {
  int sum = 0;
  ucc_team_h team;
  ucc_team_params_t params = {
      .mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE,
      .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG,
  };
  OK(rankwire_ucc_oob(group, &params.oob));
  params.ep = params.oob.oob_ep;
  UCC(ucc_team_create_post(&context, 1, &params, &team));
  POLL(ucc_team_create_test(team));

  ucc_coll_req_h request;
  ucc_coll_args_t allreduce = {
      .coll_type = UCC_COLL_TYPE_ALLREDUCE,
      .src.info = {&own, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST},
      .dst.info = {&sum, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST},
      .op = UCC_OP_SUM,
  };
  UCC(ucc_collective_init(&allreduce, &request, team));
  UCC(ucc_collective_post(request));
  POLL(ucc_collective_test(request));
  UCC(ucc_collective_finalize(request));
  POLL(ucc_team_destroy(team));
  return sum;
}

int main(void) {
  rankwire_group *world, *half;
  rankwire_group_info me;
  OK(rankwire_join_from_launcher(NULL, &world));
  OK(rankwire_get_info(world, &me));
  OK(rankwire_split(world, me.rank % 2, me.rank, &half));

  ucc_lib_h lib;
  ucc_lib_config_h lib_config;
  ucc_lib_params_t lib_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE};
  UCC(ucc_lib_config_read(NULL, NULL, &lib_config));
  UCC(ucc_init(&lib_params, lib_config, &lib));
  ucc_lib_config_release(lib_config);

  ucc_context_config_h context_config;
  ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB};
  OK(rankwire_ucc_oob(world, &params.oob));
  UCC(ucc_context_config_read(lib, NULL, &context_config));
  UCC(ucc_context_create(lib, &params, context_config, &context));
  ucc_context_config_release(context_config);

  int whole = sum_over(world, me.rank + 1), part = sum_over(half, me.rank + 1);
  UCC(ucc_context_destroy(context));
  UCC(ucc_finalize(lib));
  OK(rankwire_close(half));
  OK(rankwire_close(world));
  printf("hosts %d, team %d, sub-team %d\n", me.nhosts, whole, part);
  return 0;
}
