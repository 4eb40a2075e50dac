"""GroupQueryAttention, with the inputs and attributes of ONNX Runtime's com.microsoft domain."""

from numbers import Integral
from typing import Any

import numpy as np

from ..arrays import as_array
from ..engine.caching import Rotary, Row, Scoring
from ..engine.errors import MelencError
from ..engine.recycling import recycled
from .arguments import Pattern, apart, counts, operators_for, same_view, shaped, target

MOST_KEYS = 2**30  # the kernels count keys in 32 bits
LARGEST_FACTOR = 1e15  # of a scale or a softcap, and of their inverses: scores must stay finite in float32

Pair = list[np.ndarray]  # keys, then values


def group_query_attention(
    query: Any,
    key: Any = None,
    value: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    seqlens_k: Any = None,
    total_sequence_length: Any = None,
    cos_cache: Any = None,
    sin_cache: Any = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float | None = None,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    attention_bias: Any = None,
    out: tuple[np.ndarray, np.ndarray] | None = None,
    precision: str = "accurate",
    threads: int | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Append the new keys and values to the past ones, and attend: (output, present_key, present_value).

    `query`, `key` and `value` are (batch, tokens, heads * head size), or `query` alone holds all three.
    Caches are (batch, kv_num_heads, capacity, head size), and row b ends up with `seqlens_k[b] + 1` keys.
    `out=(past_key, past_value)` appends in place.
    """
    operators = operators_for(precision, threads)
    queries, *new = _split_heads(query, key, value, num_heads, kv_num_heads, precision)
    (batch, heads, length, size), added, dtype = queries.shape, new[0].shape[2], queries.dtype
    past = _pasts(past_key, past_value, new[0])
    ends, total = _lengths(seqlens_k, total_sequence_length, batch, past[0].shape[2], added)
    is_causal = _flag(causal, "causal")
    window = _window(local_window_size, is_causal)
    if is_causal and added != length > min(ends):
        raise MelencError(f"{length} causal queries cannot be the last tokens of a row of {min(ends)} keys")
    scale = _factor(0 if scale is None else scale, "scale") or size**-0.5
    scoring = Scoring(scale, _factor(softcap, "softcap"), _flag(smooth_softmax, "smooth_softmax"))
    if scoring.softcap < 0:
        raise MelencError(f"softcap must not be negative, but is {softcap}")
    positions = max(ends) if added == length else max(*ends, length)
    rotary = _rotary(do_rotary, rotary_interleaved, cos_cache, sin_cache, positions, size)
    bias = None if attention_bias is None else _bias(attention_bias, dtype, (batch, heads, length, total))

    if out is None:
        present = [recycled((batch, kv_num_heads, max(total, x.shape[2]), size), dtype) for x in past]
    else:
        present = _presents(out, past[0], max(ends))
        queries, *new = (apart(x, *present) for x in (queries, *new))
        past = [x if same_view(old, x) else apart(old, *present) for old, x in zip(past, present, strict=True)]
    output = recycled((batch, length, heads, size), dtype)

    rows = []
    for b, end in enumerate(ends):
        valid = min(length, end) if added == length else length  # a row shorter than its tokens ends in padding
        position, kept = max(end - length, 0), max(end - added, 0)
        last = position + 1 + np.arange(valid, dtype=np.int32) if is_causal else np.full(valid, end, np.int32)
        output[b, valid:] = 0
        copies = []
        for old, cache in zip(past, present, strict=True):
            if cache is not old:
                cache[b, :, end:] = 0
                copies.append((cache[b, :, :kept], old[b, :, :kept]))
        row = Row(
            queries=queries[b, :, :valid],
            new_keys=new[0][b, :, : end - kept],
            new_values=new[1][b, :, : end - kept],
            keys=present[0][b, :, :end],
            values=present[1][b, :, :end],
            out=output[b, :valid].swapaxes(0, 1),
            position=position,
            first_keys=np.maximum(last - window, 0),
            last_keys=last,
            bias=None if bias is None else bias[b, :, :valid, :end],
            copies=copies,
        )
        rows.append(row)
    operators.attend(rows, scoring, rotary)
    present_key, present_value = out or present
    return output.reshape(batch, length, heads * size), present_key, present_value


def _has_rows(x: np.ndarray) -> bool:
    """Whether kernels can read the array where it lies."""
    return x.flags.aligned and (x.strides[-1] == x.itemsize or x.shape[-1] == 1 or x.size == 0)


def _readable(value: Any, name: str, dtype: np.dtype | None, pattern: Pattern) -> np.ndarray:
    array = shaped(value, name, dtype, pattern)
    return array if _has_rows(array) else array.copy()


def _split_heads(query: Any, key: Any, value: Any, heads: Any, key_heads: Any, precision: str) -> list[np.ndarray]:
    """Queries, keys and values as (batch, heads, tokens, head size)."""
    for name, count in ("num_heads", heads), ("kv_num_heads", key_heads):
        if not isinstance(count, Integral) or count < 1:
            raise MelencError(f"{name} must be a positive whole number, not {count!r}")
    heads, key_heads = int(heads), int(key_heads)
    if heads % key_heads:
        raise MelencError(f"num_heads, {heads}, is not a multiple of kv_num_heads, {key_heads}")
    query = _readable(query, "query", None, (None, None, None))
    if query.dtype not in (np.float16, np.float32) and (query.dtype != np.float64 or precision != "reference"):
        raise MelencError(f"query must be float32 or float16, not {query.dtype}")
    if query.size == 0:
        raise MelencError(f"query is empty: its shape is {query.shape}")
    is_packed = key is None and value is None
    held = heads + 2 * key_heads * is_packed
    size, left_over = divmod(query.shape[2], held)
    if left_over:
        what = "packed query, key and value heads" if is_packed else "heads"
        raise MelencError(f"query's width, {query.shape[2]}, cannot be divided among {held} {what}")
    if is_packed:
        query, key, value = np.split(query, [heads * size, (heads + key_heads) * size], axis=2)
    else:
        key = _readable(key, "key", query.dtype, (len(query), None, key_heads * size))
        value = _readable(value, "value", query.dtype, key.shape)
    return [x.reshape(*x.shape[:2], x.shape[2] // size, size).swapaxes(1, 2) for x in (query, key, value)]


def _pasts(past_key: Any, past_value: Any, new_keys: np.ndarray) -> Pair:
    if past_key is None and past_value is None:
        return [new_keys[:, :, :0]] * 2
    batch, heads, _, size = new_keys.shape
    past_key = _readable(past_key, "past_key", new_keys.dtype, (batch, heads, None, size))
    return [past_key, _readable(past_value, "past_value", new_keys.dtype, past_key.shape)]


def _lengths(seqlens_k: Any, total_length: Any, batch: int, capacity: int, added: int) -> tuple[list[int], int]:
    """How many keys each row has after the call, and the bound on them."""
    last_keys = None if seqlens_k is None else counts(seqlens_k, "seqlens_k", batch)
    if total_length is not None:
        (total,) = counts(total_length, "total_sequence_length", 1)
    else:
        total = capacity + added if last_keys is None else max(last_keys) + 1
    if not 1 <= total <= min(capacity + added, MOST_KEYS):
        room = f"a past of {capacity} and {added} new keys" if total <= MOST_KEYS else f"the limit of {MOST_KEYS}"
        raise MelencError(f"a total length of {total} is out of range for {room}")
    if last_keys is None:
        return [total] * batch, total
    # Older ONNX Runtime callers give the length itself rather than the length - 1.
    if max(last_keys) > total:
        raise MelencError(f"seqlens_k holds {max(last_keys)}, beyond the total_sequence_length of {total}")
    return [min(last + 1, total) for last in last_keys], total


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise MelencError(f"{name} must be 0 or 1, not {value!r}")
    return bool(value)


def _factor(value: Any, name: str) -> float:
    number = value.item() if isinstance(value, np.number) else value
    if not isinstance(number, int | float) or not (number == 0 or 1 / LARGEST_FACTOR <= abs(number) <= LARGEST_FACTOR):
        raise MelencError(f"{name} must be 0 or a number within a factor of {LARGEST_FACTOR:.0e} of 1, not {value!r}")
    return float(number)


def _window(size: Any, is_causal: bool) -> int:
    if not isinstance(size, Integral) or not (size == -1 or int(size) > 0):
        raise MelencError(f"local_window_size must be -1 or a positive whole number, not {size!r}")
    if size != -1 and not is_causal:
        raise MelencError("local_window_size needs causal=1")
    return MOST_KEYS if size == -1 else min(int(size), MOST_KEYS)


def _rotary(wanted: Any, interleaved: Any, cos: Any, sin: Any, positions: int, size: int) -> Rotary | None:
    interleaved = _flag(interleaved, "rotary_interleaved")
    if not _flag(wanted, "do_rotary"):
        return None
    cos = shaped(cos, "cos_cache", None, (None, None))
    sin = shaped(sin, "sin_cache", cos.dtype, cos.shape)
    if cos.dtype.kind != "f":
        raise MelencError(f"cos_cache and sin_cache must hold floats, not {cos.dtype}")
    if len(cos) < positions or not 1 <= cos.shape[1] <= size // 2:
        raise MelencError(f"cos_cache has shape {cos.shape}: it needs {positions} rows and 1 to {size // 2} columns")
    return Rotary(cos, sin, interleaved)


def _bias(value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    bias = as_array(value, "attention_bias")
    leading = (1 if given == 1 else size for given, size in zip((*bias.shape, 0, 0), shape[:2], strict=False))
    return np.broadcast_to(_readable(bias, "attention_bias", dtype, (*leading, *shape[2:])), shape)


def _presents(out: Any, past: np.ndarray, keys: int) -> Pair:
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise MelencError("out must be a pair of arrays, such as (past_key, past_value)")
    first = target(out[0], "out[0]", past.dtype, (*past.shape[:2], None, past.shape[3]))
    present = [first, target(out[1], "out[1]", past.dtype, first.shape)]
    if first.shape[2] < keys:
        raise MelencError(f"out has room for {first.shape[2]} keys, but a row would have {keys}")
    if not all(map(_has_rows, present)):
        raise MelencError("the arrays in out must be aligned, and contiguous on their last axis")
    if np.shares_memory(first, present[1]):
        raise MelencError("the two arrays in out overlap")
    return present
