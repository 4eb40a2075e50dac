"""The usual mistakes in a port, each as a change to the graph."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..engine import ops
from ..engine.graph import Graph, Node, constant, op
from ..engine.masks import Blocks
from ..engine.shapes import concrete
from .ranges import FP16_LARGEST

Change = Callable[[Node, Sequence[Node]], Node]  # a node and its new inputs -> the mistaken node


class Mistake(NamedTuple):
    detail: str
    nodes: Sequence[Node]
    change: Change


class Knob(NamedTuple):
    """A number that a port may have given any value."""

    right: float
    tried_first: Sequence[float]
    logarithmic: bool
    mistake: Callable[[float], Mistake]
    is_telling: Callable[[float], bool] = lambda value: True  # whether nothing else would explain this value


@dataclass(frozen=True)
class Family:
    """Mistakes with similar effects. The first is the probe: the rest are tried only if it resembles the fault."""

    cause: str
    mistakes: Sequence[Mistake]
    knob: Knob | None = None


def families(graph: Graph, span: Sequence[Node], frames: int) -> Iterator[Family]:
    """What could be wrong in these nodes, for a mel of `frames` frames."""
    roles = _roles(graph)

    def every(*wanted: Any) -> list[Node]:
        return [node for node in span if node.op in wanted and not node.is_constant]

    norms, attentions = every(ops.layer_norm), every(ops.attention)
    if positions := every(ops.add_positions):
        yield Family("missing positions", [Mistake("the position table is not added", positions, _skipped)])
    if last := [node for node in norms if node is graph.outputs["output"]]:
        yield Family("missing last norm", [Mistake("the output is not normalised", last, _skipped)])
    if gelus := every(ops.gelu):
        yield _tanh_gelu(gelus)
    if convs := every(ops.conv):
        yield from _paddings(convs)
    if norms:
        yield _epsilon(norms)
        yield from _narrow_variances(norms)
    if attentions:
        yield from _scales(attentions)
        yield from _head_splits(attentions)
        yield from _key_chunks(attentions, concrete(attentions[0].shape, frames)[0])
    yield from _biases(every(ops.conv, ops.linear, ops.layer_norm), roles)


def _skipped(node: Node, inputs: Sequence[Node]) -> Node:
    return inputs[0]


def _with(**attrs: Any) -> Change:
    return lambda node, inputs: node.op(*inputs, **{**node.attrs, **attrs})


@op(ops.unchanged)
def tanh_gelu(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


def _tanh_gelu(gelus: list[Node]) -> Family:
    stem = [node for node in gelus if node.inputs[0].op is ops.conv]
    mlps = [node for node in gelus if node not in stem]
    places = {"the stem and the MLP": gelus if stem and mlps else [], "the MLP": mlps, "the stem": stem}
    mistakes = [
        Mistake(f"the tanh approximation replaces the erf form in {place}", nodes, lambda _, x: tanh_gelu(*x))
        for place, nodes in places.items()
        if nodes
    ]
    return Family("tanh GELU", mistakes)


@op(lambda *shapes, mode, **attrs: ops.conv.infer(*shapes, **attrs))
def padded_conv(x: np.ndarray, *parameters: np.ndarray, mode: Any, stride: int, padding: tuple[int, int]) -> np.ndarray:
    return ops.conv.evaluate(np.pad(x, (padding, (0, 0)), mode), *parameters, stride=stride, padding=(0, 0))


def _paddings(convs: list[Node]) -> Iterator[Family]:
    def filled(mode: str) -> Change:
        return lambda node, inputs: padded_conv(*inputs, mode=mode, **node.attrs)

    total = sum(convs[0].attrs["padding"])
    convs = [node for node in convs if sum(node.attrs["padding"]) == total]
    changes = {
        "all its zeros at the start": _with(padding=(total, 0)),
        "all its zeros at the end": _with(padding=(0, total)),
        "reflected frames": filled("reflect"),
        "copies of the edge frames": filled("edge"),
        "frames from the other end": filled("wrap"),
    }
    places = {"each convolution": convs} | {f"conv{index}": [node] for index, node in enumerate(convs, 1)}
    for how, change in changes.items():
        yield Family("conv padding", [Mistake(f"{at} is padded with {how}", places[at], change) for at in places])


def _epsilon(norms: list[Node]) -> Family:
    right = norms[0].attrs["epsilon"]

    def mistake(value: float) -> Mistake:
        found = f"about {value:.1g}" if value > right / 20 else "nearly 0"
        return Mistake(f"the norms' epsilon is {found}, not {right:.1g}", norms, _with(epsilon=max(value, 0)))

    # The effect is nearly linear, so a large probe shows its direction well above float32's noise.
    return Family("epsilon", [mistake(1e-3)], Knob(right, [1e-3], False, mistake))


def _half(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float16).astype(x.dtype)


def _overflowed(x: np.ndarray) -> np.ndarray:
    return np.where(x > FP16_LARGEST, np.inf, x)


# Each takes the deviations from the mean, (frames, channels).
VARIANCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "a square passes 65504": lambda d: _overflowed(d * d).mean(-1),
    "the sum of the squares passes 65504": lambda d: _overflowed((d * d).sum(-1)) / d.shape[-1],
    "the squares are fp16, which overflows beyond ±256": lambda d: _half(_half(d) ** 2).mean(-1),
    "the squares are rounded to fp16, which overflows": lambda d: _half(d * d).mean(-1),
    "the variance is taken in fp16, which overflows beyond ±256": lambda d: _half(_half(_half(d) ** 2).mean(-1)),
}


@op(lambda x, *parameters, **attrs: x)
def narrow_norm(x: np.ndarray, gain: np.ndarray, shift: np.ndarray, epsilon: float, variance: str) -> np.ndarray:
    deviation = x - x.mean(-1, keepdims=True)
    return np.asarray(deviation / np.sqrt(VARIANCES[variance](deviation)[..., None] + epsilon) * gain + shift)


def _narrow_variances(norms: list[Node]) -> Iterator[Family]:
    def change(variance: str, node: Node, inputs: Sequence[Node]) -> Node:
        return narrow_norm(*inputs, variance=variance, **node.attrs)

    mistakes = [Mistake(variance, norms, partial(change, variance)) for variance in VARIANCES]
    for family in mistakes[:1], mistakes[1:2], mistakes[2:4], mistakes[4:]:
        yield Family("fp16 overflow in a norm's variance", family)


def _scales(attentions: list[Node]) -> Iterator[Family]:
    right, width = attentions[0].attrs["scale"], concrete(attentions[0].shape)[1]
    head_size = width // attentions[0].attrs["heads"]

    def mistake(value: float) -> Mistake:
        found = "not scaled" if abs(value - 1) < 0.02 else f"scaled by {value:.3g}"
        return Mistake(f"the scores are {found}; the scale should be {right:.3g}", attentions, _with(scale=value))

    def is_telling(value: float) -> bool:
        return bool(abs(value / right - 1) > 0.05)  # any closer, and slightly wrong key weights are as likely

    # A sharper softmax is not the opposite of a flatter one, so each direction has its own probe.
    for usual in [1.0, head_size**-0.25], [width**-0.5, 1 / head_size]:
        yield Family("attention scale", [mistake(usual[0])], Knob(right, usual, True, mistake, is_telling))


@op(ops.unchanged, rearranges=True)
def regrouped(x: np.ndarray, heads: int, interleaved: bool, back: bool) -> np.ndarray:
    """(frames, channels), moved so that a correct split yields the wrong heads; `back` undoes it."""
    frames, size = len(x), x.shape[1] // heads
    if interleaved:
        return x.reshape(frames, *((heads, size) if back else (size, heads))).swapaxes(1, 2).reshape(x.shape)
    return x.reshape(*((frames, heads) if back else (heads, frames)), size).swapaxes(0, 1).reshape(x.shape)


def _head_splits(attentions: list[Node]) -> Iterator[Family]:
    heads, width = attentions[0].attrs["heads"], concrete(attentions[0].shape)[1]

    def change(interleaved: bool, split: bool, merge: bool, node: Node, inputs: Sequence[Node]) -> Node:
        regroup = partial(regrouped, heads=node.attrs["heads"], interleaved=interleaved)
        result = node.op(*(regroup(x, back=False) if split else x for x in inputs), **node.attrs)
        return regroup(result, back=True) if merge else result

    steps = {"split and merged": (True, True), "split": (True, False), "merged": (False, True)}
    for interleaved, how in (True, "with interleaved channels"), (False, "by a reshape with no transpose"):
        mistakes = [
            Mistake(f"the heads are {step} {how}", attentions, partial(change, interleaved, *flags))
            for step, flags in steps.items()
        ]
        yield Family("head split", mistakes)

    counts = [
        n for n in range(1, width + 1) if width % n == 0 and n != heads and (n <= 4 * heads or n * heads == width)
    ]
    mistakes = [
        Mistake(f"the number of heads is {count}, not {heads}", attentions, _with(heads=count, scale=scale))
        for count in sorted(counts, key=lambda count: abs(math.log(count / heads / 2)))
        for scale in (attentions[0].attrs["scale"] * factor for factor in (1, (count / heads) ** 0.5))
    ]
    if mistakes:
        yield Family("head split", mistakes)


@op(lambda query, *others, **attrs: query)
def chunked_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, size: int, mean: bool, **attrs: Any) -> np.ndarray:
    starts = range(0, len(k), size)
    total = sum(ops.attention.evaluate(q, k[at : at + size], v[at : at + size], **attrs) for at in starts)
    return np.asarray(total / (len(starts) if mean else 1))


def _key_chunks(attentions: list[Node], keys: int) -> Iterator[Family]:
    def combined(mean: bool, size: int) -> Change:
        return lambda node, inputs: chunked_attention(*inputs, size=size, mean=mean, **node.attrs)

    usual = [*(-(-keys // count) for count in (4, 2, 3, 5, 6, 8, 10, 12, 15)), 512, 256, 128, 64, 32, 1024]
    sizes = [size for size in dict.fromkeys(usual) if size < keys]
    ways: dict[str, Callable[[int], Change]] = {
        "and the results are summed": partial(combined, False),
        "and the results are averaged": partial(combined, True),
        "and a query sees only its own chunk": lambda size: _with(mask=Blocks(size, left=0)),
    }
    for how, change in ways.items() if sizes else ():
        mistakes = [Mistake(f"each {n} keys get a softmax of their own, {how}", attentions, change(n)) for n in sizes]
        yield Family("softmax within key chunks", mistakes)


def _roles(graph: Graph) -> dict[Node, str]:
    """What each node with a bias is for, from the graph's structure: a Core ML program has no usable names."""
    roles = {graph.outputs["output"]: "the last norm"}
    roles |= {node: f"conv{index}" for index, node in enumerate((n for n in graph.nodes if n.op is ops.conv), 1)}
    for node in graph.nodes:
        source = node.inputs[0] if node.inputs else node
        if node.op is ops.attention:
            roles |= dict(zip(node.inputs, ("q_proj", "k_proj", "v_proj"), strict=True))
            roles |= dict.fromkeys(source.inputs[:1], "the attention's norm")
        elif node.op is ops.gelu and source.op is ops.linear:
            roles |= {source: "fc1", source.inputs[0]: "the MLP's norm"}
        elif node.op is ops.linear and source.op in (ops.attention, ops.gelu):
            roles[node] = "out_proj" if source.op is ops.attention else "fc2"
    return roles


def _biases(nodes: list[Node], roles: dict[Node, str]) -> Iterator[Family]:
    def change(node: Node, inputs: Sequence[Node]) -> Node:
        return node.op(*inputs[:2], constant(np.zeros(concrete(inputs[2].shape))), **node.attrs)

    def having(names: Iterable[str | None]) -> list[Node]:
        return [node for node in nodes if roles.get(node) in names]

    # A key's bias shifts all of a query's scores alike, so it has no effect.
    groups = {roles[node]: having([roles[node]]) for node in nodes if roles.get(node, "k_proj") != "k_proj"}
    groups["each of q_proj and v_proj"] = having(["q_proj", "v_proj"])
    groups["each attention projection"] = having(["q_proj", "v_proj", "out_proj"])
    for kind, label in (ops.linear, "linear layer"), (ops.conv, "convolution"), (ops.layer_norm, "norm"):
        groups[f"each {label}"] = [node for node in nodes if node.op is kind]
    seen: list[list[Node]] = [[]]
    for place, group in groups.items():
        if group not in seen:
            seen.append(group)
            yield Family("missing bias", [Mistake(f"{place} lacks its bias", group, change)])
