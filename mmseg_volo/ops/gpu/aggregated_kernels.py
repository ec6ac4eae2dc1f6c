"""The Triton kernels of aggregated attention; `aggregated.py` launches them.

A program takes `BLOCK` adjacent pixels of one image and one head. The head's `WIDTH` is padded to
`LANES` and the nine neighbours to 16, as `tl.dot` needs. Pooled keys come `KEYS` at a time.
"""

import triton
import triton.language as tl


@triton.jit
def _place(height, width, heads, BLOCK):
    """Where this program is at: its image, rows, columns and head, then the map's sizes."""
    program = tl.program_id(0).to(tl.int64)
    runs = tl.cdiv(height * width, BLOCK)
    pixel = (program % runs).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    image, head = program // runs // heads, program // runs % heads
    return image, pixel // width, pixel % width, head, height, width, heads


@triton.jit
def _neighbour(at, j):
    """The (pixel, head) number of neighbour `j`, and whether it is in the map. 4 is the centre."""
    image, y, x, head, height, width, heads = at
    y, x = y + j // 3 - 1, x + j % 3 - 1
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return ((image * height + y) * width + x) * heads + head, inside


@triton.jit
def _load(source, rows, live, WIDTH, LANES):
    lane = tl.arange(0, LANES)[None, :]
    mask = live[:, None] & (lane < WIDTH)
    return tl.load(source + rows[:, None] * WIDTH + lane, mask, 0.0).to(tl.float32)


@triton.jit
def _store(target, rows, live, values, WIDTH, LANES):
    lane = tl.arange(0, LANES)[None, :]
    tl.store(target + rows[:, None] * WIDTH + lane, values, live[:, None] & (lane < WIDTH))


@triton.jit
def _add(target, rows, live, values, WIDTH, LANES):
    lane = tl.arange(0, LANES)[None, :]
    mask = live[:, None] & (lane < WIDTH)
    tl.atomic_add(target + rows[:, None] * WIDTH + lane, values, mask, sem="relaxed")


@triton.jit
def _load_head(source, head, WIDTH, LANES):
    lane = tl.arange(0, LANES)
    return tl.load(source + head * WIDTH + lane, lane < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def _add_to_head(target, head, values, WIDTH, LANES):
    lane = tl.arange(0, LANES)
    tl.atomic_add(target + head * WIDTH + lane, tl.sum(values, 0), lane < WIDTH, sem="relaxed")


@triton.jit
def _length(x):
    return tl.maximum(tl.sqrt(tl.sum(x * x, 1)), 1e-12)[:, None]


@triton.jit
def _through_unit(grad, x):
    """The gradient of `x`, given that of `x / |x|`."""
    unit = x / _length(x)
    return (grad - unit * tl.sum(grad * unit, 1)[:, None]) / _length(x)


@triton.jit
def _product(a, b, DTYPE):
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="ieee")


@triton.jit
def _log_count(at, pooled):
    y, x, height, width = at[1], at[2], at[4], at[5]
    rows = 1 + (y > 0).to(tl.int32) + (y < height - 1).to(tl.int32)
    columns = 1 + (x > 0).to(tl.int32) + (x < width - 1).to(tl.int32)
    return tl.log((rows * columns + pooled).to(tl.float32))[:, None]


@triton.jit
def _neighbour_dots(own, source, at, outside, UNIT, WIDTH, LANES):
    """(BLOCK, 16): `own` times each neighbour in `source`, or `outside` where there is none."""
    place = tl.arange(0, 16)[None, :]
    dots = tl.full((own.shape[0], 16), outside, tl.float32)
    for j in range(9):
        rows, inside = _neighbour(at, j)
        other = _load(source, rows, inside, WIDTH, LANES)
        if UNIT:
            other = other / _length(other)
        dots = tl.where((place == j) & inside[:, None], tl.sum(own * other, 1)[:, None], dots)
    return dots


@triton.jit
def _neighbour_mix(weights, source, at, UNIT, WIDTH, LANES):
    """(BLOCK, LANES): the neighbours in `source`, summed with (BLOCK, 16) weights."""
    place = tl.arange(0, 16)[None, :]
    total = tl.zeros((weights.shape[0], LANES), tl.float32)
    for j in range(9):
        rows, inside = _neighbour(at, j)
        other = _load(source, rows, inside, WIDTH, LANES)
        if UNIT:
            other = other / _length(other)
        total += tl.sum(tl.where(place == j, weights, 0.0), 1)[:, None] * other
    return total


@triton.jit
def _bias_tap(tap, key, at, bias):
    """One tap of the (BLOCK, KEYS) position bias: its places in `strips`, weight and mask."""
    y, x, head, height, width = at[1][:, None], at[2][:, None], at[3], at[4], at[5]
    _, index, weight, entries, key_rows, key_columns, taps = bias
    live = (y < height) & (key < key_rows * key_columns)[None, :]
    own = (y * key_rows + (key // key_columns)[None, :]) * taps + tap
    strip = (head * entries + tl.load(index + own, live, 0)) * width
    factor = tl.load(weight + own, live, 0.0)
    return (strip + x) * key_columns + (key % key_columns)[None, :], factor, factor != 0


@triton.jit
def _pooled_logits(query, keys, key, at, bias, DTYPE):
    strips, key_rows, key_columns, taps = bias[0], bias[4], bias[5], bias[6]
    logits = _product(query, tl.trans(keys), DTYPE)
    for tap in range(taps):
        places, factor, mask = _bias_tap(tap, key, at, bias)
        logits += factor * tl.load(strips + places, mask, 0.0)
    return tl.where((key < key_rows * key_columns)[None, :], logits, float("-inf"))


@triton.jit
def forward_kernel(
    query, key, value, pooled_key, pooled_value,
    embedding, sharpness, local_bias, tokens, token_bias, strips, index, weight,
    out, lse,
    height, width, heads, entries, key_rows, key_columns, taps,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = value.dtype.element_ty
    at = _place(height, width, heads, BLOCK)
    image, head = at[0], at[3]
    bias = (strips, index, weight, entries, key_rows, key_columns, taps)
    own, live = _neighbour(at, 4)
    pooled, lane = key_rows * key_columns, tl.arange(0, LANES)
    unit = _load(query, own, live, WIDTH, LANES)
    unit = unit / _length(unit)
    gain = tl.load(sharpness + head) * _log_count(at, pooled)
    scaled = (unit + _load_head(embedding, head, WIDTH, LANES)) * gain

    local = _neighbour_dots(scaled, key, at, -1e30, True, WIDTH, LANES)
    local += _load_head(local_bias, head, 9, 16)
    peak = tl.max(local, 1)
    total = tl.sum(tl.exp(local - peak[:, None]), 1)
    mixed = tl.zeros((BLOCK, LANES), tl.float32)
    for first in range(0, pooled, KEYS):
        keys = first + tl.arange(0, KEYS)
        rows = (image * pooled + keys) * heads + head
        unit_keys = _load(pooled_key, rows, keys < pooled, WIDTH, LANES)
        logits = _pooled_logits(scaled, unit_keys, keys, at, bias, DTYPE)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shrink, weights = tl.exp(peak - new_peak), tl.exp(logits - new_peak[:, None])
        values = _load(pooled_value, rows, keys < pooled, WIDTH, LANES)
        mixed = mixed * shrink[:, None] + _product(weights, values, DTYPE)
        total, peak = total * shrink + tl.sum(weights, 1), new_peak

    own_lse = peak + tl.log(total)
    learned = _product(unit, _load(tokens, head * WIDTH + lane, lane < WIDTH, 9, 16), DTYPE)
    local = tl.exp(local - own_lse[:, None]) + learned + _load_head(token_bias, head, 9, 16)
    near = _neighbour_mix(local, value, at, False, WIDTH, LANES)
    _store(out, own, live, mixed / total[:, None] + near, WIDTH, LANES)
    tl.store(lse + own, own_lse, live)


@triton.jit
def query_grad_kernel(
    query, key, value, pooled_key, pooled_value,
    embedding, sharpness, local_bias, tokens, token_bias, strips, index, weight,
    out, lse, grad,
    query_grad, pooled_key_grad, pooled_value_grad,
    embedding_grad, sharpness_grad, local_bias_grad, tokens_grad, token_bias_grad, strips_grad,
    scaled_query, local_weights, local_logits_grad,
    height, width, heads, entries, key_rows, key_columns, taps,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """All gradients but those of `key` and `value`, for which it leaves its last three tensors."""
    DTYPE: tl.constexpr = value.dtype.element_ty
    at = _place(height, width, heads, BLOCK)
    image, head = at[0], at[3]
    bias = (strips, index, weight, entries, key_rows, key_columns, taps)
    own, live = _neighbour(at, 4)
    pooled, lane = key_rows * key_columns, tl.arange(0, LANES)
    raw = _load(query, own, live, WIDTH, LANES)
    unit, log_count = raw / _length(raw), _log_count(at, pooled)
    shifted = unit + _load_head(embedding, head, WIDTH, LANES)
    gain = tl.load(sharpness + head) * log_count
    scaled, upstream = shifted * gain, _load(grad, own, live, WIDTH, LANES)
    own_lse = tl.load(lse + own, live, 1e30)[:, None]  # so that pixels past the map weigh nothing

    local = _neighbour_dots(scaled, key, at, -1e30, True, WIDTH, LANES)
    local = tl.exp(local + _load_head(local_bias, head, 9, 16) - own_lse)
    own_tokens = _load(tokens, head * WIDTH + lane, lane < WIDTH, 9, 16)
    learned = _product(unit, own_tokens, DTYPE) + _load_head(token_bias, head, 9, 16)
    dots = _neighbour_dots(upstream, value, at, 0.0, False, WIDTH, LANES)
    # Softmax's backward subtracts grad . (what the softmax mixed), which excludes the learned part.
    mixed = tl.sum(upstream * _load(out, own, live, WIDTH, LANES), 1)
    mean = (mixed - tl.sum(learned * dots, 1))[:, None]
    local_grad = local * (dots - mean)
    _store(scaled_query, own, live, scaled, WIDTH, LANES)
    _store(local_weights, own, live, local + learned, 9, 16)
    _store(local_logits_grad, own, live, local_grad, 9, 16)
    _add_to_head(local_bias_grad, head, local_grad, 9, 16)
    _add_to_head(token_bias_grad, head, dots, 9, 16)
    _add(
        tokens_grad, head * WIDTH + lane, lane < WIDTH, _product(tl.trans(unit), dots, DTYPE), 9, 16
    )
    unit_grad = _product(dots, tl.trans(own_tokens), DTYPE)
    scaled_grad = _neighbour_mix(local_grad, key, at, True, WIDTH, LANES)

    for first in range(0, pooled, KEYS):
        keys = first + tl.arange(0, KEYS)
        rows, real = (image * pooled + keys) * heads + head, keys < pooled
        unit_keys = _load(pooled_key, rows, real, WIDTH, LANES)
        logits = _pooled_logits(scaled, unit_keys, keys, at, bias, DTYPE)
        weights, values = tl.exp(logits - own_lse), _load(pooled_value, rows, real, WIDTH, LANES)
        logits_grad = weights * (_product(upstream, tl.trans(values), DTYPE) - mean)
        scaled_grad += _product(logits_grad, unit_keys, DTYPE)
        _add(
            pooled_key_grad,
            rows,
            real,
            _product(tl.trans(logits_grad), scaled, DTYPE),
            WIDTH,
            LANES,
        )
        _add(
            pooled_value_grad,
            rows,
            real,
            _product(tl.trans(weights), upstream, DTYPE),
            WIDTH,
            LANES,
        )
        for tap in range(taps):
            places, factor, mask = _bias_tap(tap, keys, at, bias)
            tl.atomic_add(strips_grad + places, logits_grad * factor, mask, sem="relaxed")

    along = tl.sum(tl.sum(scaled_grad * shifted * log_count, 1), 0)
    tl.atomic_add(sharpness_grad + head, along, sem="relaxed")
    _add_to_head(embedding_grad, head, scaled_grad * gain, WIDTH, LANES)
    _store(query_grad, own, live, _through_unit(unit_grad + scaled_grad * gain, raw), WIDTH, LANES)


@triton.jit
def key_value_grad_kernel(
    key, grad, scaled_query, local_weights, local_logits_grad, key_grad, value_grad,
    height, width, heads,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each pixel gathers from its neighbour `j`, to whom it is neighbour `8 - j`."""
    at = _place(height, width, heads, BLOCK)
    to_key, to_value = tl.zeros((BLOCK, LANES), tl.float32), tl.zeros((BLOCK, LANES), tl.float32)
    for j in range(9):
        rows, inside = _neighbour(at, j)
        logit_grad = tl.load(local_logits_grad + rows * 9 + 8 - j, inside, 0.0)[:, None]
        local_weight = tl.load(local_weights + rows * 9 + 8 - j, inside, 0.0)[:, None]
        to_key += logit_grad * _load(scaled_query, rows, inside, WIDTH, LANES)
        to_value += local_weight * _load(grad, rows, inside, WIDTH, LANES)
    own, live = _neighbour(at, 4)
    _store(
        key_grad,
        own,
        live,
        _through_unit(to_key, _load(key, own, live, WIDTH, LANES)),
        WIDTH,
        LANES,
    )
    _store(value_grad, own, live, to_value, WIDTH, LANES)
