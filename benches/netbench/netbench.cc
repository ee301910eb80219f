// Times an NCCL net transport between two network namespaces, with no GPU. `benches/run netbench` starts it.
//
//   netbench LIBNCCL NET NETNS_PATH NETNS_PATH SECONDS_PER_CELL TEST:BYTES:COMMS...
//
// TEST is `setup`, `pingpong` or `stream`. NET is `nccl` (the real ncclNetSocket), `tcp` (bare non-blocking
// TCP, polled), or the path of a plugin. A plugin is loaded by NCCL's own ncclNetInit, so any
// version from v6 to v12 works, through NCCL's own adapters. Calls are made as NCCL's proxy thread makes them:
// one thread, only the oldest request of a comm is tested, receives are posted larger than the message, and an
// idle pass yields. For each test it prints the seconds that one set-up, round trip or message took.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <vector>

#include "ncclsym.h"

// The layout of ncclNet_v12_t, as far as it is used here.
struct Net {
  const char* name;
  int (*init)(void** ctx, uint64_t id, void* config, void* log, void* profiler);
  int (*devices)(int* count);
  int (*getProperties)(int dev, void* properties);
  int (*listen)(void* ctx, int dev, void* handle, void** listener);
  int (*connect)(void* ctx, int dev, void* handle, void** comm, void** device);
  int (*accept)(void* listener, void** comm, void** device);
  int (*regMr)(void* comm, void* data, size_t size, int type, void** mr);
  void* regMrDmaBuf;
  int (*deregMr)(void* comm, void* mr);
  int (*isend)(void* comm, void* data, size_t size, int tag, void* mr, void* profile, void** request);
  int (*irecv)(void* comm, int n, void** data, size_t* sizes, int* tags, void** mrs, void** profiles, void** request);
  void* iflush;
  int (*test)(void* request, int* done, int* sizes);
  int (*closeSend)(void* comm);
  int (*closeRecv)(void* comm);
  int (*closeListen)(void* listener);
};
constexpr int kDepth = 8, kHandleBytes = 128, kHostMemory = 1;
#define OK(call) \
  do { if (int rc = (call)) die(std::string(#call) + " returned " + std::to_string(rc)); } while (0)

static Net* net;
static void* ctx;
static int side, control;  // side 0 sends and prints; control is a Unix socket to the other side
static double cellSeconds;

static double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
static void swapBytes(const void* mine, void* theirs, size_t n) {
  if (send(control, mine, n, MSG_NOSIGNAL) != ssize_t(n) || recv(control, theirs, n, MSG_WAITALL) != ssize_t(n)) die("the other side left");
}
static double swapValue(double mine) {
  double theirs;
  swapBytes(&mine, &theirs, sizeof mine);
  return theirs;
}
static void report(double seconds) {
  if (side == 0) printf("seconds %.9f\n", seconds), fflush(stdout);
}

// The floor: one socket a comm, no handshake and no header. The receiver is told each size out of band.
namespace tcp {
struct Request { int fd; bool sends; char* data; size_t size, done; };
static size_t expected;
static int fdOf(void* comm) { return int(reinterpret_cast<intptr_t>(comm)); }
static void* commOf(int fd) {
  int one = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &one, sizeof one);
  return reinterpret_cast<void*>(intptr_t(fd));
}
static Net table() {
  Net n{};
  n.name = "tcp";
  n.listen = [](void*, int, void* handle, void** listener) {
    sockaddr_in a{AF_INET, 0, {inet_addr(side ? "10.77.0.2" : "10.77.0.1")}, {}};
    socklen_t length = sizeof a;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (bind(fd, (sockaddr*)&a, length) || listen(fd, 16) || getsockname(fd, (sockaddr*)handle, &length)) return 2;
    return *listener = reinterpret_cast<void*>(intptr_t(fd)), 0;
  };
  n.connect = [](void*, int, void* handle, void** comm, void**) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (sockaddr*)handle, sizeof(sockaddr_in))) return 2;
    return *comm = commOf(fd), 0;
  };
  n.accept = [](void* listener, void** comm, void**) {
    int fd = accept(fdOf(listener), nullptr, nullptr);
    if (fd >= 0) *comm = commOf(fd);
    return fd >= 0 || errno == EAGAIN ? 0 : 2;
  };
  n.regMr = [](void*, void*, size_t, int, void**) { return 0; };
  n.deregMr = [](void*, void*) { return 0; };
  n.isend = [](void* comm, void* data, size_t size, int, void*, void*, void** request) {
    return *request = new Request{fdOf(comm), true, (char*)data, size, 0}, 0;
  };
  n.irecv = [](void* comm, int, void** data, size_t*, int*, void**, void**, void** request) {
    return *request = new Request{fdOf(comm), false, (char*)*data, expected, 0}, 0;
  };
  n.test = [](void* request, int* done, int* size) {
    auto* r = static_cast<Request*>(request);
    ssize_t n = r->sends ? send(r->fd, r->data + r->done, r->size - r->done, MSG_DONTWAIT | MSG_NOSIGNAL)
                         : recv(r->fd, r->data + r->done, r->size - r->done, MSG_DONTWAIT);
    if (n == 0 || (n < 0 && errno != EAGAIN)) return 2;
    if (n > 0) r->done += n;
    if ((*done = r->done == r->size)) *size = r->size, delete r;
    return 0;
  };
  n.closeSend = n.closeRecv = n.closeListen = [](void* comm) { return close(fdOf(comm)); };
  return n;
}
}  // namespace tcp

static void endOfPass(bool moved) {
  if (!moved) sched_yield();
}

// Makes `outs` send comms and `ins` receive comms, all at once, with one listener each as NCCL does.
static void link(int outs, int ins, std::vector<void*>& out, std::vector<void*>& in) {
  size_t bytes = std::max(outs, ins) * kHandleBytes;
  std::vector<char> mine(bytes), theirs(bytes);
  std::vector<void*> listeners(ins);
  for (int i = 0; i < ins; i++) OK(net->listen(ctx, 0, &mine[i * kHandleBytes], &listeners[i]));
  swapBytes(mine.data(), theirs.data(), bytes);
  out.assign(outs, nullptr), in.assign(ins, nullptr);
  for (int left = outs + ins; left;) {
    int before = left;
    void* device = nullptr;
    for (int i = 0; i < outs; i++)
      if (!out[i]) { OK(net->connect(ctx, 0, &theirs[i * kHandleBytes], &out[i], &device)); left -= !!out[i]; }
    for (int i = 0; i < ins; i++)
      if (!in[i]) {
        OK(net->accept(listeners[i], &in[i], &device));
        if (in[i]) { left--; OK(net->closeListen(listeners[i])); }
      }
    endOfPass(left < before);
  }
}
static void unlink(std::vector<void*>& out, std::vector<void*>& in) {
  swapValue(0);
  for (void* comm : out) OK(net->closeSend(comm));
  for (void* comm : in) OK(net->closeRecv(comm));
}

// One direction of one comm, with kDepth slots. A message is a slot's pattern, with its number stamped in every page.
struct Lane {
  void *comm, *mr = nullptr;
  bool sends;
  size_t size, room;
  uint64_t salt, posted = 0, finished = 0;
  std::vector<uint64_t> memory;
  void* requests[kDepth];

  Lane(void* comm, bool sends, size_t size, uint64_t salt)
      : comm(comm), sends(sends), size(size), room(size + 64), salt(salt << 40), memory(room * kDepth / 8) {
    if (sends) for (size_t i = 0; i < memory.size(); i++) memory[i] = pattern(i);
    OK(net->regMr(comm, memory.data(), room * kDepth, kHostMemory, &mr));
  }
  ~Lane() { OK(net->deregMr(comm, mr)); }
  uint64_t pattern(size_t word) const { return (word + salt + 1) * 0x9e3779b97f4a7c15; }
  size_t base(uint64_t number) const { return number % kDepth * room / 8; }
  bool stamped(size_t word) const { return word % 512 == 0 || word == size / 8 - 1; }

  bool post() {
    uint64_t* data = &memory[base(posted)];
    void *request = nullptr, *pointer = data, *profile = nullptr;
    int tag = 0;
    if (sends) {
      for (size_t i = 0; i < size / 8; i += 512) data[i] = salt + posted + 1;
      data[size / 8 - 1] = salt + posted + 1;
      OK(net->isend(comm, data, size, tag, mr, nullptr, &request));
    } else {
      size_t capacity = room;
      OK(net->irecv(comm, 1, &pointer, &capacity, &tag, &mr, &profile, &request));
    }
    if (request) requests[posted++ % kDepth] = request;
    return request;
  }
  // `everyByte` compares all of a message, and then wipes it. Otherwise only the stamps are compared.
  bool reap(bool everyByte) {
    int done = 0, got[8] = {-1};
    OK(net->test(requests[finished % kDepth], &done, got));
    if (!done) return false;
    if (!sends) {
      uint64_t* data = &memory[base(finished)];
      if (size_t(got[0]) != size) die("wrong size: " + std::to_string(got[0]));
      if (data[size / 8] || data[size / 8 - 1] != salt + finished + 1) die("wrong bytes at the end of a message");
      for (size_t i = 0; i < size / 8; i += everyByte ? 1 : 512)
        if (data[i] != (stamped(i) ? salt + finished + 1 : pattern(base(finished) + i))) die("wrong bytes");
      if (everyByte) memset(data, 0, size);
    }
    return finished++, true;
  }
};

static double stream(std::deque<Lane>& lanes, uint64_t count, bool everyByte) {
  swapValue(0);
  double start = now();
  uint64_t goal = lanes[0].finished + count;
  for (bool busy = true; busy;) {
    bool moved = busy = false;
    for (Lane& lane : lanes) {
      if (lane.posted < goal && lane.posted < lane.finished + kDepth) moved |= lane.post();
      if (lane.finished < lane.posted) moved |= lane.reap(everyByte);
      busy |= lane.finished < goal;
    }
    endOfPass(moved);
  }
  double mine = now() - start;
  return std::max(mine, swapValue(mine));
}

static void streamCell(size_t size, int comms) {
  std::vector<void*> out, in;
  link(side ? 0 : comms, side ? comms : 0, out, in);
  tcp::expected = size;
  {
    std::deque<Lane> lanes;
    for (int i = 0; i < comms; i++) lanes.emplace_back(side ? in[i] : out[i], !side, size, i);
    stream(lanes, 2 * kDepth, true);
    uint64_t count = std::max<uint64_t>(kDepth, (16 << 20) / size / comms);
    count = std::max<uint64_t>(2 * kDepth, count * cellSeconds / stream(lanes, count, false));
    double seconds = stream(lanes, count, false);
    stream(lanes, kDepth, true);
    report(seconds / count / comms);
  }
  unlink(out, in);
}

static void pingpongCell(size_t size) {
  std::vector<void*> out, in;
  link(1, 1, out, in);
  tcp::expected = size;
  {
    Lane tx(out[0], true, size, side), rx(in[0], false, size, !side);
    auto finish = [](Lane& lane, bool everyByte) { while (!lane.reap(everyByte)) endOfPass(false); endOfPass(true); };
    auto trip = [&](bool everyByte) {
      double start = now();
      while (!rx.post()) {}
      if (side) finish(rx, everyByte);
      while (!tx.post()) {}
      finish(tx, false);
      if (!side) finish(rx, everyByte);
      return now() - start;
    };
    double warm = 0;
    for (int i = 0; i < 32; i++) warm += trip(true);
    std::vector<double> times(std::clamp(cellSeconds * 32 / std::max(warm, swapValue(warm)), 30.0, 20000.0));
    for (double& t : times) t = trip(false);
    std::sort(times.begin(), times.end());
    report(times[times.size() / 2]);
  }
  unlink(out, in);
}

static void setupCell(int comms) {
  std::vector<void*> out, in;
  swapValue(0);
  double start = now();
  link(side ? 0 : comms, side ? comms : 0, out, in);
  double mine = now() - start;
  report(std::max(mine, swapValue(mine)));
  unlink(out, in);
}

// Has NCCL's own loader pick and initialise the transport, on a zeroed stand-in for an ncclComm.
static void load(const char* library, const std::string& which) {
  if (which == "tcp") {
    static Net bare = tcp::table();
    net = &bare;
    return;
  }
  setenv("NCCL_NET_PLUGIN", which == "nccl" ? "none" : which.c_str(), 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_DEBUG", "WARN", 0);
  static NcclLibrary nccl(library);
  nccl.redirect("cudaGetDevice", +[](int* device) { return *device = 0, 0; });  // the socket transport's one CUDA call
  OK(nccl.call("ncclInitEnv"));
  constexpr size_t kWords = 1 << 19;
  auto** comm = static_cast<void**>(calloc(kWords, 8));
  OK(nccl.call("ncclNetInit", comm));
  // It wrote the table, and perhaps a context. The table is the only word that points into NCCL or a plugin.
  for (size_t i = 0; i < kWords && !net; i++)
    if (Dl_info info; comm[i] && dladdr(comm[i], &info)) net = static_cast<Net*>(comm[i]);
  if (!net) die("ncclNetInit chose no transport");
  if (which != "nccl" && net == reinterpret_cast<Net*>(nccl.at("ncclNetSocket"))) die("NCCL did not take the plugin");
  int trafficClass = -1;  // a context of our own, so that no offset in ncclComm is needed
  OK(net->init(&ctx, 1, &trafficClass, nccl.at("ncclDebugLog"), nullptr));
}

int main(int argc, char** argv) {
  if (argc < 7) die("see the top of netbench.cc");
  cellSeconds = atof(argv[5]);
  rlimit files;
  getrlimit(RLIMIT_NOFILE, &files), files.rlim_cur = files.rlim_max, setrlimit(RLIMIT_NOFILE, &files);
  int pair[2];
  OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
  pid_t child = fork();
  side = child == 0, control = pair[side], close(pair[!side]);
  if (side) prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(120);
  OK(setns(open(argv[3 + side], O_RDONLY), CLONE_NEWNET));
  load(argv[1], argv[2]);
  if (!getenv("NCCL_SOCKET_NTHREADS")) {  // one core a side, unless there are helper threads
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(side, &one);
    sched_setaffinity(0, sizeof one, &one);
  }
  swapValue(0);
  for (int i = 6; i < argc; i++) {
    char test[16];
    size_t bytes;
    int comms;
    if (sscanf(argv[i], "%15[a-z]:%zu:%d", test, &bytes, &comms) != 3) die("see the top of netbench.cc");
    if (!strcmp(test, "setup")) setupCell(comms);
    else if (!strcmp(test, "pingpong")) pingpongCell(bytes);
    else streamCell(bytes, comms);
  }
  int status = 0;
  if (!side) waitpid(child, &status, 0);
  _exit(status != 0);
}
