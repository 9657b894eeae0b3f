"""Operations on arrays, each with a plain-JAX reference and a Pallas kernel for NVIDIA's GPUs since Ampere.

The kernels are imported only when they are asked for, since they need a newer JAX than the references do.
"""

from pallas_kernels.common.key_values import KeyValues
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed
from pallas_kernels.common.position import Position
from pallas_kernels.decode_attention import decode_attention
from pallas_kernels.expert_matvec import project_experts
from pallas_kernels.kv_write import write_kv
from pallas_kernels.matmul import project
from pallas_kernels.megakernel import Weights, decode_token
from pallas_kernels.prefill_attention import prefill_attention

__all__ = [
    "KeyValues",
    "Matrix",
    "Mixed",
    "Position",
    "Weights",
    "decode_attention",
    "decode_token",
    "prefill_attention",
    "project",
    "project_experts",
    "write_kv",
]
