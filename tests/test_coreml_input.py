"""Bundles that are damaged, hostile, unsupported or just saved differently."""

import re
import shutil
import struct
import warnings

import numpy as np
import pytest
from memory_cap import memory_cap
from mil import ToyEncoder, Writer
from toys import toy_mel, toy_tensors

import melenc
from melenc import MelencError
from melenc.cli import main

MEL = toy_mel(4, 12)
TENSORS = toy_tensors(n_mels=4, width=8, hidden=20, layers=1, positions=6)


@pytest.fixture
def bundle(tmp_path):
    toy = ToyEncoder(TENSORS, MEL, weights="outliers")
    return toy.save(tmp_path, toy.output)


def refused(path, cause, load=melenc.load):
    with pytest.raises(MelencError, match=cause) as caught:
        load(path)
    assert "\n" not in str(caught.value)


def program(folder, *statements, inputs="tensor<fp16, [4, 6]> x", attributes=""):
    body = "\n".join(statements)
    (folder / "model.mil").write_text(
        f"program(1.3)\n{{\nfunc main<ios18>({inputs}) {attributes}{{\n{body}\n}} -> (y);\n}}"
    )
    return folder / "model.mil"


Y = "tensor<fp16, [4, 6]> y = "
ROW = "tensor<fp16, [268435456]>"
GROW = f"{ROW} {{}} = pad(x = x, pad = tensor<int32, [2]>([0, 268435455]));"


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (Y + "relu(x = x)", "line 5, column 1: expected ';', not '}'"),
        (Y + "relu(x  x);", "line 4, column 34: expected '=', not 'x'"),
        (Y + 'gelu(x = x, mode = string("EXACT));', "line 4, column 52: expected a string"),
        (Y + "add(x = x, y = fp16(0x1q));", "column 46: expected a value of type fp16"),
        (Y + "add(x = x, y = uint4(16));", "expected a value of type uint4"),
        (Y + "add(x = x, y = tensor<fp16, [6]>([1]));", "1 values are given"),
        (Y + "topk(x = x);", "line 4, topk: this op is not supported"),
        (Y + "while_loop(loop_vars = (x)) (fp16 a) { } ;", "while_loop is not supported"),
        (Y + "relu(x = x, alpha = x);", "argument alpha is not supported"),
        (Y + "relu(x = x, x = x);", "given twice"),
        (Y + "relu();", "argument x is missing"),
        (Y + "relu(x = z);", "z is not defined"),
        (Y + "relu(x = x);" + Y + "relu(x = x);", "y is defined twice"),
        (Y + 'gelu(x = x, mode = string("FAST"));', "mode must be one of"),
        (Y + "softmax(x = x, axis = int32(2));", "axes of a tensor of rank 2"),
        (Y + "reshape(x = x, shape = x);", "shape must be a constant"),
        ("tensor<fp16, [6, 4]> y = relu(x = x);", r"declared with shape \(6, 4\), but has \(4, 6\)"),
        ("tensor<fp16, [4, 6]> z = relu(x = x);", "output y is not a tensor"),
        ("tensor<fp16, [4, ?]> y = relu(x = x);", "y has a flexible shape"),
        ("tensor<fp16, [100000, 100000]> y = relu(x = x);", "more than 268,435,456 elements"),
        (f"tensor<fp16, [{'9' * 5000}]> y = relu(x = x);", "more than 268,435,456 elements"),
        (f"tensor<fp16, [{'1, ' * 99}1]> y = relu(x = x);", "100 axes"),
        (Y + "relu(x = " + "(" * 100_000, "nested more than 32 deep"),
        (Y + "relu(x = tensor<fp16, [1]>(" + "[" * 100_000, "nested more than 32 deep"),
        ("list<" * 100_000, "nested more than 32 deep"),
        (Y + "relu(x = " + "fp16(BLOBFILE(path = " * 100_000, "nested more than 32 deep"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_statement_is_named(statement, cause, tmp_path):
    refused(program(tmp_path, statement), cause, melenc.load_graph)


def test_what_is_unsupported_is_named(tmp_path):
    relu = Y + "relu(x = x);"
    write = "write_state(data = x, input = cache);"
    refused(program(tmp_path, write, relu, inputs="fp16 x, state<tensor<fp16, [4]>> cache"), "cache is a state")
    refused(program(tmp_path, relu, inputs="tensor<fp16, [1, 80, ?]> x"), "x has a flexible shape")
    flexible = (
        '[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>>((("A", {{"x", [1]}})))]'
    )
    refused(program(tmp_path, relu, attributes=flexible), "x has a flexible shape")
    refused(tmp_path / "My Encoder.mlpackage", "xcrun coremlcompiler compile '.*My Encoder.mlpackage'")
    refused(tmp_path / "absent.mlmodelc", "no such file")
    (tmp_path / "old.mlmodelc").mkdir()
    refused(tmp_path / "old.mlmodelc", "no model.mil")


def test_small_programs_cannot_ask_for_huge_memory(tmp_path):
    joined = ["tensor<fp16, [1]> y = reduce_max(x = s4, keep_dims = bool(true));"]
    sums = [f"{ROW} s{i} = add(x = r{4 - i}, y = {f's{i - 1}' if i else 'r4'});" for i in range(5)]
    rows = [GROW.format(f"r{i}") for i in range(5)]
    refused(program(tmp_path, *rows, *sums, *joined, inputs="tensor<fp16, [1]> x"), "at once", melenc.load_graph)
    conv = 'tensor<fp16, [1, 1, 2]> y = conv(x = x, weight = x, pad_type = string("custom"), '
    conv += "pad = tensor<int32, [2]>([0, 2000000000]), strides = tensor<int32, [1]>([2000000000]));"
    refused(program(tmp_path, conv, inputs="tensor<fp16, [1, 1, 1]> x"), "needs an array", melenc.load_graph)


def test_a_long_chain_needs_no_recursion(tmp_path):
    chain = [f"fp32 x{i + 1} = add(x = x{i}, y = fp32(1));" for i in range(3000)]
    path = program(tmp_path, *chain, "fp32 y = identity(x = x3000);", inputs="fp32 x0")
    assert melenc.load_graph(path).run({"x0": 0.5})["y"] == 3000.5


def test_one_of_several_functions(tmp_path):
    functions = (
        f"func {name}<ios18>(fp32 x) {{ fp32 y = {op}(x = x); }} -> (y);"
        for name, op in [("a", "relu"), ("b", "square")]
    )
    (tmp_path / "model.mil").write_text(f"program(1.3) {{ {' '.join(functions)} }}")
    refused(tmp_path, "no function main, only a, b", melenc.load_graph)
    assert melenc.load_graph(tmp_path, function="b").run({"x": -3})["y"] == 9


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "a dict of x"),
        (np.ones((4, 6)), "not of ndarray"),
        ({"x": np.ones(6)}, r"not fp16 \(4, 6\)"),
        ({"x": "a"}, "is <U1"),
    ],
)
def test_run_checks_its_inputs(inputs, cause, tmp_path):
    refused(inputs, cause, melenc.load_graph(program(tmp_path, Y + "relu(x = x);")).run)


def patched(at, value):
    return lambda data: data[:at] + value + data[at + len(value) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "too short"),
        (lambda data: data[:-1], "too short"),
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n",
            "Git LFS",
        ),
        (patched(4, b"\x07"), "version is 7"),
        (patched(64, b"\x00"), "no blob at offset 64"),
        (patched(68, b"\x02"), "has type fp32, not"),
        (patched(72, struct.pack("<Q", 3)), "has 3 bytes"),
        (patched(80, struct.pack("<Q", 2**63)), "too short"),
        (patched(80, struct.pack("<Q", 0)), "no blob"),
    ],
)
def test_damaged_weights_are_refused(damage, cause, bundle):
    weights = bundle / "weights/weight.bin"
    weights.write_bytes(damage(weights.read_bytes()))
    refused(bundle, cause)


def test_missing_weights_are_refused(bundle, capsys):
    shutil.rmtree(bundle / "weights")
    refused(bundle, "weight.bin is missing")
    assert main(["inspect", str(bundle / "nothing.mil")]) == 2
    assert "no such file" in capsys.readouterr().err


def test_a_mask_must_count_the_values(tmp_path):
    writer, sparse = Writer(), {"mask": np.uint8([7]), "nonzero_data": np.float16([1, 2]), "shape": np.uint32([8])}
    bundle = writer.save(tmp_path, writer.op("constexpr_sparse_to_dense", np.zeros(8), sparse))
    refused(bundle, "3 set bits for 2 values", lambda path: melenc.load_graph(path).run({}))


@pytest.mark.parametrize(
    "path", ["@model_path/../weight.bin", "@model_path/{}/weight.bin", "{}/weight.bin", "@model_path/link"]
)
def test_a_blob_path_stays_in_the_bundle(path, bundle, tmp_path):
    (bundle / "link").symlink_to(shutil.copy(bundle / "weights/weight.bin", tmp_path))
    text = bundle / "model.mil"
    text.write_text(text.read_text().replace("@model_path/weights/weight.bin", path.format(tmp_path)))
    refused(bundle, "leaves the bundle")


def test_the_same_bundle_saved_in_other_ways(bundle, tmp_path):
    def encode(path):
        return melenc.load(path).encode(MEL)

    text, weights, expected = (bundle / "model.mil").read_bytes(), bundle / "weights/weight.bin", encode(bundle)
    weights.write_bytes(patched(88, b"\xff" * 40)(weights.read_bytes()))  # as older writers leave a record
    for variant in text.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + text + b"\n\n", text.replace(b", ", b" ,\n\t"):
        (bundle / "model.mil").write_bytes(variant)
        assert np.array_equal(encode(bundle), expected)
    assert np.array_equal(encode(str(bundle / "model.mil")), expected)

    # WhisperKit's folder, as the Hugging Face cache holds it.
    repository = tmp_path / "hub/models--someone--whisperkit"
    linked = repository / "snapshots/0/toy/AudioEncoder.mlmodelc"
    (linked / "weights").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for name in "model.mil", "weights/weight.bin":
        (linked / name).symlink_to(shutil.copy(bundle / name, repository / "blobs"))
    assert np.array_equal(encode(linked.parent), expected)

    (bundle / "model.mil").write_bytes(text.decode().encode("utf-16"))
    refused(bundle, "utf-8")


def mutated_text(rng, text):
    """Most changes keep the syntax, so that they reach the ops and the rewrites."""
    pattern = rng.choice(
        [r"\bv\d+_\d+\b(?=[,)])", r"(?<=[\[ (])-?\d+(?=[,\])])", r"(?<== )\w+(?=\()", r"\w+(?= =)", r"\w+", r"\S"]
    )
    found = list(re.finditer(pattern, text))
    target, donor = (found[index] for index in rng.integers(len(found), size=2))
    new = donor[0] if rng.random() < 0.7 else rng.choice(["", "0", "-1", "2147483647", "?", "nan", "(", '"', "\0", "é"])
    return text[: target.start()] + new + text[target.end() :]


def survives(bundle):
    """Whether the bundle runs. If so, the rewrites and the kernels must not have changed its meaning."""
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            encoder = melenc.load(bundle, threads=1)
            found = encoder.encode(MEL)
            expected = encoder.model.runtime("reference", "cpu", 1).run({"mel": MEL.T}, ("output",))["output"]
    except MelencError:
        return False
    if np.isfinite(expected).all():
        assert np.linalg.norm(found - expected) <= 0.05 * np.linalg.norm(expected)
    return True


@pytest.mark.parametrize(
    "spelling",
    [{"weights": "outliers", "norm": "spelt"}, {"weights": "low rank", "attention": "matmul"}, {"attention": "split"}],
)
@memory_cap()
def test_fuzzed_text_runs_right_or_is_refused(spelling, tmp_path, rounds=150):
    rng, toy = np.random.default_rng(0), ToyEncoder(TENSORS, MEL, **spelling)
    bundle, ran = toy.save(tmp_path, toy.output), 0
    for _ in range(rounds):
        (bundle / "model.mil").write_text(mutated_text(rng, toy.text(toy.output)))
        ran += survives(bundle)
    assert 0 < ran < rounds


@memory_cap()
def test_fuzzed_weights_run_right_or_are_refused(bundle, rounds=100):
    rng, weights, ran = np.random.default_rng(0), bundle / "weights/weight.bin", 0
    clean = weights.read_bytes()
    for _ in range(rounds):
        at = int(rng.integers(len(clean) // 64) * 64 + rng.integers(24))
        weights.unlink()
        weights.write_bytes(clean[:at] if rng.random() < 0.1 else patched(at, rng.bytes(rng.integers(1, 9)))(clean))
        ran += survives(bundle)
    assert 0 < ran < rounds
