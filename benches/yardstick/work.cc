#include "work.h"

// A message is checked at both ends and in the middle, which keeps checking out of the timings.
static void stamp(char* data, size_t n, int from, int round) {
  data[0] = data[n / 2] = data[n - 1] = char(from * 31 + round * 7 + 1);
}
static void expect(const char* data, size_t n, int from, int round) {
  char want = char(from * 31 + round * 7 + 1);
  if (data[0] != want || data[n / 2] != want || data[n - 1] != want) die("wrong data received");
}

void runOp(Backend& lib, const Op& op, char* buffer, int rank, int nranks) {
  size_t n = op.bytes;
  int last = nranks - 1;
  for (int i = 0; i < op.iterations; i++) {
    if (op.name == "allgather" || op.name == "init") {
      stamp(buffer + rank * n, n, rank, i);
      lib.allgather(buffer, n);
      for (int r = 0; r < nranks; r++) expect(buffer + r * n, n, r, i);
    } else if (op.name == "barrier") {
      lib.barrier();
    } else if (op.name == "broadcast") {
      if (rank == 0) stamp(buffer, n, 0, i);
      lib.broadcast(0, buffer, n);
      expect(buffer, n, 0, i);
    } else if (op.name == "pingpong") {
      if (rank != 0 && rank != last) return;
      for (int sender : {0, last}) {
        if (rank == sender) stamp(buffer, n, sender, i), lib.send(last - rank, i, buffer, n);
        else lib.recv(sender, i, buffer, n), expect(buffer, n, sender, i);
      }
    } else if (op.name == "alltoall") {
      char* received = buffer + nranks * n;
      for (int r = 0; r < nranks; r++) stamp(buffer + r * n, n, rank, i + r);
      lib.alltoall(buffer, received, n);
      for (int r = 0; r < nranks; r++) expect(received + r * n, n, r, i + rank);
    } else if (op.name == "split") {
      lib.split();
    } else if (op.name == "storm") {
      stamp(buffer, n, rank, i);
      for (int d = 1; d < nranks; d++) lib.send((rank + d) % nranks, 1000000 + i, buffer, n);
      for (int d = 1; d < nranks; d++) {
        int peer = (rank - d + nranks) % nranks;
        lib.recv(peer, 1000000 + i, buffer, n);
        expect(buffer, n, peer, i);
      }
    } else {
      die("no such operation: " + op.name);
    }
  }
}

size_t bufferBytes(const Op& op, int nranks) {
  if (op.name == "alltoall") return 2 * op.bytes * nranks;
  return op.name == "allgather" || op.name == "init" ? op.bytes * nranks : op.bytes;
}
