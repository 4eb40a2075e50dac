"""The IR, the rewrites and the plan."""

from collections import Counter

import numpy as np
import pytest
from conftest import error
from toys import toy_mel, toy_tensors

from melenc import MelencError
from melenc.engine import ops
from melenc.engine.fusion import fuse
from melenc.engine.graph import Graph, constant, placeholder
from melenc.engine.plan import make_plan
from melenc.engine.reference import Reference
from melenc.engine.runtime import make_runtime
from melenc.engine.shapes import Time, concrete
from melenc.models import whisper

MODEL = whisper.build({name: constant(value) for name, value in toy_tensors().items()}, heads=2, layers=2)
FEEDS = {"mel": toy_mel(frames=37).T}


def reference(graph, feeds):
    return Reference(Graph(graph.outputs, graph.outputs), 1).run(feeds, tuple(graph.outputs))


def test_an_encoder_becomes_kernel_nodes_only():
    steps = make_plan(MODEL.graph, ("output",)).steps
    assert Counter(step.node.op.name for step in steps) == {"dense": 10, "packed_attention": 2, "layer_norm": 1}
    block = ["qkv", "attention", "out", "up", "down"]
    sites = [("stem", 0)] * 2 + [(role, index) for index in range(2) for role in block]
    assert [step.site[:2] for step in steps[:-1]] == sites


@pytest.mark.parametrize("seed", range(20))
def test_any_choice_of_taps_survives_the_rewrites_and_the_kernels(seed):
    names = tuple(np.random.default_rng(seed).choice(list(MODEL.graph.named), 1 + seed % 5, replace=False))
    graph = MODEL.graph.select(names)
    expected, fused = reference(graph, FEEDS), reference(fuse(graph), FEEDS)
    computed, fast = (make_runtime(MODEL.graph, p, "cpu", 2).run(FEEDS, names) for p in ("accurate", "fast"))
    for name in names:
        assert error(fused[name], expected[name]) < 1e-14
        assert error(computed[name], expected[name]) < 1e-3
        assert error(fast[name], expected[name]) < 3e-2


@pytest.mark.parametrize("frames", [1, 2, 3, 36, 37])
def test_shape_rules_agree_with_values(frames):
    graph = MODEL.graph.select(MODEL.graph.named)
    for name, value in reference(graph, {"mel": toy_mel(frames=frames).T}).items():
        assert value.shape == concrete(graph.outputs[name].shape, frames)


def test_a_residual_before_gelu_is_not_reordered():
    x = placeholder(name="x", shape=(Time(), 4))
    y = ops.gelu(ops.add(x, ops.linear(x, constant(np.eye(4) * 2), constant(np.ones(4)))))
    graph, feeds = Graph({"y": y}, {"y": y}), {"x": toy_mel(5, 4)}
    computed = make_runtime(graph, "accurate", "cpu", 1).run(feeds, ("y",))
    assert error(computed["y"], reference(graph, feeds)["y"]) < 1e-3


@pytest.mark.parametrize(("mel", "cause"), [(toy_mel(9).T, "has shape"), (toy_mel(frames=62).T, "too long")])
def test_the_runtime_checks_shapes_for_the_kernels(mel, cause):
    with pytest.raises(MelencError, match=cause):
        make_runtime(MODEL.graph, "accurate", "cpu", 1).run({"mel": mel}, ("output",))
