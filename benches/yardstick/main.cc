// Runs jobs of each library in turn on the hosts given, and prints one JSON object a job.
// `benches/run yardstick` builds the hosts, checks the options and reads the result.
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <sstream>
#include <vector>

#include "work.h"

using std::string;
using std::to_string;
using std::vector;

constexpr int kMaxOps = 32, kMaxRanks = 8192;

// Shared between the parent and all ranks.
struct Board {
  pthread_barrier_t line;
  char uniqueId[kUniqueIdBytes];
  struct Span {
    double start, end;
  } spans[kMaxOps][kMaxRanks];
};

static double now() {
  timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static vector<string> split(const string& text, char separator) {
  vector<string> parts;
  std::istringstream in(text);
  for (string part; getline(in, part, separator);) parts.push_back(part);
  return parts;
}

static long tcpConnectsSoFar(const vector<int>& hosts) {
  long total = 0;
  for (int host : hosts) {
    setns(host, CLONE_NEWNET);
    std::ifstream snmp("/proc/thread-self/net/snmp");
    for (string line; getline(snmp, line);)
      if (line.rfind("Tcp: 1", 0) == 0) total += stol(split(line, ' ')[5]);
  }
  return total;
}

static void runRank(Backend& lib, Board& board, const vector<Op>& ops, int rank, int nranks) {
  if (rank == 0) lib.makeUniqueId(board.uniqueId, nranks);
  for (size_t k = 0; k < ops.size(); k++) {
    const Op& op = ops[k];
    vector<char> buffer(bufferBytes(op, nranks));
    pthread_barrier_wait(&board.line);
    board.spans[k][rank].start = now();
    if (op.name == "init") lib.init(board.uniqueId, rank, nranks);
    if (lib.supports(op.name)) runOp(lib, op, buffer.data(), rank, nranks);
    board.spans[k][rank].end = now();
    pthread_barrier_wait(&board.line);
    lib.checkAndCloseSubgroups();
  }
  lib.close();
}

// One fresh job. Returns seconds per iteration of each operation, or nothing if the job failed.
static vector<double> runJob(Backend& lib, const vector<int>& hosts, int perHost, bool scatter,
                             const vector<Op>& ops, int limitSeconds) {
  int nranks = hosts.size() * perHost;
  auto* board = static_cast<Board*>(
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board->line, &shared, nranks);

  vector<pid_t> running;
  for (int rank = 0; rank < nranks; rank++) {
    pid_t pid = fork();
    if (pid < 0) die("cannot fork");
    if (pid) {
      running.push_back(pid);
      continue;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int host = scatter ? rank % hosts.size() : rank / perHost;
    string name = "node" + to_string(host);
    if (setns(hosts[host], CLONE_NEWNET) || unshare(CLONE_NEWUTS) || sethostname(name.c_str(), name.size()))
      die("cannot enter " + name);
    for (int fd : hosts) close(fd);
    runRank(lib, *board, ops, rank, nranks);
    _Exit(0);
  }

  alarm(limitSeconds);
  bool ok = true;
  while (ok && !running.empty()) {
    int status = 0;
    pid_t pid = wait(&status);
    ok = pid > 0 && status == 0;
    if (pid < 0) fprintf(stderr, "yardstick: a job ran past its limit of %d s\n", limitSeconds);
    if (WIFSIGNALED(status)) fprintf(stderr, "yardstick: a rank died of signal %d\n", WTERMSIG(status));
    std::erase(running, pid);
  }
  alarm(0);
  for (pid_t pid : running) kill(pid, SIGKILL);
  for (pid_t pid : running) waitpid(pid, nullptr, 0);

  vector<double> seconds;
  for (size_t k = 0; ok && k < ops.size(); k++) {
    double first = 1e300, last = 0;
    for (int r = 0; r < nranks; r++)
      first = std::min(first, board->spans[k][r].start), last = std::max(last, board->spans[k][r].end);
    seconds.push_back((last - first) / ops[k].iterations);
  }
  munmap(board, sizeof(Board));
  return seconds;
}

struct Rival {
  string name;
  std::unique_ptr<Backend> lib;
  string results;
  bool failed = false;
};

// From NAME=PATH.
static Rival load(const string& text) {
  string name = text.substr(0, text.find('=')), path = text.substr(name.size() + 1);
  if (name.starts_with("nccl")) return {name, loadNccl(path, name == "nccl-nospin")};
  if (name.starts_with("rankwire")) return {name, loadRankwire(path, name == "rankwire-tls")};
  return {name, makeStar()};
}

static string toJson(const Rival& rival, const vector<Op>& ops, const vector<double>& seconds, long connects) {
  std::ostringstream json;
  json << R"({"lib": ")" << rival.name << R"(", "tcp_connects": )" << connects << R"(, "seconds": [)";
  for (size_t k = 0; k < ops.size(); k++) {
    if (k) json << ", ";
    if (rival.lib->supports(ops[k].name)) json << seconds[k];
    else json << "null";
  }
  return json.str() + "]}\n";
}

int main(int argc, char** argv) {
  vector<Rival> rivals;
  vector<Op> ops;
  vector<int> hosts;
  int perHost = 1, runs = 1, limit = 60;
  bool scatter = false;
  for (int i = 1; i + 1 < argc; i += 2) {
    string option = argv[i], value = argv[i + 1];
    vector<string> fields = split(value, ':');
    if (option == "--lib") rivals.push_back(load(value));
    else if (option == "--op") ops.push_back({fields.at(0), stoul(fields.at(1)), stoi(fields.at(2))});
    else if (option == "--host") hosts.push_back(open(value.c_str(), O_RDONLY));
    else if (option == "--per-host") perHost = stoi(value);
    else if (option == "--placement") scatter = value == "scatter";
    else if (option == "--runs") runs = stoi(value);
    else if (option == "--limit") limit = stoi(value);
    else die("no such option: " + option);
  }
  if (ops.size() > kMaxOps || hosts.size() * perHost > kMaxRanks)
    die("at most " + to_string(kMaxOps) + " operations and " + to_string(kMaxRanks) + " ranks");

  struct sigaction interrupt = {};
  interrupt.sa_handler = [](int) {};
  sigaction(SIGALRM, &interrupt, nullptr);

  // Run 0 warms the neighbour tables and is not counted.
  for (int run = 0; run <= runs; run++) {
    for (Rival& rival : rivals) {
      if (rival.failed) continue;
      long before = tcpConnectsSoFar(hosts);
      vector<double> seconds = runJob(*rival.lib, hosts, perHost, scatter, ops, limit);
      rival.failed = seconds.empty();
      if (run > 0 && !rival.failed) rival.results += toJson(rival, ops, seconds, tcpConnectsSoFar(hosts) - before);
    }
  }
  for (const Rival& rival : rivals)
    if (!rival.failed) fputs(rival.results.c_str(), stdout);
}
