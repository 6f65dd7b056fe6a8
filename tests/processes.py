"""Real ranks that start fast: they fork from a server that has imported everything."""

import faulthandler
import multiprocessing
import os
import pickle
import socket

import torch

_PATIENCE = 120  # seconds
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["lightning_detmap.callbacks.checkpoint", "tests.training", "torch._dynamo"]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(count, folder, function, *args, backend="gloo"):
    """What `function(folder, *args)` returned or raised on each rank."""
    common = (count, free_port(), backend, folder, function, args)
    ranks = [CONTEXT.Process(target=_rank, args=(rank, *common)) for rank in range(count)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(_PATIENCE)
            assert process.exitcode == 0, "a rank hung or aborted"
    finally:
        for process in ranks:
            process.kill()
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(count)]


def _rank(rank, count, port, backend, folder, function, args):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(_PATIENCE - 5)  # shows where a rank hangs
    if backend == "nccl":
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group(backend)
    try:
        result = function(folder, *args)
    except Exception as error:
        result = error
    (folder / f"rank{rank}.pickle").write_bytes(pickle.dumps(result))
