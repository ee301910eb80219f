// Starts the real NVSHMEM, and knows nothing of rankwire. With no GPU the start fails after the
// bootstrap, so this prints how far it came.
#include <stdio.h>

// From nvshmemx_api.h and nvshmem_api.h, which need CUDA's C++ headers.
int nvshmemx_hostlib_init_attr(unsigned flags, void *attributes);
int nvshmemx_init_status(void);

int main(void) {
  nvshmemx_hostlib_init_attr(0, NULL);
  printf("status %s\n", nvshmemx_init_status() >= 1 ? "bootstrapped" : "not initialized");
  return 0;
}
