"""Checks every element of all-reduces under each protocol, for SECONDS each, while `gpu/verbs`
breaks the network. Meanwhile it makes the calls that wait for a running kernel.

    torchrun --nproc-per-node 2 --no-python gpu/as-host python3 gpu/failover.py SECONDS
"""

import os
import sys
import time

import torch
import torch.distributed as dist

# The first launch of each loads a module.
KERNELS = [torch.sin, torch.erf, torch.lgamma, torch.atan, torch.log1p, torch.sinc]


def reduce_and_check(group: dist.ProcessGroup, count: int, turn: int) -> None:
    size = dist.get_world_size()
    base = torch.arange(count, device="cuda", dtype=torch.int32) * 31 + turn
    values, scratch = base + dist.get_rank(), torch.ones(1 << 23, device="cuda")
    work = dist.all_reduce(values, group=group, async_op=True)
    KERNELS[turn // 3 % len(KERNELS)](scratch)
    del scratch
    torch.cuda.empty_cache()  # This calls cudaFree.
    work.wait()
    wrong = int((values != base * size + size * (size - 1) // 2).sum())
    assert wrong == 0, f"{wrong} of {count} elements are wrong in turn {turn}"


def main() -> None:
    dist.init_process_group("nccl")
    # All are made first: a plugin that started while its ports are down would offer only TCP.
    groups = {}
    for protocol in ("LL128", "LL", "Simple"):
        os.environ["NCCL_PROTO"] = protocol
        groups[protocol] = dist.new_group()
        reduce_and_check(groups[protocol], 1, 0)
    for protocol, group in groups.items():
        turn, end = 0, time.monotonic() + float(sys.argv[1])
        going = torch.ones(1, device="cuda")
        while going.item():
            reduce_and_check(group, (2, 5001, 300_000)[turn % 3], turn)
            turn += 1
            going.fill_(time.monotonic() < end)
            dist.all_reduce(going, dist.ReduceOp.MIN, group)
        print(f"rank {dist.get_rank()}: {turn} all-reduces were right under {protocol}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
