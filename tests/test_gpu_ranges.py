"""The bounds by which the GPU scales its operands and rules out overflow. They need no GPU."""

import math

import numpy as np
import pytest
from conftest import SMALL, TINY, loaded
from toys import toy_tensors, write_checkpoint

from melenc.engine.cuda.ranges import LARGEST_OPERAND, USUAL_INPUT, Ranges, columns_of, constant_norm
from melenc.engine.plan import make_plan
from melenc.engine.reference import apply, constant_value


def ranges_of(model):
    def columns(product):
        matrix, *others = map(constant_value, (product.weight, product.bias, *constant_norm(product)))
        return columns_of(matrix.reshape(len(matrix), -1), *others)

    plan = make_plan(loaded(model, "reference").model.graph, ("output",))
    return plan, Ranges(plan, columns, share_norms=True)


def assert_bounds_hold(model, mel):
    plan, ranges = ranges_of(model)
    values = {plan.graph.inputs["mel"]: np.float64(mel.T)}
    for node, _, _ in plan.steps:
        values[node] = apply(node, (constant_value(x) if x.is_constant else values[x] for x in node.inputs))
        assert np.abs(values[node]).max() <= ranges.bound(node) < math.inf
    for node, norm in ranges.shared_norms.items():
        assert math.log2(norm.scale).is_integer()
        assert np.abs(values[node] * constant_value(norm.gain)).max() * norm.scale <= LARGEST_OPERAND


def test_bounds_hold_for_speech_and_the_loudest_noise(mel):
    assert_bounds_hold(TINY, mel[:, :400])
    assert_bounds_hold(TINY, np.random.default_rng(0).choice([-USUAL_INPUT, USUAL_INPUT], (80, 400)))


@pytest.mark.parametrize("seed", range(12))
def test_bounds_hold_for_weights_of_any_size(tmp_path, seed):
    """Weights of one sign and a level mel bring the stem to its bound."""
    rng, tensors = np.random.default_rng(seed), toy_tensors(dtype=np.float32, seed=seed)
    for name, value in tensors.items():
        tensors[name] = np.float32(10 ** rng.uniform(-2, 1.5)) * (np.abs(value) if seed % 2 else value)
    assert_bounds_hold(write_checkpoint(tmp_path, tensors), np.full((10, 60), USUAL_INPUT))


@pytest.mark.parametrize(("model", "blocks"), [(TINY, 4), (SMALL, 12)])
def test_trained_models_cannot_overflow_and_share_the_norms_of_all_blocks_but_the_first(model, blocks):
    _, ranges = ranges_of(model)
    assert ranges.is_safe and len(ranges.shared_norms) == 2 * (blocks - 1)


@pytest.mark.parametrize(
    ("name", "factor", "is_safe", "shared"),
    [
        ("layers.0.fc1.weight", 1, True, 2),
        ("layers.0.fc1.weight", 1e4, False, 2),
        ("layers.0.self_attn.v_proj.weight", 1e4, False, 2),
        ("layers.0.self_attn.q_proj.weight", 1e3, False, 2),
        ("layers.0.fc2.bias", 1e9, True, 0),
        ("layers.0.fc2.bias", 1e20, False, 0),
        ("layers.1.fc2.weight", 1e30, False, 2),
    ],
)
def test_large_weights_are_unsafe_and_a_large_stream_keeps_its_own_norms(tmp_path, name, factor, is_safe, shared):
    tensors = toy_tensors(dtype=np.float32)
    tensors[name] *= factor
    _, ranges = ranges_of(write_checkpoint(tmp_path, tensors))
    assert (ranges.is_safe, len(ranges.shared_norms)) == (is_safe, shared)


@pytest.mark.parametrize(
    ("name", "shared"),
    [("embed_positions.weight", 0), ("layers.1.self_attn.out_proj.bias", 1), ("layers.0.fc2.weight", 0)],
)
def test_a_stream_far_from_zero_keeps_its_own_norms(tmp_path, name, shared):
    tensors = toy_tensors(dtype=np.float32)
    tensors[name] += 5
    assert len(ranges_of(write_checkpoint(tmp_path, tensors))[1].shared_norms) == shared
