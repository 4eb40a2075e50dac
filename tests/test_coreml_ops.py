"""MIL's ops and compressed constants, against coremltools' own values and weight files, and against PyTorch."""

import math

import numpy as np
import pytest
from conftest import error
from mil import Text, Writer

import melenc
from melenc.models.coreml.mil_ops import MIL_OPS

mb = pytest.importorskip("coremltools.converters.mil").Builder
ct, torch = pytest.importorskip("coremltools"), pytest.importorskip("torch")
storage = pytest.importorskip("coremltools.libmilstoragepython")
types, F = ct.converters.mil.mil.types, torch.nn.functional
RNG = np.random.default_rng(0)


def normal(*shape):
    return np.asarray(RNG.standard_normal(shape), np.float32)


def apples(op, opset=ct.target.iOS18, **arguments):
    """The results of the op in coremltools, as its variables."""
    made = []

    @mb.program(input_specs=[mb.TensorSpec((1,))], opset_version=opset)
    def _(unused):
        made.append(getattr(mb, op)(**arguments))
        return unused

    return list(made[0]) if isinstance(made[0], list | tuple) else made


X, Y = normal(2, 3, 4, 5), normal(3, 1, 5)
QKV = {key: normal(1, 2, 5, 4) for key in ("query", "key", "value")}
CASES = [
    *((op, {"x": X}) for op in ("exp", "relu", "sigmoid", "square", "tanh", "identity", "softmax")),
    *((op, {"x": abs(X)}) for op in ("sqrt", "rsqrt", "log")),
    *((op, {"x": X, "y": Y}) for op in ("add", "sub", "mul", "real_div", "maximum", "minimum")),
    *((f"reduce_{kind}", {"x": X, "axes": [-1, 1], "keep_dims": True}) for kind in ("max", "min", "mean", "sum")),
    *(("gelu", {"x": X, "mode": mode}) for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")),
    *(("pad", {"x": X, "pad": [1, 0, 2, 3], "mode": mode}) for mode in ("reflect", "replicate")),
    *(("cast", {"x": X * 3, "dtype": dtype}) for dtype in ("int32", "bool", "fp32")),
    ("pad", {"x": X, "pad": [1, 2], "constant_val": 2.5}),
    ("add", {"x": normal(5), "y": normal(5)}),
    ("reduce_max", {"x": X}),
    ("reduce_mean", {"x": X, "axes": [2]}),
    ("softmax", {"x": X, "axis": 1}),
    ("layer_norm", {"x": X, "axes": [1], "gamma": normal(3), "beta": normal(3), "epsilon": 0.5}),
    ("layer_norm", {"x": X, "axes": [2, 3], "gamma": normal(4, 5)}),
    ("linear", {"x": X[0], "weight": normal(6, 5), "bias": normal(6)}),
    ("matmul", {"x": X, "y": normal(3, 6, 5), "transpose_y": True}),
    ("matmul", {"x": X, "y": normal(4, 2), "transpose_x": True}),
    ("einsum", {"values": (X, normal(2, 5, 4, 6)), "equation": "nchw,nwhu->nchu"}),
    ("einsum", {"values": (X[0], normal(5, 1, 6)), "equation": "chw,whr->chr"}),
    ("scaled_dot_product_attention", QKV),
    ("scaled_dot_product_attention", {**QKV, "attn_mask": normal(5, 5)}),
    ("reshape", {"x": X, "shape": [6, -1]}),
    ("reshape", {"x": X, "shape": [0, 1, -1, 0]}),
    ("expand_dims", {"x": X[0], "axes": [-1, 1]}),
    ("squeeze", {"x": Y}),
    ("squeeze", {"x": Y[None], "axes": [-2]}),
    ("transpose", {"x": X, "perm": [2, 0, -1, 1]}),
    ("concat", {"values": (X, X[:, :1] * 2), "axis": -3}),
    ("split", {"x": X, "axis": 2, "num_splits": 2}),
    ("split", {"x": X, "axis": -1, "split_sizes": [1, 4]}),
    ("slice_by_size", {"x": X, "begin": [0, 1, 2, 1], "size": [-1, 1, 2, 3]}),
    ("slice_by_index", {"x": X, "begin": [0, -2, 1, 4], "end": [9, 3, -1, 0], "stride": [1, 1, 2, -2]}),
    ("slice_by_index", {"x": Y, "begin": [-1, 0, 3], "end": [0, 1, 4], "squeeze_mask": [True, False, False]}),
    (
        "slice_by_index",
        {"x": Y, "begin": [1] * 3, "end": [2] * 3, "stride": [1, 1, -1], "begin_mask": [False, True, True]}
        | {"end_mask": [True] * 3},
    ),
]


def check_op(folder, op, arguments, expected):
    """With the data as an input, and then as a constant."""
    key = next(key for key in ("x", "query", "values") if key in arguments)
    data = arguments[key][0] if key == "values" else arguments[key]
    for version, is_input in ("1.0", True), ("1.3", False):
        writer = Writer(version)
        var = writer.input("data", data) if is_input else writer.const(data)
        results = writer.op(op, expected, **{**arguments, key: (var, *arguments[key][1:]) if key == "values" else var})
        for precision in "reference", "accurate":
            program = melenc.load_graph(writer.save(folder, *results), precision=precision)
            found = program.run({"data": data} if is_input else {})
            for var in results:
                assert error(found[var.name], np.float64(var.value)) < 2e-6
                assert found[var.name].dtype.kind == var.value.dtype.kind


@pytest.mark.parametrize(("op", "arguments"), CASES, ids=[op for op, _ in CASES])
def test_an_op_agrees_with_coremltools(op, arguments, tmp_path):
    expected = [np.asarray(var.val).reshape(var.shape) for var in apples(op, **arguments)]
    check_op(tmp_path, op, arguments, [np.float32(x) if x.dtype.kind == "f" else x for x in expected])


def test_what_coremltools_does_not_evaluate(tmp_path):
    stats = {"mean": normal(3), "variance": abs(normal(3)), "gamma": normal(3), "beta": normal(3)}
    expected = F.batch_norm(*map(torch.tensor, (X, *stats.values())), eps=0.25).numpy()
    check_op(tmp_path, "batch_norm", {"x": X, **stats, "epsilon": 0.25}, [expected])
    check_op(tmp_path, "rsqrt", {"x": abs(X), "epsilon": 0.5}, [(abs(X) + 0.5) ** -0.5])
    check_op(tmp_path, "log", {"x": abs(X), "epsilon": 0.5}, [np.log(abs(X) + 0.5)])
    check_op(tmp_path, "layer_norm", {"x": X}, [F.layer_norm(torch.tensor(X), X.shape).numpy()])
    for x, y in (normal(4), X), (X, normal(5)):
        check_op(tmp_path, "matmul", {"x": x, "y": y}, [x @ y])
    rows = {"values": (np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])), "axis": 0, "interleave": True}
    check_op(tmp_path, "concat", rows, [np.float32([[1, 2], [5, 6], [3, 4], [7, 8]])])
    causal = F.scaled_dot_product_attention(*map(torch.tensor, QKV.values()), is_causal=True).numpy()
    check_op(tmp_path, "scaled_dot_product_attention", {**QKV, "attn_mask": np.tri(5, dtype=bool)}, [causal])


@pytest.mark.parametrize("seed", range(24))
def test_conv_agrees_with_torch(seed, tmp_path):
    rng, kind = np.random.default_rng(seed), ("valid", "custom", "same", "same_lower")[seed % 4]
    rank, groups = int(rng.integers(1, 4)), int(rng.integers(1, 3))
    taps, strides, dilations = (rng.integers(1, most, rank).tolist() for most in (4, 4, 3))
    x, weight = normal(rng.integers(1, 3), 2 * groups, *rng.integers(5, 9, rank)), normal(3 * groups, 2, *taps)
    pad = rng.integers(0, 3, 2 * rank).tolist()
    arguments = {"x": x, "weight": weight, "bias": normal(3 * groups), "groups": groups, "pad_type": kind}
    arguments |= {"strides": strides, "dilations": dilations, "pad": pad}
    sides = np.reshape(pad, (rank, 2)) * (kind == "custom")
    if kind.startswith("same"):
        totals = ct.converters.mil.mil.ops.defs._utils.aggregated_pad(kind, taps, x.shape[2:], strides, dilations)
        sides = np.array([(n // 2, n - n // 2) for n in totals])[:, :: 1 if kind == "same" else -1]
    tensors = map(torch.tensor, (np.pad(x, [(0, 0), (0, 0), *sides]), weight, arguments["bias"]))
    expected = getattr(F, f"conv{rank}d")(*tensors, strides, 0, dilations, groups).numpy()
    assert expected.shape == apples("conv", **arguments)[0].shape
    check_op(tmp_path, "conv", arguments, [expected])


def integers(element, *shape):
    bits = int(element.lstrip("uint"))
    low = 0 if element[0] == "u" else -(2 ** (bits - 1))
    return RNG.integers(low, low + 2**bits, shape).astype(types.nptype_from_builtin(types.string_to_builtin(element)))


def halves(*shape):
    return np.float16(normal(*shape))


def element_of(value):
    return types.builtin_to_string(types.numpy_type_to_builtin_type(value.dtype))


MASK = integers("uint1", 6, 10)
SET, SHAPE = int(MASK.sum()), np.uint32([3, 7, 1, 1])
IOS16 = [
    *(
        (
            "lut_to_dense",
            {"indices": integers("uint8", math.ceil(21 * bits / 8)), "lut": halves(2**bits), "shape": SHAPE},
        )
        for bits in (1, 2, 4, 6, 8)
    ),
    ("lut_to_dense", {"indices": integers("uint8", 11), "lut": integers("int8", 16), "shape": SHAPE}),
    (
        "sparse_to_dense",
        {"nonzero_data": halves(SET), "mask": np.packbits(MASK, bitorder="little"), "shape": np.uint32(MASK.shape)},
    ),
    *(
        (
            "affine_dequantize",
            {"quantized_data": integers(kind, 4, 5, 3), "zero_point": zero, "scale": scale, "axis": axis},
        )
        for kind, zero, scale, axis in [
            ("int8", integers("int8", 5), halves(5), 1),
            ("uint8", np.uint8(200), normal(4), 0),
            ("uint8", integers("uint8", 3), np.float16(0.1), -1),
        ]
    ),
    ("cast", {"source_val": halves(4, 5), "output_dtype": "fp32"}),
]
IOS18 = [
    *(
        ("lut_to_dense", {"indices": integers(f"uint{bits}", 6, 7, 1), "lut": halves(3, 1, 1, 2**bits, 1)})
        for bits in (1, 2, 3, 4, 6, 8)
    ),
    *(
        ("lut_to_dense", {"indices": integers("uint2", 4, 6), "lut": halves(2, 3, 4, 2), "vector_axis": axis})
        for axis in (0, 1, -1)
    ),
    *(("sparse_to_dense", {"nonzero_data": data, "mask": MASK}) for data in (halves(SET), integers("int4", SET))),
    *(
        ("blockwise_shift_scale", {"data": integers(kind, 6, 9), "scale": halves(2, 3), "offset": integers(kind, 2, 3)})
        for kind in ("int4", "uint4", "int8", "uint8")
    ),
    ("blockwise_shift_scale", {"data": integers("int4", 5, 9), "scale": normal(5, 1)}),
    (
        "sparse_blockwise_shift_scale",
        {
            "data_mask": MASK,
            "nonzero_data": integers("int8", SET),
            "scale": halves(3, 2),
            "offset": integers("int8", 3, 2),
        },
    ),
    *(
        ("lut_to_sparse", {"indices_mask": MASK, "indices_nonzero_data": integers("uint3", SET), **table})
        for table in ({"lut": halves(2, 1, 8, 1)}, {"lut": halves(1, 1, 8, 3), "vector_axis": 0})
    ),
]


@pytest.mark.parametrize(("ios", "op", "arguments"), [(16, *case) for case in IOS16] + [(18, *case) for case in IOS18])
def test_a_compressed_constant_agrees_with_coremltools(ios, op, arguments, tmp_path):
    op, writer = f"constexpr_{op}", Writer("1.0" if ios == 16 else "1.3")
    expected = apples(op, getattr(ct.target, f"iOS{ios}"), **arguments)[0].op.materialized_val_inference()
    expected = list(expected) if isinstance(expected, tuple) else [expected]

    blobs, written = storage._BlobStorageWriter(str(tmp_path / "weight.bin")), dict(arguments)
    for key, value in arguments.items():
        if np.ndim(value) and key != "shape":
            element, flat = element_of(value), value.reshape(-1)
            write = getattr(blobs, f"write_{element.replace('fp32', 'float')}_data")
            offset = write(flat.view(np.uint16) if element == "fp16" else flat)
            written[key] = writer.blob_at(offset, writer.type(element, value.shape))
    del blobs, write
    results = writer.op(op, expected, written) if ios == 16 else writer.op(op, expected, **written)
    writer.weights = (tmp_path / "weight.bin").read_bytes()
    found = melenc.load_graph(writer.save(tmp_path, *results), precision="reference").run({})
    for var in results:
        assert np.array_equal(found[var.name], var.value)


def test_compressed_constants_chain_and_may_be_inline(tmp_path):
    writer, table = Writer("1.3"), np.int8([[[-4], [0], [2], [100]]])
    table = writer.op("constexpr_blockwise_shift_scale", table / 2, data=table, scale=np.float16([[[0.5]]]))
    y = writer.op("constexpr_lut_to_dense", np.zeros(3), indices=Text("tensor<uint2, [3]>([3, 0, 2])"), lut=table)
    assert melenc.load_graph(writer.save(tmp_path, y)).run({})[y.name].tolist() == [50, -2, 1]


def test_every_op_has_a_case():
    covered = {op for op, _ in CASES} | {f"constexpr_{op}" for op, _ in IOS16 + IOS18}
    assert covered | {"conv", "batch_norm"} == set(MIL_OPS)
