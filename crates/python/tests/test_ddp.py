"""DistributedDataParallel over Gloo. Importing PyTorch is slow, so each job trains several times."""

import os
import subprocess
import sys
from pathlib import Path

DDP = str(Path(__file__).with_name("ddp.py"))


def assert_same_weights(lines, runs):
    digests = [line.split()[1:] for line in lines]
    assert digests == [[digests[0][0]] * runs] * 4


def test_the_weights_are_those_of_env_at_an_address_and_twice_in_a_process(script, free_port):
    methods = ["rankwire://", "env://", "rankwire://", f"rankwire://127.0.0.1:{free_port()}"]
    job = dict(WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    job["RANKWIRE_JOB_KEY"] = os.urandom(16).hex()
    ranks = [script(Path(DDP), *methods, RANK=str(rank), **job) for rank in range(4)]
    assert_same_weights([rank.finish()[0] for rank in ranks], len(methods))


def test_under_torchrun_with_no_settings(free_port):
    words = ["-m", "torch.distributed.run", "--nproc-per-node=4", f"--master-port={free_port()}", DDP]
    words += ["rankwire://", "rankwire://", "env://"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("RANKWIRE_")}
    output = subprocess.run(
        [sys.executable, *words], env=env, stdout=subprocess.PIPE, text=True, timeout=120, check=True
    )
    assert_same_weights(output.stdout.splitlines(), 3)
