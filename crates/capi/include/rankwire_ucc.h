// Bootstraps UCC from a rankwire group. Licensed under MIT or Apache-2.0.
//
//   ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB};
//   rankwire_ucc_oob(group, &params.oob);
//
// A team's params take the same, from the group of the team's ranks. Keep a group open until its
// context or team is destroyed, since UCC calls it then too, and make no collective on it while UCC
// is in the middle of one. After UCC reports a failure, rankwire_check(group) gives the cause.

#ifndef RANKWIRE_UCC_H
#define RANKWIRE_UCC_H

#include <rankwire.h>
#include <string.h>
#include <ucc/api/ucc.h>

static inline ucc_status_t rankwire_ucc_status(int status) {
  switch (status) {
    case RANKWIRE_OK: return UCC_OK;
    case RANKWIRE_INVALID_ARGUMENT: return UCC_ERR_INVALID_PARAM;
    case RANKWIRE_PEER_STALLED: return UCC_ERR_TIMED_OUT;
    default: return UCC_ERR_NO_MESSAGE;
  }
}

static inline ucc_status_t rankwire_ucc_allgather(void *own, void *all, size_t bytes, void *group, void **request) {
  rankwire_group_info info;
  rankwire_request *started = NULL;
  int status = rankwire_get_info((rankwire_group *)group, &info);
  if (status) return rankwire_ucc_status(status);
  if (bytes) memmove((char *)all + (size_t)info.rank * bytes, own, bytes);
  status = rankwire_iallgather((rankwire_group *)group, all, bytes, &started);
  *request = started;
  return rankwire_ucc_status(status);
}

static inline ucc_status_t rankwire_ucc_test(void *request) {
  int done = 0, status = rankwire_wait((rankwire_request *)request, 0, &done);
  return status || done ? rankwire_ucc_status(status) : UCC_INPROGRESS;
}

static inline ucc_status_t rankwire_ucc_free(void *request) {
  return rankwire_ucc_status(rankwire_request_free((rankwire_request *)request));
}

// Fills `oob` so that UCC exchanges its addresses over `group`. Returns 0, or a rankwire_cause.
static inline int rankwire_ucc_oob(rankwire_group *group, ucc_oob_coll_t *oob) {
  rankwire_group_info info;
  int status = rankwire_get_info(group, oob ? &info : NULL);
  if (status) return status;
  oob->allgather = rankwire_ucc_allgather;
  oob->req_test = rankwire_ucc_test;
  oob->req_free = rankwire_ucc_free;
  oob->coll_info = group;
  oob->n_oob_eps = (uint32_t)info.nranks;
  oob->oob_ep = (uint32_t)info.rank;
  return RANKWIRE_OK;
}

#endif  // RANKWIRE_UCC_H
