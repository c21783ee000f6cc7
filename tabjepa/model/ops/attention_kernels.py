"""Triton kernels for attention along the rows or the columns of tables, with rotary positions and a key mask fused.

The algorithm is FlashAttention-2 (Dao, 2023), with a backward pass in two kernels that needs no atomic operation.

A sequence is one row or one column. Position p of sequence s is the token `s * sequence_stride + p * position_stride`,
so both kinds are read in place from the same tensors:

    qkv, grad_qkv               [tokens, 3, HEAD_COUNT, HEAD_WIDTH]
    output, grad_output         [tokens, HEAD_COUNT, HEAD_WIDTH]
    is_key                      [sequences, key_count]; positions from key_count on are never keys
    log_normalizer, delta       [sequences, HEAD_COUNT, length], in fp32
    cos, sin                    [at least length, HEAD_WIDTH / 2], in fp32

One program handles one tile of positions, in one head of one sequence. Scores are in base 2, for `exp2`.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Triton would otherwise compile a kernel again whenever one of these becomes 1 or a multiple of 16.
SHAPE_ARGUMENTS = ("length", "key_count", "sequence_stride", "position_stride")


@triton.jit
def _locate_program(
    length: tl.tensor, TILE: tl.constexpr, HEAD_COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's sequence, head and first position. Consecutive programs share keys, in the L2 cache."""
    tile_count = tl.cdiv(length, TILE)
    sequence_and_head = tl.program_id(0) // tile_count
    return sequence_and_head // HEAD_COUNT, sequence_and_head % HEAD_COUNT, tl.program_id(0) % tile_count * TILE


@triton.jit
def _address_tile(
    pointer: tl.tensor,
    tokens: tl.tensor,
    is_valid: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers and the bounds mask of WIDTH channels of each token, padded to TILE_WIDTH."""
    channels = tl.arange(0, TILE_WIDTH)[None, :]
    return pointer + (tokens[:, None] * STRIDE + channels), is_valid[:, None] & (channels < WIDTH)


@triton.jit
def _load_tile(
    pointer: tl.tensor,
    tokens: tl.tensor,
    is_valid: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _address_tile(pointer, tokens, is_valid, STRIDE, WIDTH, TILE_WIDTH)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _store_tile(
    pointer: tl.tensor,
    tokens: tl.tensor,
    is_valid: tl.tensor,
    tile: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pointers, mask = _address_tile(pointer, tokens, is_valid, STRIDE, WIDTH, tile.shape[1])
    tl.store(pointers, tile.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def _rotate_tile(
    tile: tl.tensor,
    cos_pointer: tl.tensor | None,
    sin_pointer: tl.tensor | None,
    positions: tl.tensor,
    is_valid: tl.tensor,
    WIDTH: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """Rotate adjacent channel pairs by SIGN times their positions' angles. Without angles, return `tile` as it is."""
    if cos_pointer is not None:
        PAIR_COUNT: tl.constexpr = tile.shape[1] // 2
        cos = _load_tile(cos_pointer, positions, is_valid, WIDTH // 2, WIDTH // 2, PAIR_COUNT)
        sin = _load_tile(sin_pointer, positions, is_valid, WIDTH // 2, WIDTH // 2, PAIR_COUNT) * SIGN
        even, odd = tl.split(tl.reshape(tile.to(tl.float32), (tile.shape[0], PAIR_COUNT, 2)))
        tile = tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), tile.shape).to(tile.dtype)
    return tile


@triton.jit
def _multiply_tiles(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return the matrix product in fp32. For fp32 operands, three TF32 products keep fp32's accuracy."""
    return tl.dot(left.to(right.dtype), right, input_precision="tf32x3")


@triton.jit
def _load_key_bias(is_key_pointer: tl.tensor, positions: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    """Return 0 for each position that is a key, and -inf for the others."""
    is_key = tl.load(is_key_pointer + positions, mask=positions < key_count, other=0)
    return tl.where(is_key != 0, 0.0, -float("inf"))


@triton.jit
def _compute_scores(
    left: tl.tensor,
    right: tl.tensor,
    key_bias: tl.tensor,
    is_diagonal: tl.tensor,
    scale: tl.tensor,
    ATTENDS_TO_SELF: tl.constexpr,
) -> tl.tensor:
    """Return the masked base-2 scores of queries by keys, or of keys by queries."""
    if ATTENDS_TO_SELF:
        key_bias = tl.where(is_diagonal, 0.0, key_bias)
    return _multiply_tiles(left, tl.trans(right)) * (scale * LOG2_E) + key_bias


@triton.jit(do_not_specialize=SHAPE_ARGUMENTS)
def compute_output(
    output_pointer: tl.tensor,
    log_normalizer_pointer: tl.tensor,
    qkv_pointer: tl.tensor,
    is_key_pointer: tl.tensor,
    cos_pointer: tl.tensor | None,
    sin_pointer: tl.tensor | None,
    length: tl.tensor,
    key_count: tl.tensor,
    sequence_stride: tl.tensor,
    position_stride: tl.tensor,
    scale: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    ATTENDS_TO_SELF: tl.constexpr,
    TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """Write `output` and `log_normalizer` for a tile of queries. A query with no key gets zeros."""
    WIDTH: tl.constexpr = HEAD_COUNT * HEAD_WIDTH
    sequence, head, start = _locate_program(length, TILE, HEAD_COUNT)
    qkv_pointer += head * HEAD_WIDTH
    positions = start + tl.arange(0, TILE)
    tokens = sequence * sequence_stride + positions * position_stride
    is_valid = positions < length
    query = _load_tile(qkv_pointer, tokens, is_valid, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
    query = _rotate_tile(query, cos_pointer, sin_pointer, positions, is_valid, HEAD_WIDTH, 1)

    max_score = tl.full((TILE,), -1e30, tl.float32)  # finite, so that a tile without keys gives no inf - inf
    normalizer = tl.zeros((TILE,), tl.float32)
    output = tl.zeros((TILE, TILE_WIDTH), tl.float32)
    for key_start in range(0, key_count, LOOP_TILE):
        key_positions = key_start + tl.arange(0, LOOP_TILE)
        key_tokens = sequence * sequence_stride + key_positions * position_stride
        is_valid_key = key_positions < key_count
        key = _load_tile(qkv_pointer + WIDTH, key_tokens, is_valid_key, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
        key = _rotate_tile(key, cos_pointer, sin_pointer, key_positions, is_valid_key, HEAD_WIDTH, 1)
        value = _load_tile(qkv_pointer + 2 * WIDTH, key_tokens, is_valid_key, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
        key_bias = _load_key_bias(is_key_pointer + sequence * key_count, key_positions, key_count)
        is_diagonal = positions[:, None] == key_positions[None, :]
        scores = _compute_scores(query, key, key_bias[None, :], is_diagonal, scale, ATTENDS_TO_SELF)
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        correction = tl.exp2(max_score - new_max_score)
        normalizer = normalizer * correction + tl.sum(weights, 1)
        output = output * correction[:, None] + _multiply_tiles(weights, value)
        max_score = new_max_score

    normalizer = tl.where(normalizer == 0, 1.0, normalizer)
    _store_tile(output_pointer + head * HEAD_WIDTH, tokens, is_valid, output / normalizer[:, None], WIDTH, HEAD_WIDTH)
    statistics_offsets = (sequence * HEAD_COUNT + head) * length + positions
    tl.store(log_normalizer_pointer + statistics_offsets, max_score + tl.log2(normalizer), mask=is_valid)


@triton.jit(do_not_specialize=SHAPE_ARGUMENTS)
def compute_query_gradient(
    grad_qkv_pointer: tl.tensor,
    delta_pointer: tl.tensor,
    grad_output_pointer: tl.tensor,
    log_normalizer_pointer: tl.tensor,
    output_pointer: tl.tensor,
    qkv_pointer: tl.tensor,
    is_key_pointer: tl.tensor,
    cos_pointer: tl.tensor | None,
    sin_pointer: tl.tensor | None,
    length: tl.tensor,
    key_count: tl.tensor,
    sequence_stride: tl.tensor,
    position_stride: tl.tensor,
    scale: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    ATTENDS_TO_SELF: tl.constexpr,
    TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """Write the gradient of a tile of queries, and `delta`: each output's inner product with its gradient."""
    WIDTH: tl.constexpr = HEAD_COUNT * HEAD_WIDTH
    sequence, head, start = _locate_program(length, TILE, HEAD_COUNT)
    qkv_pointer += head * HEAD_WIDTH
    positions = start + tl.arange(0, TILE)
    tokens = sequence * sequence_stride + positions * position_stride
    is_valid = positions < length
    query = _load_tile(qkv_pointer, tokens, is_valid, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
    query = _rotate_tile(query, cos_pointer, sin_pointer, positions, is_valid, HEAD_WIDTH, 1)
    output = _load_tile(output_pointer + head * HEAD_WIDTH, tokens, is_valid, WIDTH, HEAD_WIDTH, TILE_WIDTH)
    grad_output = _load_tile(grad_output_pointer + head * HEAD_WIDTH, tokens, is_valid, WIDTH, HEAD_WIDTH, TILE_WIDTH)
    statistics_offsets = (sequence * HEAD_COUNT + head) * length + positions
    log_normalizer = tl.load(log_normalizer_pointer + statistics_offsets, mask=is_valid, other=float("inf"))
    delta = tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(delta_pointer + statistics_offsets, delta, mask=is_valid)

    grad_query = tl.zeros((TILE, TILE_WIDTH), tl.float32)
    for key_start in range(0, key_count, LOOP_TILE):
        key_positions = key_start + tl.arange(0, LOOP_TILE)
        key_tokens = sequence * sequence_stride + key_positions * position_stride
        is_valid_key = key_positions < key_count
        key = _load_tile(qkv_pointer + WIDTH, key_tokens, is_valid_key, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
        key = _rotate_tile(key, cos_pointer, sin_pointer, key_positions, is_valid_key, HEAD_WIDTH, 1)
        value = _load_tile(qkv_pointer + 2 * WIDTH, key_tokens, is_valid_key, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
        key_bias = _load_key_bias(is_key_pointer + sequence * key_count, key_positions, key_count)
        is_diagonal = positions[:, None] == key_positions[None, :]
        scores = _compute_scores(query, key, key_bias[None, :], is_diagonal, scale, ATTENDS_TO_SELF)
        probabilities = tl.exp2(scores - log_normalizer[:, None])
        grad_scores = probabilities * (_multiply_tiles(grad_output, tl.trans(value)) - delta[:, None])
        grad_query += _multiply_tiles(grad_scores, key)

    grad_query = _rotate_tile(grad_query * scale, cos_pointer, sin_pointer, positions, is_valid, HEAD_WIDTH, -1)
    _store_tile(grad_qkv_pointer + head * HEAD_WIDTH, tokens, is_valid, grad_query, 3 * WIDTH, HEAD_WIDTH)


@triton.jit(do_not_specialize=SHAPE_ARGUMENTS)
def compute_key_value_gradients(
    grad_qkv_pointer: tl.tensor,
    delta_pointer: tl.tensor,
    grad_output_pointer: tl.tensor,
    log_normalizer_pointer: tl.tensor,
    qkv_pointer: tl.tensor,
    is_key_pointer: tl.tensor,
    cos_pointer: tl.tensor | None,
    sin_pointer: tl.tensor | None,
    length: tl.tensor,
    key_count: tl.tensor,
    sequence_stride: tl.tensor,
    position_stride: tl.tensor,
    scale: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    ATTENDS_TO_SELF: tl.constexpr,
    TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """Write the gradients of a tile of keys and values. They are zero from position `key_count` on."""
    WIDTH: tl.constexpr = HEAD_COUNT * HEAD_WIDTH
    sequence, head, start = _locate_program(length, TILE, HEAD_COUNT)
    qkv_pointer += head * HEAD_WIDTH
    grad_qkv_pointer += head * HEAD_WIDTH
    grad_output_pointer += head * HEAD_WIDTH
    positions = start + tl.arange(0, TILE)
    tokens = sequence * sequence_stride + positions * position_stride
    is_valid_key = positions < key_count
    key = _load_tile(qkv_pointer + WIDTH, tokens, is_valid_key, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
    key = _rotate_tile(key, cos_pointer, sin_pointer, positions, is_valid_key, HEAD_WIDTH, 1)
    value = _load_tile(qkv_pointer + 2 * WIDTH, tokens, is_valid_key, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
    key_bias = _load_key_bias(is_key_pointer + sequence * key_count, positions, key_count)

    grad_key = tl.zeros((TILE, TILE_WIDTH), tl.float32)
    grad_value = tl.zeros((TILE, TILE_WIDTH), tl.float32)
    for query_start in range(0, tl.where(start < key_count, length, 0), LOOP_TILE):
        query_positions = query_start + tl.arange(0, LOOP_TILE)
        query_tokens = sequence * sequence_stride + query_positions * position_stride
        is_valid_query = query_positions < length
        query = _load_tile(qkv_pointer, query_tokens, is_valid_query, 3 * WIDTH, HEAD_WIDTH, TILE_WIDTH)
        query = _rotate_tile(query, cos_pointer, sin_pointer, query_positions, is_valid_query, HEAD_WIDTH, 1)
        grad_output = _load_tile(grad_output_pointer, query_tokens, is_valid_query, WIDTH, HEAD_WIDTH, TILE_WIDTH)
        statistics_offsets = (sequence * HEAD_COUNT + head) * length + query_positions
        log_normalizer = tl.load(log_normalizer_pointer + statistics_offsets, mask=is_valid_query, other=float("inf"))
        delta = tl.load(delta_pointer + statistics_offsets, mask=is_valid_query, other=0.0)
        is_diagonal = positions[:, None] == query_positions[None, :]
        scores = _compute_scores(key, query, key_bias[:, None], is_diagonal, scale, ATTENDS_TO_SELF)
        probabilities = tl.exp2(scores - log_normalizer[None, :])
        grad_value += _multiply_tiles(probabilities, grad_output)
        grad_scores = probabilities * (_multiply_tiles(value, tl.trans(grad_output)) - delta[None, :])
        grad_key += _multiply_tiles(grad_scores, query)

    grad_key = _rotate_tile(grad_key * scale, cos_pointer, sin_pointer, positions, is_valid_key, HEAD_WIDTH, -1)
    _store_tile(grad_qkv_pointer + WIDTH, tokens, positions < length, grad_key, 3 * WIDTH, HEAD_WIDTH)
    _store_tile(grad_qkv_pointer + 2 * WIDTH, tokens, positions < length, grad_value, 3 * WIDTH, HEAD_WIDTH)
