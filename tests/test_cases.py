"""`melenc cases`."""

import copy
import json
import random

import numpy as np
import pytest
from conftest import shared
from memory_cap import memory_cap
from onnx_nodes import run_node

from melenc import MelencError
from melenc.cases import metrics, running
from melenc.cases.files import read_cases
from melenc.cli import main
from melenc.ops import group_query_attention

ATTENTION_SEED, SCATTER_SEED = "seeds/group_query_attention.jsonc", "seeds/tensor_scatter.bench.json"


@pytest.fixture(autouse=True)
def brief_benchmarks(monkeypatch):
    monkeypatch.setattr(running, "SECONDS", 0)


@pytest.fixture
def cases(capsys):
    def run(*arguments):
        status = main(["cases", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, json.loads(out)["cases"] if out else err

    return run


def statuses(records):
    return [record["status"] for record in records]


def entry(operator, inputs, outputs, domain="", **attributes):
    def tensor(x):
        return {"data": None} if x is None else {"data": x.ravel().tolist(), "dims": x.shape, "type": x.dtype.name}

    return {
        "operator": operator,
        "opset": {"domain": domain, "version": 24},
        "attributes": [{"name": name, "data": value} for name, value in attributes.items()],
        "cases": [{"inputs": list(map(tensor, inputs)), "outputs": list(map(tensor, outputs))}],
    }


def scatter_entry(expected=(1, 7, 3), **attributes):
    inputs = np.float32([[1, 2, 3]]), np.float32([[7]]), np.array([1])
    return entry("TensorScatter", inputs, [np.float32([expected])], **{"axis": 1} | attributes)


def benchmark(metric="numel(shapes.past) * dtypeBytes(args.dtype)"):
    inputs = {
        "past": {"dtype": "float16", "shape": [1, 4, 2], "dist": "uniform", "seed": 1, "scale": 2, "offset": -1},
        "update": {"dtype": "float16", "shape": [1, 1, 2]},
        "writeIndices": {"dtype": "uint32", "shape": [1], "data": {"kind": "values", "values": [3]}},
    }
    case = {"inputs": inputs, "outputs": {"present": {"shape": [1, 4, 2]}}, "vars": {"dtype": "float16"}}
    return {"op": "ai.onnx.TensorScatter", "cases": [case | {"bench": {"metrics": [{"type": "x", "value": metric}]}}]}


def written(tmp_path, document):
    (tmp_path / "cases.jsonc").write_text(json.dumps(document))
    return tmp_path / "cases.jsonc"


def test_the_attention_seed_passes_but_for_its_wrong_case(cases):
    status, records = cases(shared(ATTENTION_SEED))
    assert status == 1 and statuses(records) == ["passed"] * 15 + ["mismatch"]
    assert records[15]["reference"]["status"] == records[15]["kernels"]["status"] == "mismatch"


@pytest.mark.parametrize("precision", ["reference", "accurate"])
def test_the_right_value_of_that_case(precision):
    case = read_cases(shared(ATTENTION_SEED))[15]
    output, *presents = group_query_attention(*case.inputs, **case.operation.attributes, precision=precision)
    np.testing.assert_allclose(output[0, :, :16], np.tile([1, 9, 1, 1, 2, 2, 2, 2], (3, 2)), atol=1e-5)
    np.testing.assert_allclose(output[0, :, 16:], case.expected[0][0, :, 16:], atol=1e-4)
    assert np.array_equal(presents, case.expected[1:])


@pytest.mark.parametrize(
    ("name", "reference", "kernels"),
    [
        *((name, "passed", "passed") for name in ("conv1d", "gelu", "layer-norm")),
        ("softmax", "passed", "unsupported"),
        *((name, "unsupported", "unsupported") for name in ("batch-norm", "einsum")),
    ],
)
def test_other_operators_files(cases, name, reference, kernels):
    status, records = cases(shared(f"op_cases/{name}.jsonc"))
    assert status == 0 and set(statuses(records)) == {kernels}
    assert {(x["reference"]["status"], x["kernels"]["status"]) for x in records} == {(reference, kernels)}


def test_the_multi_head_file_passes_but_for_two_values_that_are_good_to_1e_3_only(cases):
    path = shared("op_cases/multihead-attention.jsonc")
    assert statuses(cases(path)[1]) == ["passed"] * 15 + ["mismatch"] * 2 + ["passed"]
    assert statuses(cases(path, "--tolerance", 1e-3)[1]) == ["passed"] * 18
    for case in read_cases(path)[15:17]:
        case.expected[:] = run_node("MultiHeadAttention", case.inputs, 3, **case.operation.attributes)
        assert {outcome.status for outcome in running.run_case(case, 2, 1e-5).values()} == {"passed"}


def test_cases_recorded_from_onnxruntime_pass(cases, tmp_path):
    rng, entries = np.random.default_rng(0), []
    cache = [(2, 2, 3, 4)] * 2
    for operator, shapes, outputs, attributes in [
        ("Conv", [(2, 3, 9), (4, 3, 3), (4,)], 1, {"strides": [2], "pads": [2, 1]}),
        ("LayerNormalization", [(2, 3, 5), (3, 5), (3, 5)], 1, {"axis": 1, "epsilon": 0.1}),
        ("Gelu", [(3, 50)], 1, {}),
        ("MultiHeadAttention", [(2, 5, 8)] * 3 + [(24,), None, (1, 2, 5, 8), *cache], 3, {"num_heads": 2}),
        ("MultiHeadAttention", [(2, 5, 8)] * 3, 1, {"num_heads": 2, "unidirectional": 1, "scale": 0.1}),
    ]:
        inputs = [shape and rng.standard_normal(shape, np.float32) for shape in shapes]
        domain = "com.microsoft" if "Attention" in operator else ""
        entries.append(entry(operator, inputs, run_node(operator, inputs, outputs, **attributes), domain, **attributes))
    status, records = cases(written(tmp_path, entries))
    assert status == 0 and statuses(records) == ["passed"] * 5


def test_the_benchmark_seed_runs_with_its_own_metrics(cases):
    status, records = cases(shared(SCATTER_SEED))
    assert status == 0 and statuses(records) == ["measured"] * 3
    assert [[x["per_run"] for x in one["kernels"]["metrics"]] for one in records] == [[], [66_586_608], [33_030_648]]
    assert [record["index"] for record in cases(shared(SCATTER_SEED), "--preset", "smoke")[1]] == [0]
    assert cases(shared(SCATTER_SEED), "--preset", "model") == (2, "melenc: no case has the preset 'model'\n")


def test_benchmark_files_named_for_their_operator(cases):
    names = "com.microsoft.GroupQueryAttention", "ai.onnx.Softmax"
    status, records = cases(*(shared(f"bench_cases/{name}.bench.excerpt.json") for name in names))
    assert status == 0 and statuses(records) == ["measured"] * 3 + ["unsupported"] * 2
    assert records[2]["kernels"]["metrics"][0]["per_run"] == 4 * 2048 * 4096


def test_each_outcome_is_told_apart(cases, tmp_path):
    strings = scatter_entry()
    strings["cases"][0]["inputs"][0]["type"] = "string"
    entries = {
        "passed": [scatter_entry()],
        "mismatch": [scatter_entry((1, 7.001, 3)), scatter_entry((1, 7)), scatter_entry((1, np.nan, 3))],
        "unsupported": [scatter_entry(novel=1), scatter_entry(out=1), scatter_entry(domain="other"), strings],
        "error": [scatter_entry(axis=0)],
    }
    for outcome, document in entries.items():
        status, records = cases(written(tmp_path, document))
        assert set(statuses(records)) == {outcome} and status == (outcome in ("mismatch", "error"))


def test_the_table_shows_names_as_text(tmp_path, capsys):
    path = tmp_path / "cases.jsonc"
    path.write_bytes(
        b"\xef\xbb\xbf// saved on Windows\r\n" + json.dumps([scatter_entry() | {"name": "\x1b[2J"}]).encode()
    )
    assert main(["cases", str(path)]) == 0
    assert capsys.readouterr().out == "passed      cases.jsonc 0  \\x1b[2J / 0\n1 passed\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b"[{", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        ("[]".encode("utf-16"), "not UTF-8"),
        (b"3", "expected a list"),
        (b"[]", "no cases"),
        (b"{cases: []}", "no 'op'"),
        (b"[{operator: 'Gelu', cases: [{inputs: []}]}]", "entry 0: case 0: no 'outputs'"),
        (b"[{operator: 'Gelu', cases: [{inputs: [], outputs: []}]}]", "no expected output"),
        (b"[{operator: 'Gelu', cases: [{inputs: [{data: [1], dims: [2], type: 'int8'}]}]}]", "do not fill"),
        (b"[{operator: 'Gelu', cases: [{inputs: [{data: [999], dims: [], type: 'int8'}]}]}]", "beyond the range"),
        (b"{op: 'Gelu', cases: [{inputs: {x: {dtype: 'float32', shape: [99999, 99999]}}}]}", "limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_files(cases, tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    status, message = cases(tmp_path / "bad.json")
    assert status == 2 and cause in message and "bad.json" in message and message.count("\n") == 1


def test_metrics_are_arithmetic_and_nothing_else(cases, tmp_path):
    scopes = {"shapes": {"x": (2, 5)}, "args": {"dtype": "float16", "n": 3}}
    assert (
        metrics.evaluate("-args.n + dim(shapes.x, -1) * (numel(shapes.x) - 1) / dtypeBytes(args.dtype)", scopes) == 19.5
    )
    for text in (
        "9 ** 9",
        "args.m",
        "args.__class__",
        "shapes.x * 9",
        "'a' * 9",
        "1 / 0",
        "1 +",
        "-" * 499 + "x",
        "1" * 501,
    ):
        with pytest.raises(MelencError, match="metric"):
            metrics.evaluate(text, scopes)
    status, message = cases(written(tmp_path, benchmark(f"open({str(tmp_path / 'made')!r}, 'w')")))
    assert status == 2 and "cannot use" in message and not (tmp_path / "made").exists()


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


@memory_cap()
def test_damaged_files_give_an_outcome_or_a_clear_error(tmp_path):
    x, rng, seen = np.ones((1, 2, 2), np.float32), random.Random(0), set()
    heads = {"domain": "com.microsoft", "num_heads": 1}
    entries = [
        scatter_entry(),
        entry("Conv", [x, x], [x], strides=[1], pads=[1, 0], kernel_shape=[2], group=1),
        entry("LayerNormalization", [x, x[0, 0]], [x], axis=-1, epsilon=1),
        entry("Softmax", [x], [x], axis=1),
        entry("Gelu", [x], [x], approximate="none"),
        entry("MultiHeadAttention", [x, x, x, None, None, x[None], x[None], x[None]], [x], **heads),
        entry("GroupQueryAttention", [x, x, x, None, None, np.int32([1])], [x], **heads, kv_num_heads=1, scale=1),
    ]
    documents = json.loads(json.dumps([benchmark(), *([one] for one in entries)]))
    odd = [None, 0, 1, -1, 2**70, 1e300, True, "x", "int32", "bool", "float16", [], [4], [0], [[]], [1, 1, 2, 2], {}]
    for _ in range(1500):
        document = copy.deepcopy(rng.choice(documents))
        parent, key = rng.choice(list(places(document)))
        parent[key] = rng.choice(odd)
        if rng.random() < 0.1:
            del parent[key]
        try:
            for case in read_cases(written(tmp_path, document)):
                for outcome in running.run_case(case, 1, 1e-4).values():
                    assert "Unable to allocate" not in outcome.detail
                    seen.add(outcome.status)
        except MelencError:
            seen.add("refused")
    assert seen == {*running.STATUSES, "refused"}
