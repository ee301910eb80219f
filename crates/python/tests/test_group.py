"""A group's calls, arguments and errors. Ranks are threads, which works only if waits release the GIL."""

import array
import ctypes
import math
import os
import pickle
import socket
import subprocess
import sys
from datetime import timedelta

import numpy
import pytest

import rankwire
from rankwire import Group

SIZES = [0, 1, 1000, 3 << 20]


def block(rank, size):
    return numpy.random.default_rng(rank).bytes(size)


def raised(cause, call, *args, **options):
    with pytest.raises(rankwire.Error) as caught:
        call(*args, **options)
    assert caught.value.cause == cause, caught.value
    return caught.value


@pytest.fixture
def alone():
    with Group.join(0, 1) as group:
        yield group


def test_ranks_know_their_places(job):
    def work(group):
        assert (group.size, group.hosts, group.host_index, group.local_ranks) == (3, [[0, 1, 2]], 0, [0, 1, 2])
        assert group.party(2)[:3] == (2, socket.gethostname(), os.getpid())
        return group.rank, group.local_rank

    assert job(3, work) == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize("size", SIZES)
def test_collectives_on_bytes(job, size):
    def work(group):
        assert group.allgather(block(group.rank, size * group.rank)) == [block(r, size * r) for r in range(3)]
        assert group.broadcast(block(7, size) if group.rank == 2 else None, root=2) == block(7, size)
        assert group.broadcast(block(group.rank, size)) == block(0, size)
        group.barrier()

    job(3, work)


@pytest.mark.parametrize("size", SIZES)
def test_collectives_in_place(job, size):
    def work(group):
        own = bytearray(block(group.rank, size))
        rows = numpy.zeros((3, size), numpy.uint8)
        rows[group.rank] = numpy.frombuffer(own, numpy.uint8)
        group.allgather_into(rows)
        assert rows.tobytes() == b"".join(block(r, size) for r in range(3))
        group.broadcast_into(own, 1)
        assert own == block(1, size)
        swapped = bytearray().join(block(3 * group.rank + to, size) for to in range(3))
        group.alltoall_into(swapped)
        assert swapped == b"".join(block(3 * sender + group.rank, size) for sender in range(3))
        uneven = bytearray([b"a..", b".bb"][group.rank] if group.rank < 2 else b"...")
        group.allgather_into(uneven, [1, 2, 0])
        assert uneven == b"abb"

    job(3, work)


@pytest.mark.parametrize("size", SIZES)
def test_messages(job, size):
    def work(group):
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        group.send(block(group.rank, size), after, tag=-5)
        group.send(b"second", after)
        room = bytearray(8)
        assert raised("invalid-argument", group.recv_into, bytearray(2), before).evidence.length == 6
        assert group.recv_into(room, before) == (6, before) and room[:6] == b"second"
        assert group.recv(tag=-5) == (block(before, size), before)

    job(3, work)


def test_subgroups(job):
    def work(group):
        with group.split(group.rank % 2, key=-group.rank) as half:
            assert half.allgather(b"%d" % group.rank) == [[b"2", b"0"], [b"3", b"1"]][group.rank % 2]
        assert (group.split(None if group.rank else 1) is None) == bool(group.rank)
        if group.rank:
            assert group.among(range(3, 0, -1)).broadcast(b"%d" % group.rank) == b"3"
            assert group.shrink({0}).allgather(b"%d" % group.rank) == [b"1", b"2", b"3"]
        group.barrier()

    job(4, work)


def test_grow(threads):
    id = rankwire.unique_id()

    def rank(number):
        with Group.from_id(id, 1, 2) if number else Group.join(0, 1).grow(2, id) as group:
            return group.allgather(b"%d" % number)

    assert threads(2, rank) == [[b"0", b"1"]] * 2


def test_an_address_a_key_and_tls(threads, free_port):
    root = f"127.0.0.1:{free_port()}"
    options = dict(root=root, job_key=os.urandom(16).hex(), encrypt=True, timeout=timedelta(seconds=20))
    assert threads(2, lambda rank: Group.join(rank, 2, **options).allgather(b"x")) == [[b"x", b"x"]] * 2


def test_the_launchers_variables(script):
    code = "with rankwire.Group.from_launcher() as group: print(group.allgather(b'%d' % group.rank))"
    job = dict(OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="2", PMIX_NAMESPACE=os.urandom(8).hex())
    ranks = [script(code, OMPI_COMM_WORLD_RANK=str(rank), **job) for rank in range(2)]
    assert [rank.finish() for rank in ranks] == [("[b'0', b'1']\n", "")] * 2


def test_any_contiguous_buffer_will_do(alone):
    for data in array.array("d", [1.5]), (ctypes.c_int * 2)(1, 2), numpy.array(1.5), memoryview(b"abc")[1:]:
        assert alone.allgather(data) == [memoryview(data).tobytes()]
    resizable = bytearray(2)
    alone.allgather_into(resizable)
    resizable.append(0)


def test_bad_arguments_are_refused_and_harm_nothing(alone):
    for call, args in [
        (alone.send, (b"", 1)),
        (alone.send, (b"", -1)),
        (alone.send, (b"", 0, 1 << 70)),
        (alone.broadcast, (None, 0)),
        (alone.broadcast, (b"", 9)),
        (alone.allgather_into, (bytearray(2), [3])),
        (alone.party, (4,)),
        (Group.join, (2, 2)),
        (Group.from_id, (b"short", 0, 1)),
        (Group.from_id, (bytes(128), 0, 2)),
    ]:
        raised("invalid-argument", call, *args)
    with pytest.raises(TypeError, match="bytes-like"):
        alone.allgather("text")
    with pytest.raises(BufferError, match="not writable"):
        alone.allgather_into(b"frozen")
    with pytest.raises(ValueError, match="contiguous"):
        alone.allgather(numpy.arange(4)[::2])
    assert alone.allgather(b"fine") == [b"fine"]
    alone.close()
    assert "closed" in str(raised("invalid-argument", alone.barrier))


def test_options_are_checked():
    Group.join(0, 1, timeout=math.inf, root=None, settings={"NCCL_SOCKET_RCVBUF": 1 << 20}).close()
    assert "-3" in str(raised("bad-setting", Group.join, 0, 1, timeout=-3))
    assert "RANKWIRE_TIMEOUT" in raised("bad-setting", Group.join, 0, 1, settings={"RANKWIRE_TIMEOT": 1}).advice
    for wrong in {"timeot": 1}, {"timeot": None}, {"job_key": b"bytes"}:
        with pytest.raises(TypeError, match=next(iter(wrong))):
            Group.join(0, 1, **wrong)


def test_errors_carry_their_data_to_other_processes(threads):
    id = rankwire.unique_id(timeout=0.5)
    for error in threads(2, lambda rank: raised("missing-ranks", Group.from_id, id, 2 * rank, 5, timeout=0.5)):
        assert (error.ranks, error.phase) == ([1, 3, 4], "join")
        assert str(error).startswith(error.summary)
        copy = pickle.loads(pickle.dumps(error))
        assert (str(copy), vars(copy)) == (str(error), vars(error))


def test_kernel_evidence_is_data():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        root = f"127.0.0.1:{closed.getsockname()[1]}"
        error = raised("refused", Group.join, 1, 2, root=root, job_key="key", timeout=0.3)
    assert (error.peer.address, error.evidence.errno) == (root, 111)
    assert error.evidence.attempts > 0 and error.evidence.elapsed > 0


def test_settings_that_must_agree(threads):
    id = rankwire.unique_id()
    errors = threads(2, lambda r: raised("settings-mismatch", Group.from_id, id, r, 2, must_agree={"batch": 32 << r}))
    assert all("batch" in str(error) and "64" in str(error) for error in errors)


def test_an_exception_in_the_block_reaches_the_other_ranks(job):
    def work(group):
        if group.rank == 0:
            return str(raised("aborted", group.recv, 1)), raised("aborted", group.check).ranks
        with pytest.raises(KeyError), group:
            raise KeyError("shard 9")

    message, ranks = job(2, work)[0]
    assert "KeyError: 'shard 9'" in message and ranks == [1]


def test_the_selector():
    assert rankwire.select_interface(interfaces="=lo")[:3] == ("lo", "127.0.0.1", socket.if_nametoindex("lo"))
    assert "absent0" in str(raised("no-interface", rankwire.select_interface, interfaces="absent0"))
    selected, skipped = rankwire.interfaces(interfaces="absent0")
    assert (selected, skipped["lo"]) == ([], "does not match the setting")


def test_the_stubs_match_the_module(tmp_path):
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "rankwire._native"], cwd=tmp_path, check=True)
