"""A rank that trains a small model once for each init method in its arguments, and prints a digest of the weights.

It never imports rankwire. Rank and size come from the launcher's variables. The words after `--` are a command, which
it then runs in the environment that the training has left.
"""

import hashlib
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset


def train(init_method: str) -> str:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    place = {"rank": rank, "world_size": size} if init_method.startswith("tcp://") else {}
    dist.init_process_group("gloo", init_method=init_method, **place)  # type: ignore[arg-type]
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 2))
    torch.manual_seed(1 + rank)
    # Its worker is a fork of this process.
    for inputs, targets in DataLoader(TensorDataset(torch.randn(16, 8), torch.randn(16, 2)), 4, num_workers=1):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()  # type: ignore[no-untyped-call]
        for weight in model.parameters():
            assert weight.grad is not None
            weight.data -= 0.1 * weight.grad

    halves = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)]
    total = torch.tensor(rank)
    dist.all_reduce(total, group=halves[rank % 2])
    assert total == sum(range(rank % 2, size, 2))
    dist.barrier()
    dist.destroy_process_group()
    return hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest()


if __name__ == "__main__":
    words = [*sys.argv[1:], "--"]
    methods, command = words[: words.index("--")], words[words.index("--") + 1 : -1]
    # One write, since the ranks may share stdout.
    print("weights " + " ".join(map(train, methods)) + "\n", end="", flush=True)
    if command:
        subprocess.run(command, check=True)
