"""The Triton kernel of a fused schedule-free AdamW step (Defazio et al., 2024)."""

import triton
import triton.language as tl


@triton.jit
def update_chunks(
    chunks_pointer: tl.tensor,
    learning_rate: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    beta2_complement: tl.tensor,
    bias_correction: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    average_weight: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Update one chunk of one fp32 parameter, and its state.

    Each row of `chunks` [programs, 5] has the addresses of the chunk's weights y, gradient, iterate z and second
    moment, and then its element count.
    """
    chunk = chunks_pointer + 5 * tl.program_id(0)
    offsets = tl.arange(0, CHUNK_SIZE)
    y_pointers = tl.load(chunk).to(tl.pointer_type(tl.float32)) + offsets
    gradient_pointers = tl.load(chunk + 1).to(tl.pointer_type(tl.float32)) + offsets
    z_pointers = tl.load(chunk + 2).to(tl.pointer_type(tl.float32)) + offsets
    moment_pointers = tl.load(chunk + 3).to(tl.pointer_type(tl.float32)) + offsets
    mask = offsets < tl.load(chunk + 4)
    y = tl.load(y_pointers, mask)
    gradient = tl.load(gradient_pointers, mask)
    z = tl.load(z_pointers, mask)

    moment = beta2 * tl.load(moment_pointers, mask) + beta2_complement * gradient * gradient
    direction = gradient / (tl.sqrt_rn(moment / bias_correction) + eps) + weight_decay * y
    y += average_weight * (z - y) + learning_rate * (beta1 * (1 - average_weight) - 1) * direction
    tl.store(moment_pointers, moment, mask)
    tl.store(y_pointers, y, mask)
    tl.store(z_pointers, z - learning_rate * direction, mask)
