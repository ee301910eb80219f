"""A rank that trains a small model once for each init method in its arguments, and prints a digest of the weights.

It never imports rankwire. Rank and size come from the launcher's variables.
"""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset


def train(init_method: str) -> str:
    dist.init_process_group("gloo", init_method=init_method)
    rank, size = dist.get_rank(), dist.get_world_size()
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
    # One write, since the ranks may share stdout.
    sys.stdout.write(" ".join(map(train, sys.argv[1:])) + "\n")
