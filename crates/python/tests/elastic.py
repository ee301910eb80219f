"""A worker of torchrun that trains with FSDP, and then prints its place. It never imports rankwire.

With `crash FILE`, the last rank is killed in training unless that file exists, and makes it. With `grow`, a rank that
is alone trains until its agent ends it.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel


def say(text: str) -> None:
    # One write, since the ranks may share stdout.
    print(text + "\n", end="", flush=True)


def main(mode: str = "", marker: str = "") -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    if mode == "grow" and size == 1:
        say("alone")
        time.sleep(600)
    if mode == "crash" and rank == size - 1 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()

    model = FullyShardedDataParallel(torch.nn.Linear(8, 2), dist.new_group(), device_id=torch.device("cpu"))
    model(torch.ones(4, 8)).sum().backward()
    total = torch.tensor(1)
    dist.all_reduce(total)
    say(f"trained as rank {rank} of {total.item()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
