// A net plugin that has only the version 6 table of the library at $PLUGIN.
//
// The releases of NCCL that know no later version cannot move data without a GPU. This has the current one do it.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

void* ncclNetPlugin_v6[17];

__attribute__((constructor)) static void copy_table(void) {
  memcpy(ncclNetPlugin_v6, dlsym(dlopen(getenv("PLUGIN"), RTLD_NOW), "ncclNetPlugin_v6"), sizeof ncclNetPlugin_v6);
}
