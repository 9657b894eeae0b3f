"""How the blocks of a cluster wait for each other."""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.layouts import Ref


def meet(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def share_stores(barrier: Ref) -> None:
    """After this, each block can read what all have stored in their shared memory.

    The barrier alone orders stores only within a block. On a busy multiprocessor, another's read can pass them.
    """
    _release()
    meet(barrier)
    _acquire()


@plgpu.inline_mgpu()
def _release(_: Any) -> None:
    mgpu_utils.inline_ptx("fence.release.sync_restrict::shared::cta.cluster;", has_side_effects=True)
    mgpu.warpgroup_barrier()  # Only some of the threads arrive.


@plgpu.inline_mgpu()
def _acquire(_: Any) -> None:
    mgpu_utils.inline_ptx("fence.acquire.sync_restrict::shared::cluster.cluster;", has_side_effects=True)
