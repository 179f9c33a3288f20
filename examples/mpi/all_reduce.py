"""NCCL over rustnet in an MPI code: MPI broadcasts the unique id, and NCCL sums CuPy arrays.

export NCCL_NET_PLUGIN=/path/to/librustnet.so NCCL_NET=rustnet
mpirun -n 3 python3 -m mpi4py all_reduce.py                # a GPU for each rank
mpirun -n 3 gpu/as-host python3 -m mpi4py all_reduce.py    # all on one
"""

import cupy
import numpy
from cupy.cuda import nccl
from mpi4py import MPI

LENGTH = 100_003
world = MPI.COMM_WORLD


def values(rank: int, dtype: str) -> numpy.ndarray:
    """A rank's input: whole numbers, whose sum is exact in any order."""
    real, imaginary = numpy.random.default_rng(rank).integers(1000, size=(2, LENGTH))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def all_reduce(comm: nccl.NcclCommunicator, *dtypes: str) -> None:
    """Sums one array of each type in one group, and checks every element."""
    stream = cupy.cuda.get_current_stream()
    arrays = [cupy.asarray(values(world.rank, dtype)) for dtype in dtypes]
    nccl.groupStart()
    for array in arrays:
        # NCCL has no complex types, so it sums twice as many reals.
        real = numpy.finfo(array.dtype).dtype
        kind = nccl.NCCL_FLOAT32 if real == numpy.float32 else nccl.NCCL_FLOAT64
        address, count = array.data.ptr, array.nbytes // real.itemsize
        comm.allReduce(address, address, count, kind, nccl.NCCL_SUM, stream.ptr)
    nccl.groupEnd()
    for array, dtype in zip(arrays, dtypes):
        expected = sum(values(rank, dtype) for rank in range(world.size))
        numpy.testing.assert_array_equal(array.get(), expected)
    if world.rank == 0:
        print(f"{' and '.join(dtypes)}: correct on {world.size} ranks")


def main() -> None:
    local_rank = world.Split_type(MPI.COMM_TYPE_SHARED).rank
    cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()
    unique_id = world.bcast(nccl.get_unique_id() if world.rank == 0 else None)
    comm = nccl.NcclCommunicator(world.size, unique_id, world.rank)
    for dtype in ("float32", "float64", "complex64", "complex128"):
        all_reduce(comm, dtype)
    all_reduce(comm, "float64", "float32")
    comm.destroy()


if __name__ == "__main__":
    main()
