"""The real NCCL socket layer as a command, for differential and interop tests. Needs no GPU.

nccl_peer.py LIBNCCL COMMAND, where COMMAND is one of:

  ifaces                       what NCCL selects under the current NCCL_* settings
  survey                       ifaces for each line of NAME=VALUE words on stdin, each ended by "--"
  listen ADDR MAGIC TYPE       accept one connection, echo 4 bytes; prints its address first
  dial ADDR MAGIC TYPE         connect, send "ping", print the 4 bytes that come back
  rank RANK NRANKS [SECONDS]   join the job at NCCL_COMM_ID, then barriers for SECONDS

TYPE is NCCL's number: 1 bootstrap, 2 proxy, 3 net-socket, 4 net-ib, 5 ras.
Set NCCL_DEBUG=WARN or INFO to see what NCCL logs.
"""

import ctypes as c
import os
import re
import subprocess
import sys
import time

VERSION = 23207
# Field offsets of ncclComm in that release, as in benches/yardstick/nccl.cc.
SHARED_RES, BOOTSTRAP, RANK, NRANKS, ABORT_FLAG = 0x88, 0x7120, 0x120F28, 0x120F2C, 0x1220B0
ADDRESS_BYTES, SOCKET_BYTES, MAX_IFS = 28, 4096, 16


class Nccl:
    """Calls NCCL's unexported functions, which its symbol table locates."""

    def __init__(self, path: str) -> None:
        table = subprocess.check_output(["nm", "-C", "--defined-only", path], text=True)
        rows = re.findall(r"^(\w+) [tTW] (\w+)(?:\(.*\))?$", table, re.M)
        self.offsets = {name: int(offset, 16) for offset, name in rows}
        self.library = c.CDLL(path)
        version = c.c_int()
        self.library.ncclGetVersion(c.byref(version))
        if version.value != VERSION:
            sys.exit(f"{path} is NCCL {version.value}, and the offsets here are for {VERSION}")
        anchor = c.cast(self.library.ncclGetVersion, c.c_void_p).value or 0
        self.base = anchor - self.offsets["ncclGetVersion"]
        self("ncclInitEnv")

    def unchecked(self, name: str, *args: object) -> int:
        return int(c.CFUNCTYPE(c.c_int)(self.base + self.offsets[name])(*args))

    def __call__(self, name: str, *args: object) -> None:
        if code := self.unchecked(name, *args):
            print(f"{name} returned {code}", file=sys.stderr, flush=True)
            os._exit(1)

    def show(self, address: object) -> str:
        text = c.create_string_buffer(2048)
        self.unchecked("ncclSocketToString", address, text, 1)
        return text.value.decode()

    def socket(self, text: str, magic: str, kind: str) -> c.Array[c.c_char]:
        address, sock = c.create_string_buffer(ADDRESS_BYTES), c.create_string_buffer(SOCKET_BYTES)
        self("ncclSocketGetAddrFromString", address, text.encode())
        self("ncclSocketInit", sock, address, c.c_uint64(int(magic, 0)), int(kind), None, 0, 0)
        return sock


def ifaces(nccl: Nccl) -> None:
    names, addresses = c.create_string_buffer(16 * MAX_IFS), c.create_string_buffer(ADDRESS_BYTES * MAX_IFS)
    count = c.c_int()
    nccl("ncclFindInterfaces", names, addresses, 16, MAX_IFS, c.byref(count))
    for i in range(count.value):
        name = names.raw[16 * i : 16 * i + 16].split(b"\0")[0].decode()
        print(name, nccl.show(c.byref(addresses, ADDRESS_BYTES * i)).split("<")[0])


def survey(nccl: Nccl) -> None:
    for line in sys.stdin:
        settings = dict(word.split("=", 1) for word in line.split())
        os.environ.update(settings)
        ifaces(nccl)
        print("--")
        for name in settings:
            del os.environ[name]


def listen(nccl: Nccl, text: str, magic: str, kind: str) -> None:
    listener, address = nccl.socket(text, magic, kind), c.create_string_buffer(ADDRESS_BYTES)
    nccl("ncclSocketListen", listener)
    nccl("ncclSocketGetAddr", listener, address)
    print(nccl.show(address), flush=True)
    sock, data = c.create_string_buffer(SOCKET_BYTES), c.create_string_buffer(4)
    nccl("ncclSocketInit", sock, None, c.c_uint64(0), 0, None, 0, 0)
    nccl("ncclSocketAccept", sock, listener, 1)
    nccl("ncclSocketRecv", sock, data, 4)
    nccl("ncclSocketSend", sock, data, 4)


def dial(nccl: Nccl, text: str, magic: str, kind: str) -> None:
    sock, data = nccl.socket(text, magic, kind), c.create_string_buffer(b"ping", 4)
    nccl("ncclSocketConnect", sock)
    nccl("ncclSocketSend", sock, data, 4)
    nccl("ncclSocketRecv", sock, data, 4)
    print(data.raw.decode())


def rank(nccl: Nccl, rank_text: str, nranks_text: str, seconds: str = "0") -> None:
    me, nranks = int(rank_text), int(nranks_text)
    unique_id, comm = c.create_string_buffer(128), c.create_string_buffer(0x200000)
    shared, abort_flag = c.create_string_buffer(0x10000), c.c_uint32()
    c.c_void_p.from_buffer(comm, SHARED_RES).value = c.addressof(shared)
    c.c_void_p.from_buffer(comm, ABORT_FLAG).value = c.addressof(abort_flag)
    c.c_int.from_buffer(comm, RANK).value = me
    c.c_int.from_buffer(comm, NRANKS).value = nranks
    nccl("ncclGetUniqueId", unique_id)
    if me == 0:
        nccl("bootstrapCreateRoot", unique_id, 1)
    nccl("bootstrapInit", 1, unique_id, comm, None)
    state = c.c_void_p.from_buffer(comm, BOOTSTRAP)
    nccl("bootstrapAllGather", state, c.create_string_buffer(16384 * nranks), 16384)
    print("joined", flush=True)
    for tag in range(1 + 10 * int(seconds)):
        nccl("bootstrapBarrier", state, me, nranks, tag)
        time.sleep(0.1)


if __name__ == "__main__":
    commands = {f.__name__: f for f in (ifaces, survey, listen, dial, rank)}
    if len(sys.argv) < 3 or sys.argv[2] not in commands:
        sys.exit(__doc__)
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    libc = c.CDLL(None)
    libc.setbuf(c.c_void_p.in_dll(libc, "stdout"), None)  # NCCL logs there, and we may be killed.
    commands[sys.argv[2]](Nccl(sys.argv[1]), *sys.argv[3:])
    sys.stdout.flush()
    os._exit(0)
