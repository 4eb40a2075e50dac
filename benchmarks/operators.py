"""The cache operators against ONNX Runtime and a plain copy. Calls take turns, and the ratio is the median pair's."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from tables import print_table

from melenc import ops
from melenc.engine.runtime import default_threads

HEADS, KEY_HEADS, HEAD_SIZE = 32, 8, 128
Call = Callable[[], object]


def session(operator: str, feeds: dict[str, np.ndarray], outputs: list[str], threads: int, **attributes: Any) -> Any:
    """An ONNX Runtime session for one node, whose outputs have the first input's dtype."""
    helper, domain = onnx.helper, "" if onnx.defs.has(operator) else "com.microsoft"
    kinds = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
    graph = helper.make_graph(
        [helper.make_node(operator, list(feeds), outputs, domain=domain, **attributes)],
        operator,
        [helper.make_tensor_value_info(name, kinds[name], x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info(name, next(iter(kinds.values())), None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # spin within a call, never into ours
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def race(case: str, ours: Call, rounds: int, **peers: Call) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {name: [] for name in ("melenc", *peers)}
    for _ in range(rounds):
        for name, call in {"melenc": ours, **peers}.items():
            call()  # so that each is timed with its own data in the caches and its threads awake
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    row: dict[str, Any] = {"case": case} | {f"{name} ms": 1e3 * statistics.median(x) for name, x in seconds.items()}
    return row | {f"x {name}": float(np.median(np.divide(seconds[name], seconds["melenc"]))) for name in peers}


def attention(tokens: int, past: int, dtype: type, in_place: bool, threads: int, rounds: int) -> dict[str, Any]:
    rng, total = np.random.default_rng(0), past + tokens
    cache = 1, KEY_HEADS, total if in_place else past, HEAD_SIZE
    shapes = [(1, tokens, heads * HEAD_SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)] + [cache] * 2
    arrays = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    arrays += [np.array([total - 1], np.int32), np.array([total], np.int32)]
    feeds = dict(zip(("query", "key", "value", "past_key", "past_value", "seqlens_k", "total"), arrays, strict=True))
    heads: dict[str, Any] = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS}
    peer = session("GroupQueryAttention", feeds, ["output", "present_key", "present_value"], threads, **heads)
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    binding = peer.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output")
    for part in "key", "value":
        if in_place:
            binding.bind_ortvalue_output(f"present_{part}", values[f"past_{part}"])
        else:
            binding.bind_output(f"present_{part}")
    out = (arrays[3], arrays[4]) if in_place else None

    def ours() -> np.ndarray:
        return ops.group_query_attention(*arrays, **heads, out=out, threads=threads)[0]

    case = f"{tokens} after {past}, {np.dtype(dtype)}, {'in place' if in_place else 'new arrays'}"
    row = race(case, ours, rounds, onnxruntime=lambda: peer.run_with_iobinding(binding))
    return row | {"difference": float(np.abs(ours() - binding.copy_outputs_to_cpu()[0]).max())}


def scatter(shape: tuple[int, ...], dtype: type, threads: int, rounds: int) -> dict[str, Any]:
    past = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
    feeds = {"past": past, "update": past[:, :, :1].copy(), "indices": np.full(len(past), shape[2] // 2)}
    peer, case = session("TensorScatter", feeds, ["present"], threads), f"{shape} {past.dtype}"
    _, update, indices = feeds.values()

    def ours(out: np.ndarray | None = None) -> object:
        return ops.tensor_scatter(past, update, indices, out=out, threads=threads)

    row = race(case, ours, rounds, copy=past.copy, onnxruntime=lambda: peer.run(None, feeds))
    return row | {"in place µs": 1e3 * race(case, lambda: ours(past), 10 * rounds)["melenc ms"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    rows = []
    for dtype in np.float32, np.float16:
        rows.append(attention(1024, 0, dtype, False, args.threads, args.rounds))
        rows += [attention(1, 4096, dtype, in_place, args.threads, 3 * args.rounds) for in_place in (True, False)]
    print_table(f"GroupQueryAttention: {HEADS} heads, {KEY_HEADS} key heads of size {HEAD_SIZE}", rows)
    caches = [((4, 8, 16, 64), np.float32), ((4, 8, 2048, 64), np.float32)]
    odd_caches = [((1, 1, 65537, 127), np.float32), ((1, 1, 131073, 63), np.float16)]
    print_table("TensorScatter", [scatter(*cache, args.threads, 3 * args.rounds) for cache in caches + odd_caches])


if __name__ == "__main__":
    main()
