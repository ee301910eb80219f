"""Living in somebody's process: signals, logs, fork and exit."""

import logging
import os
import signal
import socket
import time

import pytest

import rankwire
from rankwire import Group

JOIN = "group = rankwire.Group.from_id(bytes.fromhex(sys.argv[1]), 1, 2)\n"


def interrupt(process):
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)


def pester(port):
    """Makes a listener's own thread log a stranger."""
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\nHost: example\r\n\r\n" * 4)


def wait_for_listener(address):
    host, port = address.split(":")
    for _ in range(3000):
        with socket.socket() as caller:
            if caller.connect_ex((host, int(port))) == 0:
                return
        time.sleep(0.01)
    pytest.fail(f"nothing listens at {address}")


@pytest.fixture
def pair(script):
    """`pair(code)` gives rank 0, and a process that runs `code` with rank 1 as `group`."""

    def start(code, **env):
        id = rankwire.unique_id()
        process = script(JOIN + code, id.hex(), **env)
        return Group.from_id(id, 0, 2), process

    return start


def test_ctrl_c_ends_a_join(script):
    process = script("print('waiting'); rankwire.Group.from_id(rankwire.unique_id(), 0, 2, timeout='none')")
    interrupt(process)
    assert "KeyboardInterrupt" in process.finish(-signal.SIGINT)[1]


def test_ctrl_c_in_a_collective_tells_the_other_ranks(pair):
    group, process = pair("print('waiting'); group.allgather(bytes(1 << 20))")
    interrupt(process)
    with pytest.raises(rankwire.Error, match="KeyboardInterrupt") as caught:
        group.recv(1)
    assert (caught.value.cause, caught.value.ranks) == ("aborted", [1])
    process.finish(-signal.SIGINT)


def test_an_interrupted_receive_loses_nothing(pair):
    group, process = pair(
        "try: print('waiting'); group.recv(0)\nexcept KeyboardInterrupt: group.barrier(); print(group.recv(0))"
    )
    interrupt(process)
    group.barrier()
    group.send(b"kept", 1)
    assert process.finish()[0] == "(b'kept', 0)\n"


@pytest.mark.parametrize("is_subgroup", [False, True])
def test_ctrl_c_ends_a_close_that_waits_for_a_stopped_peer(pair, is_subgroup):
    world, stopped = pair("part = group.split(0); group.barrier(); input()")
    part = world.split(0)
    world.barrier()
    group, other = (part, world) if is_subgroup else (world, part)
    stopped.send_signal(signal.SIGSTOP)
    group.send(bytes(8 << 20), 1)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            group.close()
    finally:
        signal.signal(signal.SIGALRM, previous)
        stopped.send_signal(signal.SIGCONT)
    other.close()


def test_a_handler_that_returns_does_not_end_the_wait(pair):
    group, process = pair(
        "import signal; signal.signal(signal.SIGINT, lambda *_: print('handled'))\n"
        "print('waiting'); print(group.broadcast())"
    )
    interrupt(process)
    assert process.stdout.readline() == "handled\n"
    group.broadcast(b"late")
    assert process.finish()[0] == "b'late'\n"


def test_ctrl_c_ends_the_command(script):
    process = script("from rankwire.__main__ import main; print('waiting'); main()", "listen", "127.0.0.1:0")
    interrupt(process)
    assert "Traceback" not in process.finish(-signal.SIGINT)[1]


def test_logs_come_while_no_call_is_made(caplog, free_port):
    port = free_port()
    id = rankwire.unique_id(port_range=f"{port}-{port}")
    pester(port)
    deadline = time.monotonic() + 10
    while not caplog.records and time.monotonic() < deadline:
        time.sleep(0.01)
    assert caplog.record_tuples[0][:2] == ("rankwire", logging.WARNING)
    assert "[stranger]" in caplog.text
    Group.from_id(id, 0, 1).close()


def test_the_loggers_level_chooses_what_is_logged(caplog, job):
    job(2, Group.barrier)
    assert not caplog.records
    caplog.set_level(logging.INFO, "rankwire")
    job(2, Group.barrier)
    assert {record.levelname for record in caplog.records} == {"INFO"}


@pytest.mark.parametrize("setup", ["", "import logging; logging.basicConfig(); "])
def test_rankwire_log_works_however_logging_is_set_up(script, setup):
    id = rankwire.unique_id()
    process = script(setup + JOIN, id.hex(), RANKWIRE_LOG="info")
    Group.from_id(id, 0, 2).close()
    log = process.finish()[1]
    assert "rank" in log and log.startswith("INFO:rankwire:") == bool(setup)


def test_a_forked_child_has_dead_copies_and_can_make_its_own(pair):
    group, process = pair("""
import os, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about any fork beside a thread
if not os.fork():
    try: group.barrier()
    except rankwire.Error as error: print("fork" in error.summary)
    print(rankwire.Group.join(0, 1).allgather(b"child"))
    sys.exit()
print(os.wait()[1], group.allgather(b"parent"))
""")
    assert group.allgather(b"") == [b"", b"parent"]
    assert process.finish() == ("True\n[b'child']\n0 [b'', b'parent']\n", "")


def test_a_group_left_open_at_exit_delivers_what_it_sent(pair):
    group, process = pair("group.send(bytes(8 << 20), 0)")
    time.sleep(0.2)
    assert group.recv(1) == (bytes(8 << 20), 1)
    assert process.finish() == ("", "")


def test_exit_with_a_daemon_thread_in_a_call(pair):
    _group, process = pair(
        "import threading, time; threading.Thread(target=group.recv, daemon=True).start(); time.sleep(0.1)\n"
        "class Slow:\n  def __del__(self, sleep=time.sleep): sleep(0.2)\nslow = Slow()"
    )
    assert process.finish() == ("", "")


def test_nothing_is_left_behind(job):
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    job(2, Group.barrier)
    before = held()
    for _ in range(30):
        job(2, lambda group: group.split(0).allgather(b"x"))
    time.sleep(0.2)
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_ctrl_c_and_other_threads_work_while_a_join_waits_for_its_turn(script, free_port):
    root = f"127.0.0.1:{free_port()}"
    holder = script("rankwire.Group.join(0, 2, root=sys.argv[1], job_key='k', name='first')", root)
    wait_for_listener(root)
    process = script(
        "import threading; threading.Timer(0.3, print, ['waiting']).start()\n"
        "rankwire.Group.join(0, 2, root=sys.argv[1], job_key='k', name='second', timeout='none')",
        root,
    )
    interrupt(process)
    assert "KeyboardInterrupt" in process.finish(-signal.SIGINT)[1]
    assert holder.poll() is None


def test_ctrl_c_in_a_log_handler_cannot_drop_a_finished_receive(script):
    process = script("""
import logging, os, threading
busy, over = threading.Event(), threading.Event()
class Handler(logging.Handler):
    def handle(self, record):
        if threading.current_thread() is threading.main_thread() and not over.is_set():
            raise KeyboardInterrupt
        busy.set(), over.wait()
def warn():
    try: rankwire._native.launch()
    except rankwire.Error: pass
group = rankwire.Group.join(0, 1)
group.send(b"kept", 0)
logging.getLogger("rankwire").addHandler(Handler())
os.environ["RANKWIRE_KEY"] = "is no setting"
# The first record keeps the courier busy, so the second is still queued when the receive ends.
warn(), busy.wait(), warn()
try: print(group.recv(0))
finally: over.set()
""")
    assert process.finish()[0] == "(b'kept', 0)\n"


def test_a_call_with_no_memory_raises_and_loses_nothing(pair):
    group, process = pair("""
import itertools, resource
def cause(call):
    try: call()
    except rankwire.Error as error: return error.cause
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (32 << 20), -1))
print(cause(lambda: group.recv(0)), cause(lambda: group.allgather_into(bytearray(), itertools.repeat(0))))
resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
print(len(group.recv(0)[0]) >> 20)
""")
    group.send(bytes(100 << 20), 1)
    assert process.finish()[0] == "limit-exceeded limit-exceeded\n100\n"
