"""Hints to the L2 cache, which Pallas has no words for."""

import math
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import nvvm

from pallas_kernels.hopper.layouts import Ref


def copy_once(source_gmem: Ref, destination_smem: Ref, barrier: Ref) -> None:
    """`copy_gmem_to_smem` of bytes that will not be read again, which the cache then evicts first.

    Otherwise a layer's weights push out the kernel's own code and the vectors that blocks exchange.
    """
    plgpu.copy_gmem_to_smem(source_gmem, destination_smem, barrier)

    @plgpu.inline_mgpu()
    def add_hint(_: Any) -> None:
        """Emits the instruction that Pallas has just emitted again, with the hint, and removes the first."""
        copy_type = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp
        copy = [op for op in ir.InsertionPoint.current.block.operations if isinstance(op, copy_type)][-1]
        create_policy = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"
        policy = mgpu_utils.inline_ptx(create_policy, result_types=ir.IntegerType.get_signless(64))
        operands: tuple = (copy.dstMem, copy.tmaDescriptor, list(copy.coordinates), copy.mbar, [])
        copy_type(*operands, l2CacheHint=policy, predicate=copy.predicate)
        copy.erase()

    add_hint()


def prefetch(row_gmem: Ref) -> None:
    """`row_gmem` is contiguous, and a multiple of 16 bytes in both place and size."""
    size = math.prod(row_gmem.shape) * jnp.dtype(row_gmem.dtype).itemsize

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def ask(_: Any, row: Any) -> None:
        leader = mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP)
        instruction = f"cp.async.bulk.prefetch.L2.global [$0], {size};"
        mgpu_utils.inline_ptx(instruction, mgpu_utils.memref_ptr(row), predicate=leader)

    ask(row_gmem)
