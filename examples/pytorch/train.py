"""Trains with DDP and FSDP over NCCL's Socket, over rustnet, and over rustnet while its
connections are reset. The losses must be the same. Each run makes a new process group.

    export NCCL_NET_PLUGIN=/path/to/librustnet.so
    torchrun --nproc-per-node 2 train.py                                  # a GPU for each rank
    torchrun --nproc-per-node 2 --no-python gpu/as-host python3 train.py  # all on one

A job of your own needs only that variable, and no change to its code.
"""

import contextlib
import ctypes
import os
import socket
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

STEPS = 5
WIDTH = 512
# rustnet's listeners are kept here, which tells its connections from all others.
PORTS = range(21000, 22000)


def reset_connections() -> int:
    """Resets this process's rustnet connections, and returns how many there were."""
    count, connect = 0, ctypes.CDLL(None).connect
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as copy:
                domain = copy.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)
                if domain in (socket.AF_INET, socket.AF_INET6) and (
                    copy.getpeername()[1] in PORTS or copy.getsockname()[1] in PORTS
                ):
                    # An address of zeros is AF_UNSPEC, which makes Linux send a reset.
                    count += connect(copy.fileno(), bytes(16), 16) == 0
    return count


def train(method: str, disturb: Callable[[], int]) -> tuple[list[float], int]:
    """Returns the losses, and the sum of what `disturb` returned."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(*blocks).cuda()
    if method == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*blocks, model):
            fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    torch.manual_seed(1 + dist.get_rank())
    inputs, losses, resets = torch.randn(64, WIDTH).cuda(), [], 0
    for _ in range(STEPS):
        loss = nn.functional.mse_loss(model(inputs), inputs)
        resets += disturb()
        loss.backward()
        resets += disturb()  # The gradients are on their way now.
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, resets


def main() -> None:
    ephemeral = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    assert int(ephemeral[0]) >= PORTS.stop, "other sockets may have rustnet's ports"
    os.environ["RUSTNET_PORT_RANGE"] = f"{PORTS[0]}-{PORTS[-1]}"
    os.environ.pop("NCCL_NET", None)  # It would override each group's choice.
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    store, rank, size = next(dist.rendezvous("env://"))
    reference: dict[str, list[float]] = {}

    runs = [("Socket", False), ("rustnet", False), ("rustnet", True)]
    for number, (network, disturbed) in enumerate(runs):
        options = dist.ProcessGroupNCCL.Options()
        options.config.net_name = network  # NCCL fails rather than use another.
        fresh = dist.PrefixStore(f"run{number}", store)
        dist.init_process_group(
            "nccl", store=fresh, rank=rank, world_size=size, pg_options=options
        )
        for method in ("DDP", "FSDP"):
            losses, resets = train(method, reset_connections if disturbed else int)
            if rank == 0:
                print(f"{method} over {network}, {resets} sockets reset: {losses}")
            assert losses[-1] < losses[0], "nothing was learned"
            assert resets > 0 or not disturbed, "no connection was found to reset"
            # With more than two terms, a sum's rounding follows the order that NCCL picks.
            expected, rtol = reference.setdefault(method, losses), 1e-5 * (size > 2)
            torch.testing.assert_close(losses, expected, rtol=rtol, atol=0)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
