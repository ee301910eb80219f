// What the tests of the C API share. They compile as C99 and as C++17.
#ifndef CHECK_H
#define CHECK_H

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <rankwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                          \
  do {                                                                                            \
    if (!(condition)) {                                                                           \
      fprintf(stderr, "%s:%d: not so: %s\nlast error: %s\n", __FILE__, __LINE__, #condition,      \
              rankwire_last_error());                                                             \
      exit(1);                                                                                    \
    }                                                                                             \
  } while (0)

#define OK(call) CHECK((call) == RANKWIRE_OK)
#define FAILS(call, cause, words) CHECK((call) == (cause) && strstr(rankwire_last_error(), words))
#define INVALID(call, words) FAILS(call, RANKWIRE_INVALID_ARGUMENT, words)

// Runs `body` for each rank of a new group, on a thread each, and closes the groups.
void run_ranks(const rankwire_config *config, int nranks, void (*body)(rankwire_group *, int rank));
// Waits for a request, frees it, and returns its status.
int finish(rankwire_request *request);
// A config with one setting.
rankwire_config *config_with(const char *name, const char *value);

void test_arguments(void);
void test_groups(void);
void test_failures(void);
void test_sockets(void);
void test_encryption(void);
void test_proxy(void);
void test_store(void);
void test_versions(void);

#endif
