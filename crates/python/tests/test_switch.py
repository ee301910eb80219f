"""`RANKWIRE_TORCH=1` on one host: how jobs start and end. Importing PyTorch is slow, so ranks are forks."""

import json
import os

import pytest

LAUNCHER = """
import ctypes, json, os, signal, tempfile, time, warnings
from datetime import timedelta
import torch, torch.distributed as dist

warnings.filterwarnings("ignore", "This process .* is multi-threaded")

def init(method=None, seconds=60):
    dist.init_process_group("gloo", method, timedelta(seconds=seconds))
    dist.barrier()

def launch(size, absent=()):
    '''Returns the rank in each child. The parent prints each one's exit code and stderr, and gets None.'''
    logs, pids = {}, {}
    for rank in sorted(set(range(size)) - set(absent)):
        logs[rank] = tempfile.TemporaryFile("w+")
        if not (pid := os.fork()):
            os.dup2(logs[rank].fileno(), 2)
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            return rank
        pids[rank] = pid
    codes = {rank: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for rank, pid in pids.items()}
    print(json.dumps([(codes[rank], os.pread(log.fileno(), 1 << 20, 0).decode()) for rank, log in logs.items()]))
"""


@pytest.fixture
def jobs(script, free_port):
    """`jobs(code)` gives, for each `launch` in the code, the exit code and the stderr of each rank."""

    def run(code, **env):
        env = dict(RANKWIRE_TORCH="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())) | env
        out, _ = script(LAUNCHER + code, **env).finish()
        return [[(code, without_lookups(log)) for code, log in json.loads(job)] for job in out.splitlines()]

    return run


def without_lookups(log):
    """The tests have no DNS, and PyTorch warns of that."""
    return "".join(line for line in log.splitlines(keepends=True) if "hostname of the client socket" not in line)


def test_a_job_that_ends_normally_prints_nothing_on_every_pytorch(jobs):
    code = """
for method, ending in [(m, e) for m in ("env://", "rankwire://") for e in ("exit", "destroy", "again")]:
    if (rank := launch(3)) is None:
        continue
    init(method)
    list(torch.utils.data.DataLoader(range(4), num_workers=1))
    if not (child := os.fork()):
        # Not sys.exit, in which PyTorch waits for threads that the child does not have.
        ctypes.CDLL(None).exit(3)
    os.waitpid(child, 0)
    dist.barrier()
    if ending == "again":
        # Rank 0's first store is still up when the others come back.
        time.sleep(0.3 * (rank == 0))
        dist.destroy_process_group()
        init(method)
    time.sleep(0.2 * rank)
    if ending == "destroy":
        dist.destroy_process_group()
        if method == "env://":
            os._exit(0)
    sys.exit()
"""
    assert jobs(code) == [[(0, "")] * 3] * 6


@pytest.mark.parametrize("method", ["env://", "rankwire://"])
def test_a_rank_that_dies_is_named_on_the_others(jobs, method):
    code = f"""
for ending in "kill", "raise", "finally", "status":
    if (rank := launch(3)) is None:
        continue
    init({method!r})
    if rank != 1:
        dist.barrier()
    # The others get through the first barrier.
    time.sleep(0.2)
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "status":
        sys.exit(7)
    try:
        raise MemoryError("out of room")
    finally:
        if ending == "finally":
            dist.destroy_process_group()
"""
    said = ["[peer-exited]", "MemoryError: out of room", "MemoryError: out of room", "exited with status 7"]
    for job, text in zip(jobs(code), said, strict=True):
        assert "rankwire:" not in job[1][1]
        for code, log in job[::2]:
            (report,) = [line for line in log.splitlines() if line.startswith("rankwire:")]
            assert code == 1 and report.startswith("rankwire: rank 1 ") and text in report, log


def test_ranks_that_never_come_and_settings_that_differ_are_named_on_every_pytorch(jobs):
    code = """
if (rank := launch(5, absent=[1, 4])) is not None:
    init(seconds=3)
if (rank := launch(2, absent=[0])) is not None:
    init(seconds=1)
if (rank := launch(2)) is not None:
    os.environ["NCCL_IB_DISABLE"] = str(rank)
    init()
"""
    said = ["ranks 1,4 of 5 did not reach", "rank 0 of 2 did not reach", "NCCL_IB_DISABLE"]
    for job, text in zip(jobs(code), said, strict=True):
        assert all(code == 1 and "StoreError" in log and text in log for code, log in job), job


def test_a_job_that_rankwire_cannot_serve_starts_without_it(jobs):
    code = """
for outsider in 0, 2:
    if (rank := launch(3)) is not None:
        if rank == outsider:
            module = sys.modules["torch.distributed.rendezvous"]
            module._create_c10d_store = module._create_c10d_store.__wrapped__
        init()
        sys.exit()
if launch(2) is not None:
    os.environ["RANKWIRE_LINK_TIMEOUT"] = "soon"
    init()
"""
    *mixed, misconfigured = jobs(code)
    for job, outsider in zip(mixed, (0, 2), strict=True):
        assert job.pop(outsider) == (0, "")
        assert all(code == 0 and "set RANKWIRE_TORCH=1" in log for code, log in job), job
    assert all(code == 0 and "RANKWIRE_LINK_TIMEOUT" in log for code, log in misconfigured), misconfigured


def test_the_keys_of_a_crashed_attempt_mislead_nobody(jobs):
    code = """
import subprocess
serve = "import sys, torch.distributed as d; s = d.TCPStore('localhost', int(sys.argv[1]), None, True)"
words = [sys.executable, "-uc", serve + "; print(); input()", os.environ["MASTER_PORT"]]
agent = subprocess.Popen(words, stdin=-1, stdout=-1)
agent.stdout.readline()
for size, absent, late in (3, [2], 0), (3, [], 0), (3, [], 1), (3, [0], 0), (2, [], 0), (3, [], 0):
    if (rank := launch(size, absent)) is not None:
        # As an agent ends the workers that wait for one which has crashed.
        signal.alarm(1 if absent else 0)
        time.sleep(0.3 * (rank == late))
        init()
        sys.exit()
agent.communicate(b"\\n")
"""
    attempts = jobs(code, TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    whole = [job for number, job in enumerate(attempts) if number not in (0, 3)]
    assert whole == [[(0, "")] * size for size in (3, 3, 2, 3)]


def test_rpc_starts(jobs):
    code = """
from torch.distributed import rpc
if (rank := launch(2)) is not None:
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
    assert rpc.rpc_sync(1 - rank, min, (3, 4)) == 3
    rpc.shutdown()
"""
    (job,) = jobs(code, TP_SOCKET_IFNAME="lo")
    assert all(code == 0 and "rankwire" not in log for code, log in job), job


def test_a_job_key_keeps_out_whoever_only_reads_the_store():
    from rankwire import Error, _native

    key = os.urandom(16).hex()
    invitation = _native.Job.invite(None, job_key=key)
    with pytest.raises(Error) as caught:
        _native.Job(0, 1, invitation, timeout=0.5)
    assert caught.value.cause == "wrong-job"
    _native.Job(0, 1, invitation, job_key=key).close()


def test_multiprocessing_spawn_works_on_every_pytorch(script, free_port, tmp_path):
    (program := tmp_path / "spawn.py").write_text("""
import os, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, fails):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    if fails and rank == 1:
        raise MemoryError("out of room")
    if fails:
        dist.barrier()

if __name__ == "__main__":
    mp.spawn(work, [False], 2)
    mp.start_processes(work, [False], 2, start_method="fork")
    os.write(2, b"and now a failure\\n")
    for process in mp.start_processes(work, [True], 2, join=False, start_method="fork").processes:
        process.join()
""")
    _, log = script(program, RANKWIRE_TORCH="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())).finish()
    normal, failing = without_lookups(log).split("and now a failure\n")
    assert normal == ""
    assert failing.startswith("rankwire: rank 1 ") and "MemoryError: out of room" in failing


@pytest.mark.parametrize(("switch", "said"), [("", ""), ("“1”", "cannot be loaded"), ("2", "neither 1 nor 0")])
def test_a_package_that_cannot_load_does_pytorch_no_harm(script, free_port, tmp_path, switch, said):
    (tmp_path / "rankwire.py").write_text("raise ImportError('made for another libc')")
    (program := tmp_path / "train.py").write_text("""
import os, torch.distributed as dist
before = dict(os.environ)
dist.init_process_group("gloo", rank=0, world_size=1)
assert os.environ == before
""")
    _, log = script(program, RANKWIRE_TORCH=switch, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())).finish()
    assert said in log and bool(without_lookups(log)) == bool(said)


def test_a_misspelt_switch_is_named(script):
    _, log = script("import torch", RANKWIRE_TORHC="1").finish()
    assert log.count("is not a setting") == 1 and "'RANKWIRE_TORHC'" in log
