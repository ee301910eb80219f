// What a rank does while the clock runs: the same calls, and the same checks, for every library.
#pragma once
#include "backend.h"

struct Op {
  std::string name;
  size_t bytes;
  int iterations;
};

size_t bufferBytes(const Op& op, int nranks);
void runOp(Backend& lib, const Op& op, char* buffer, int rank, int nranks);
