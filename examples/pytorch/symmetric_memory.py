"""PyTorch's symmetric memory between hosts on plain Ethernet, on two process groups.

Each group gets a device communicator, which NCCL can make only if the network offers GIN.

    export NCCL_NET_PLUGIN=/path/to/librustnet.so NCCL_NET=rustnet
    torchrun --nproc-per-node 2 --no-python gpu/as-host python3 symmetric_memory.py
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

LENGTH = 100_000


def main() -> None:
    index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    symmetric.set_backend("NCCL")
    rank, size = dist.get_rank(), dist.get_world_size()

    groups = [dist.group.WORLD, dist.new_group(list(range(size)))]
    tensors = [symmetric.empty(LENGTH, device=device) for _ in groups]
    for group, tensor in zip(groups, tensors):
        dist.barrier(group)  # Makes sure that the group has its communicator.
        # NCCL 2.28 crashes if PyTorch's watchdog polls that barrier while GIN connects.
        group._wait_for_pending_works()
        handle = symmetric.rendezvous(tensor, group)
        assert (handle.rank, handle.world_size) == (rank, size)

    ramp = torch.arange(LENGTH, dtype=torch.float32, device=device) % 1009
    for number, (group, tensor) in enumerate(zip(groups, tensors), start=1):
        tensor.copy_(ramp * number + rank)
        dist.all_reduce(tensor, group=group)
        assert torch.equal(tensor, ramp * number * size + sum(range(size)))
        if rank == 0:
            print(f"group {number}: symmetric memory is set up, and sums are correct")
    dist.destroy_process_group()
    # At exit PyTorch 2.11 would use the communicators that it has just freed.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
