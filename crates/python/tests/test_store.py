"""The store, as PyTorch's Python and C++ see it."""

import gc
import math
import os
import random
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwire
from rankwire.torch import Store

BRIEF = timedelta(milliseconds=5)
KEYS = ["a", "b", "counter", "", "a/b", "ключ"]
QUEUES = ["queue", "other queue"]
VALUES = ["", "0", "7", "-12", "text", "ü", b"\x00\xff", b"x" * 70_000, b"y" * 200_000]
NUMBERS = ["0", "7", "-12", "1099511627776"]


@pytest.fixture
def stores(threads):
    """`stores(n)` gives the store of each rank of a new job."""
    made = []

    def make(size):
        id = rankwire.unique_id()
        made.extend(threads(size, lambda rank: Store(rankwire.Group.from_id(id, rank, size))))
        return made[-size:]

    yield make
    for store in reversed(made):
        store.close()


@pytest.fixture
def address(free_port):
    """The options with which a store is served on loopback."""
    return {"root": f"127.0.0.1:{free_port()}", "job_key": os.urandom(16).hex()}


def random_call(rng):
    """A method and its arguments. Only the counter is added to, since TCPStore drops a client that adds to text."""
    key, keys, queue = rng.choice(KEYS), rng.choices(KEYS, k=rng.randint(1, 3)), rng.choice(QUEUES)

    def value(key):
        return rng.choice(NUMBERS if key == "counter" else VALUES)

    calls = [
        ("set", key, value(key)),
        ("get", key),
        ("add", "counter", rng.choice([0, 1, -5, 1 << 40])),
        ("compare_set", key, rng.choice(["", value(key)]), value(key)),
        ("check", keys),
        ("wait", keys),
        ("wait", keys, BRIEF),
        ("delete_key", key),
        ("append", rng.choice(KEYS[:2]), value("a")),
        ("multi_get", keys),
        ("multi_set", keys, [value(key) for key in keys]),
        ("num_keys",),
        ("has_extended_api",),
        ("list_keys",),
        ("queue_push", queue, value(queue)),
        ("queue_pop", queue, rng.random() < 0.5),
        ("queue_len", queue),
        ("check", [queue]),
    ]
    return rng.choice(calls)


def answer(store, method, *args):
    try:
        result = getattr(store, method)(*args)
    except dist.QueueEmptyError:
        return "empty"
    except dist.DistStoreError:
        return "timed out"
    return sorted(result) if method == "list_keys" else result


@pytest.mark.parametrize("through_cpp", [False, True])
@pytest.mark.parametrize(("seed", "has_group"), [(0, True), (1, True), (2, True), (3, False)])
def test_the_answers_are_those_of_tcpstore(stores, address, seed, has_group, through_cpp):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    real = [server, dist.TCPStore("127.0.0.1", server.port)]
    ours = held = stores(2) if has_group else [Store.serve(**address), Store.connect(**address)]
    if through_cpp:
        real, ours = ([dist.PrefixStore("prefix", store) for store in each] for each in (real, held))
    rng, seen = random.Random(seed), set()
    for step in range(500):
        rank, (method, *args) = rng.randrange(2), random_call(rng)
        # Only a call that must time out is given so little time, or a busy machine would fail the test.
        blocks = {"get": args[:1], "wait": args and args[0], "multi_get": args and args[0], "queue_pop": args[:1]}
        must_time_out = method in blocks and not real[rank].check(blocks[method])
        if method == "wait" and not must_time_out:
            args[1:] = [timedelta(seconds=30)] * len(args[1:])
        answers = []
        for store in real[rank], ours[rank]:
            store.set_timeout(BRIEF if must_time_out else timedelta(seconds=30))
            answers.append(answer(store, method, *args))
            # A write need not wait for an answer, so see it through before the other rank calls.
            store.set_timeout(timedelta(seconds=30))
            store.check(["a"])
        assert answers[1] == answers[0], (step, method, args)
        seen.add("timed out" if answers[0] == "timed out" else method)
    assert {"timed out", "get", "multi_get", "compare_set"} <= seen


def test_cpp_keeps_a_store_alive_and_has_clones_and_barriers(address):
    prefixed = dist.PrefixStore("p", Store.serve(**address))
    gc.collect()
    prefixed.barrier("alone", 1)
    clone = prefixed.clone()
    clone.set_timeout(timedelta(seconds=77))
    assert prefixed.timeout != clone.timeout
    del prefixed
    for store in clone, clone.underlying_store:
        with pytest.raises(dist.DistStoreError):
            store.barrier("lonely", 9, BRIEF)
    clone.underlying_store.barrier("alone", 1)
    clone.set("key", "value")
    clone.check(["key"])
    assert Store.connect(**address).get("p/key") == b"value"


def test_python_sees_what_cpp_has_just_written(stores):
    store = stores(2)[1]
    prefixed = dist.PrefixStore("p", store)
    for step in range(300):
        value = str(step).encode() * (1 if step % 30 else 1 << 20)
        prefixed.set("key", value)
        assert store.get("p/key") == value


def test_a_cpp_thread_is_answered_while_python_holds_the_gil(script, address):
    code = """
import ctypes, threading, torch.distributed as dist
from rankwire.torch import Store
prefixed = dist.PrefixStore("p", Store.connect(root=sys.argv[1], job_key=sys.argv[2]))
# With no forced switches, we get the GIL back only when the thread has released it, inside the pop.
sys.setswitchinterval(1000)
threading.Thread(target=prefixed.queue_pop, args=["queue"]).start()
print("holding")
# A call through PyDLL keeps the GIL.
ctypes.PyDLL(None).getchar()
"""
    store = Store.serve(**address)
    holder = script(code, *address.values())
    assert holder.stdout.readline() == "holding\n"
    time.sleep(0.5)
    # A pop is a wait and then a second call, which a store that needs the GIL would never make.
    store.queue_push("p/queue", "item")
    deadline = time.monotonic() + 30
    while store.queue_len("p/queue") and time.monotonic() < deadline:
        time.sleep(0.01)
    assert store.queue_len("p/queue") == 0
    holder.finish()


def test_the_bridge_admits_no_other_process(stores, script):
    (store,) = stores(1)
    code = """
import socket
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as bridge:
    try:
        bridge.sendall(b"\\x0dping")
        print(bridge.recv(4))
    except ConnectionError:
        print(b"")
"""
    assert script(code, store.host, store.port).finish()[0] == "b''\n"
    with socket.create_connection((store.host, store.port)) as bridge:
        bridge.sendall(b"\x0dping")
        assert bridge.recv(4) == b"ping"


def test_a_failure_that_cpp_meets_is_shown_once(capfd):
    group = rankwire.Group.join(0, 1)
    store = Store(group)
    prefixed = dist.PrefixStore("p", store)
    prefixed.set("too long", b"x" * (33 << 20))
    with pytest.raises(dist.DistStoreError):
        prefixed.check(["too long"])
    assert not prefixed.check(["too long"])
    assert capfd.readouterr().err.count("[limit-exceeded]") == 1
    group.abort("out of room")
    for _ in range(2):
        with pytest.raises(dist.DistStoreError):
            prefixed.check(["key"])
    assert capfd.readouterr().err.count("out of room") == 1
    with pytest.raises(dist.DistError):
        prefixed.add("key", 1)
    with pytest.raises(rankwire.Error, match="out of room"):
        store.add("key", 1)


def test_a_barrier_waits_for_every_rank(stores, threads):
    ranks = stores(3)

    def arrive(rank):
        time.sleep(0.05 * rank)
        ranks[rank].add("arrived", 1)
        ranks[rank].barrier("gate", 3)
        return ranks[rank].get("arrived")

    assert threads(3, arrive) == [b"3"] * 3
    with pytest.raises(dist.DistStoreError):
        ranks[1].barrier("lonely", 2, BRIEF)


def test_a_thread_that_waits_holds_up_no_other(stores, threads):
    store = stores(2)[1]
    calls = [lambda: store.get("late"), lambda: time.sleep(0.1) or store.set("late", "here")]
    assert threads(2, lambda thread: calls[thread]()) == [b"here", None]


def test_a_timeout_is_pytorchs_error_and_ours_and_names_the_key(stores):
    store = stores(2)[1]
    with pytest.raises(dist.DistStoreError, match="never set") as caught:
        store.wait(["never set"], BRIEF)
    assert isinstance(caught.value, rankwire.Error)


def test_adding_to_text_fails_one_call(stores):
    store = stores(2)[1]
    store.set("text", "abc")
    with pytest.raises(dist.DistStoreError):
        store.add("text", 1)
    assert store.get("text") == b"abc"


def test_ctrl_c_ends_a_wait_and_loses_nothing(stores):
    store = stores(2)[1]
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            store.queue_pop("queue")
    finally:
        signal.signal(signal.SIGALRM, previous)
    store.queue_push("queue", "kept")
    assert store.queue_pop("queue", False) == b"kept"


def test_rank_and_size_in_the_url_beat_the_launchers(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "8")
    store, rank, size = next(dist.rendezvous("rankwire://", 0, 1))
    assert (rank, size, store.add("n", 2)) == (0, 1, 2)


def test_the_timeout_of_a_rendezvous_is_its_stores():
    store, _, _ = next(dist.rendezvous("rankwire://", 0, 1, timeout=timedelta(seconds=7.5)))
    assert store.timeout == timedelta(seconds=7.5)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("rankwire://", "no launcher"),
        ("rankwire://?rank=x&world_size=1", "rank"),
        ("rankwire://?rank=0&worldsize=1", "worldsize"),
        ("rankwire://host:70000?rank=0&world_size=1", "70000"),
        ("rankwire:///tmp/file?rank=0&world_size=1", "/tmp/file"),
    ],
)
def test_a_bad_url_is_named(url, message):
    with pytest.raises((ValueError, rankwire.Error), match=message):
        next(dist.rendezvous(url))


def test_process_groups_one_after_another_leave_nothing_behind():
    def once():
        dist.init_process_group("gloo", init_method="rankwire://", rank=0, world_size=1)
        dist.destroy_process_group()
        return len(os.listdir("/proc/self/fd"))

    first = once()
    assert [once() for _ in range(5)][-1] <= first


RANK = """
import torch.distributed as dist
store, rank, _ = next(dist.rendezvous("rankwire://", int(sys.argv[1]), 2))
"""


def test_rank_0_serves_a_slower_rank_as_it_exits(script, monkeypatch):
    monkeypatch.setenv("RANKWIRE_JOB_KEY", os.urandom(16).hex())
    first = script(RANK + "store.set('last', 'words'); print('exiting')", 0)
    store, _, _ = next(dist.rendezvous("rankwire://", 1, 2))
    assert first.stdout.readline() == "exiting\n"
    time.sleep(0.7)
    assert store.get("last") == b"words"
    store.close()
    assert first.finish() == ("", "")


def test_a_rank_that_raises_is_named_to_those_that_wait(script, monkeypatch):
    monkeypatch.setenv("RANKWIRE_JOB_KEY", os.urandom(16).hex())
    failing = script(RANK + "store.get('go'); raise MemoryError('out of room')", 1)
    store, _, _ = next(dist.rendezvous("rankwire://", 0, 2))
    store.set("go", "")
    store.set_timeout(timedelta(seconds=30))
    with pytest.raises(dist.DistError, match="MemoryError: out of room") as caught:
        store.get("its address")
    assert (caught.value.cause, caught.value.ranks) == ("aborted", [1])
    failing.finish(1)


def test_a_served_store_outlives_a_client_that_is_killed(script, address):
    store = Store.serve(**address)
    code = """
from rankwire.torch import Store
store = Store.connect(root=sys.argv[1], job_key=sys.argv[2])
store.set("last", "words")
store.get("never")
"""
    client = script(code, *address.values())
    assert store.get("last") == b"words"
    client.kill()
    client.finish(-signal.SIGKILL)
    assert Store.connect(**address).add("after", 1) == 1
    store.close()


def test_gloo_runs_on_a_served_store(threads, address):
    def rank(number):
        store = (Store.connect if number else Store.serve)(**address)
        gloo, tensor = dist.ProcessGroupGloo(store, number, 3), torch.tensor([number + 1])
        gloo.allreduce([tensor]).wait()
        store.close()
        return tensor.item()

    assert threads(3, rank) == [6] * 3


def test_the_default_process_group_keeps_its_store_alive_and_no_longer(address):
    for _ in range(2):
        dist.init_process_group("gloo", store=Store.serve(**address), rank=0, world_size=1)
        try:
            gc.collect()
            dist.barrier(dist.new_group())
            assert Store.connect(**address).num_keys() > 0
        finally:
            dist.destroy_process_group()


def test_a_store_takes_its_timeout_from_the_settings(address):
    with pytest.raises(dist.DistStoreError, match=address["root"]) as caught:
        Store.connect(**address, timeout=0.1)
    assert caught.value.cause == "refused"
    server = Store.serve(**address)
    timeouts = [Store.connect(**address, timeout=seconds).timeout for seconds in (7, math.inf)]
    assert [server.timeout, *timeouts] == [timedelta(seconds=30), timedelta(seconds=7), timedelta()]


def test_set_timeout_bounds_a_call_that_waits_for_no_key(script, address):
    code = "from rankwire.torch import Store\nstore = Store.serve(root=sys.argv[1], job_key=sys.argv[2])\ninput()"
    server = script(code, *address.values())
    store = Store.connect(**address, timeout=math.inf)
    assert store.add("n", 1) == 1
    server.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    store.set_timeout(BRIEF)
    with pytest.raises(dist.DistStoreError) as caught:
        store.add("n", 1)
    assert caught.value.cause == "peer-stalled"


def test_a_server_waits_for_a_slower_client_as_it_exits(script, address):
    code = """
from rankwire.torch import Store
store = Store.serve(root=sys.argv[1], job_key=sys.argv[2])
store.barrier("both", 2)
print("exiting")
"""
    server, store = script(code, *address.values()), Store.connect(**address)
    store.barrier("both", 2)
    assert server.stdout.readline() == "exiting\n"
    time.sleep(0.7)
    assert store.get("both") == b"2"
    store.close(1.0)
    assert server.finish() == ("", "")


def test_a_store_is_freed_with_its_last_reference_though_it_was_cloned(address):
    gc.disable()
    try:
        for _ in range(2):
            assert Store.serve(**address).clone().clone().add("n", 1) == 1
    finally:
        gc.enable()


def test_the_environment_may_change_on_another_thread(script):
    code = """
import os, threading, time
from rankwire._native import Store

def change():
    while True:
        os.environ.update({f"X{n}": str(time.time()) for n in range(300)})
        for n in range(300):
            del os.environ[f"X{n}"]

server = Store.serve(name=str(os.getpid()))
threading.Thread(target=change, daemon=True).start()
until = time.monotonic() + 3
while time.monotonic() < until:
    Store.connect(name=str(os.getpid()))
"""
    assert script(code).finish() == ("", "")
