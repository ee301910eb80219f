// One rank of the real ncclCommInitRank, with no GPU: the CUDA runtime inside libnccl.so.2 is redirected to
// host memory, and no kernel runs. Each rank counts as a node, so its rings go through the network transport.
//
//   init LIBNCCL IDFILE RANK NRANKS [STEP...]
//
// Rank 0 writes the unique id to IDFILE. The steps follow ncclCommInitRank, and ncclCommDestroy follows them.
// Each NCCL call prints "NAME ok". One that fails prints NCCL's last error, and the exit status is 1.
//
//   hold=SECONDS           sleeps
//   split                  splits into even and odd ranks, and destroys the part
//   abort, destroy         ends the communicator
//   init                   makes another communicator, after one of those two
//   allgather=BYTESxCOUNT  checked allgathers on NCCL's bootstrap ring. With NCCL_OOB_NET_ENABLE=1, that ring
//                          runs on the network transport, which is the one way to move its data with no GPU
#include <fstream>
#include <vector>

#include "ncclsym.h"

static int me;
static int succeed() { return 0; }
static int object(void** out) { return *out = (void*)0x1000, 0; }
static int allocate(void** out, size_t bytes) { return posix_memalign(out, 4096, bytes + 1); }
static int release(void* p) { return free(p), 0; }
static int copy(void* to, const void* from, size_t n) { return memcpy(to, from, n), 0; }
static int fill(void* to, int byte, size_t n) { return memset(to, byte, n), 0; }
static int attribute(int* value, int which) {
  return *value = which == 75 ? 8 : which == 97 ? 166912 : which == 16 ? 108 : 0, 0;  // major, shared memory, SMs
}
static int entryPoint(const char* symbol, void** out, int* status) {
  std::string name = symbol;
  *out = name == "cuDeviceGet"            ? (void*)+[](int* d) { return *d = 0, 0; }
         : name == "cuDeviceGetAttribute" ? (void*)attribute
         : name == "cuDeviceGetUuid"      ? (void*)+[](int* u) { return memset(u, 7, 16), *u = me, 0; }
         : name == "cuGetErrorString" || name == "cuGetErrorName" ? (void*)+[](int, const char** s) { return *s = "stub", 0; }
         : name.starts_with("cuCtx")      ? (void*)succeed
                                          : (void*)+[] { return 801; };  // not supported
  if (status) *status = 0;
  return 0;
}

static void fakeCuda(const NcclLibrary& nccl) {
  auto set = [&](std::initializer_list<const char*> names, auto* to) {
    for (const char* name : names)
      if (nccl.symbols.count(name)) nccl.redirect(name, to);
  };
  set({"cudaSetDevice", "cudaThreadExchangeStreamCaptureMode", "cudaStreamWaitEvent", "cudaStreamDestroy", "cudaEventRecord",
       "cudaStreamSynchronize", "cudaEventDestroy", "cudaGetLastError", "cudaEventQuery", "cudaEventSynchronize",
       "cudaHostRegister", "cudaHostUnregister", "cudaMemPoolDestroy", "cudaMemPoolSetAttribute", "cudaFuncSetAttribute",
       "cudaFuncGetAttributes", "cudaDeviceSynchronize", "cudaDeviceSetLimit", "cudaIpcGetMemHandle"}, succeed);
  set({"cudaStreamCreateWithFlags", "cudaStreamCreateWithPriority", "cudaEventCreate", "cudaEventCreateWithFlags", "cudaMemPoolCreate"}, object);
  set({"cudaMalloc", "cudaHostAlloc", "cudaMallocAsync", "cudaMallocFromPoolAsync"}, allocate);
  set({"cudaFree", "cudaFreeHost", "cudaFreeAsync"}, release);
  set({"cudaMemcpy", "cudaMemcpyAsync"}, copy);
  set({"cudaMemset", "cudaMemsetAsync"}, fill);
  set({"cudaDeviceGetAttribute"}, attribute);
  set({"cudaGetDevice"}, +[](int* d) { return *d = 0, 0; });
  set({"cudaGetDeviceCount"}, +[](int* n) { return *n = 1, 0; });
  set({"cudaDriverGetVersion", "cudaRuntimeGetVersion"}, +[](int* v) { return *v = 12090, 0; });
  set({"cudaHostGetDevicePointer"}, +[](void** d, void* h) { return *d = h, 0; });
  set({"cudaGetDeviceProperties", "cudaGetDeviceProperties_v2"}, +[](char* p) { return memset(p, 0, 700), 0; });
  // A device that topo.xml has and /sys does not.
  set({"cudaDeviceGetPCIBusId"}, +[](char* id) { return strcpy(id, "0000:7f:00.0"), 0; });
  set({"cudaGetDriverEntryPoint"}, +[](const char* s, void** f, long, int* r) { return entryPoint(s, f, r); });
  set({"cudaGetDriverEntryPointByVersion"}, +[](const char* s, void** f, int, long, int* r) { return entryPoint(s, f, r); });
}

struct Id { char bytes[128]; };

class Rank {
 public:
  Rank(const NcclLibrary& nccl, std::string idFile, int nranks) : nccl(nccl), idFile(idFile), nranks(nranks) {}

  void step(const std::string& word) {
    size_t bytes, count;
    unsigned seconds;
    if (word == "init") init();
    else if (word == "split") split();
    else if (word == "abort") api("ncclCommAbort", comm), comm = nullptr;
    else if (word == "destroy") api("ncclCommDestroy", comm), comm = nullptr;
    else if (sscanf(word.c_str(), "hold=%u", &seconds) == 1) sleep(seconds);
    else if (sscanf(word.c_str(), "allgather=%zux%zu", &bytes, &count) == 2) allgather(bytes, count);
    else die("no such step: " + word);
  }
  bool hasCommunicator() const { return comm; }

 private:
  template <class... Args>
  void api(const char* name, Args... args) {
    check(name, reinterpret_cast<int (*)(Args...)>(dlsym(nccl.handle, name))(args...));
    printf("%s ok\n", name);
  }
  void check(const char* name, int status) {
    auto lastError = reinterpret_cast<const char* (*)(void*)>(dlsym(nccl.handle, "ncclGetLastError"));
    if (status) die(std::string(name) + " returned " + std::to_string(status) + ": " + lastError(nullptr));
  }
  void init() {
    std::string path = idFile + "." + std::to_string(made++);
    Id id;
    if (me == 0) {
      api("ncclGetUniqueId", &id);
      std::ofstream(path + ".new").write(id.bytes, sizeof id);
      rename((path + ".new").c_str(), path.c_str());
    }
    while (!std::ifstream(path).read(id.bytes, sizeof id)) usleep(5000);
    api("ncclCommInitRank", &comm, nranks, id, me);
  }
  void split() {
    void* part;
    api("ncclCommSplit", comm, me % 2, me, &part, nullptr);
    api("ncclCommDestroy", part);
  }
  void allgather(size_t bytes, size_t count) {
    constexpr int kVersion = 23207;
    constexpr size_t kBootstrap = 0x7120;  // the field's offset in that release's ncclComm
    int version = 0;
    nccl.call("ncclGetVersion", &version);
    if (version != kVersion) die("the ncclComm offset in init.cc is for another NCCL release");
    void* ring = *reinterpret_cast<void**>(static_cast<char*>(comm) + kBootstrap);
    std::vector<unsigned char> all(bytes * nranks);
    for (size_t round = 0; round < count; round++) {
      auto expected = [&](size_t at) { return (unsigned char)((at + round) % 251); };
      for (size_t at = me * bytes; at < (me + 1) * bytes; at++) all[at] = expected(at);
      check("bootstrapAllGather", nccl.call("bootstrapAllGather", ring, all.data(), int(bytes)));
      for (size_t at = 0; at < all.size(); at++)
        if (all[at] != expected(at)) die("an allgather gave wrong bytes");
      if (round == 0) puts("bootstrapAllGather ok");
    }
  }

  const NcclLibrary& nccl;
  std::string idFile;
  int nranks, made = 0;
  void* comm = nullptr;
};

int main(int argc, char** argv) {
  if (argc < 5) die("see the top of init.cc");
  setlinebuf(stdout);  // NCCL logs there too, and we may be killed.
  me = atoi(argv[3]);
  setenv("NCCL_HOSTID", ("rank" + std::to_string(me)).c_str(), 1);
  NcclLibrary nccl(argv[1]);
  fakeCuda(nccl);
  Rank rank(nccl, argv[2], atoi(argv[4]));
  rank.step("init");
  for (int i = 5; i < argc; i++) rank.step(argv[i]);
  if (rank.hasCommunicator()) rank.step("destroy");
  _exit(0);
}
