"""The oracle's verdicts on transformers, honest and with planted mistakes: trained weights and real speech."""

import sys

import numpy as np
import pytest
from conftest import LARGE, ROOT, SAMPLE, SMALL, SPEECH, TINY, error, large_model, loaded, shared

import melenc
from melenc.oracle.comparison import compare
from melenc.oracle.rounding import FORMATS

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
sys.path.append(str(ROOT / "benchmarks"))
import ports  # noqa: E402

OVERFLOW = "variance overflows fp16"


def judge(mel, taps, model=TINY, **options):
    return compare(loaded(model, "reference"), mel, taps, **options)


def up_to(taps, last):
    return {name: taps[name] for name in list(taps)[: list(taps).index(last) + 1]}


@pytest.fixture(scope="module")
def short(mel):
    return mel[:, :256]


@pytest.mark.parametrize("clip", SPEECH)
@pytest.mark.parametrize("expect", ["float32", "float16", "bfloat16", "int8"])
def test_honest_runs_pass(clip, expect):
    mel = melenc.log_mel(shared(f"audio/{clip}"))[:, :400]
    report = judge(mel, ports.honest(TINY, mel, expect), expect=expect)
    assert report.ok and report.conclusive and report.cause is None, str(report)
    assert not any("noise" in warning for warning in report.warnings)


@large_model
def test_honest_bfloat16_passes_on_the_large_model():
    mel = melenc.log_mel(SAMPLE, 128)
    assert judge(mel, ports.honest(LARGE, mel, "bfloat16"), LARGE, expect="bfloat16")


@pytest.mark.parametrize(("run", "expect"), [("bfloat16", "float32"), ("bfloat16", "float16"), ("int8", "bfloat16")])
def test_a_coarser_run_fails_with_no_cause(short, run, expect):
    report = judge(short, ports.honest(TINY, short, run), expect=expect)
    assert (report.ok, report.first_bad, report.cause) == (False, "layers.0" if run == "int8" else "stem", None)


@pytest.mark.parametrize("name", [name for name in ports.MISTAKES if name != OVERFLOW])
def test_planted_mistakes_are_found_and_named(short, name):
    plant, first_bad, cause = ports.MISTAKES[name]
    report = judge(short, ports.run(TINY, short, "float32", plant))
    assert (report.first_bad, report.cause) == (first_bad, cause)


def test_whisper_small_overflows_a_variance_in_fp16(mel):
    mel, (plant, _, cause) = mel[:, :600], ports.MISTAKES[OVERFLOW]
    report = judge(mel, up_to(ports.run(SMALL, mel, "float32", plant), "layers.7"), SMALL)
    assert (report.first_bad, report.cause) == ("layers.7", cause)
    assert any("layers.6 reaches" in warning and "square overflows" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("plant", "cause", "detail"),
    [
        (ports.setting("WhisperAttention", scaling=1 / 64), "attention scale", "0.0156"),
        (ports.setting("WhisperAttention", scaling=0.3), "attention scale", "0.3;"),
        (ports.setting("LayerNorm", eps=1e-12), "epsilon", "nearly 0"),
        (ports.setting("LayerNorm", eps=1e-4), "epsilon", "0.0001"),
        (ports.setting("WhisperAttention", num_heads=8, head_dim=48), "head split", "is 8"),
        (ports.key_chunks(3, 1), "softmax within key chunks", "summed"),
        (lambda e: setattr(e.conv2, "padding_mode", "replicate"), "conv padding", "conv2"),
        (lambda e: e.layers[0].self_attn.v_proj.bias.zero_(), "missing bias", "v_proj"),
        (ports.norms(lambda d: d.half().square().mean(-1, keepdim=True)), "fp16 overflow in a norm's variance", "fp16"),
    ],
)
def test_other_forms_of_the_mistakes(short, plant, cause, detail):
    report = judge(short, up_to(ports.run(TINY, short, "float32", plant), "layers.0"))
    assert report.cause == cause and detail in report.detail


@pytest.mark.parametrize("layer", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.out_proj", "fc2"])
def test_no_cause_is_invented_and_later_taps_are_not_blamed(short, layer):
    taps = ports.run(TINY, short, "float32", lambda e: e.layers[2].get_submodule(layer).weight.mul_(1.01))
    report = judge(short, taps)
    assert [tap.status for tap in report.taps] == ["ok", "ok", "ok", "bad", "drifted", "drifted"]
    assert (report.first_bad, report.cause) == ("layers.2", None)


@pytest.mark.parametrize("name", ["no attention scale", "reflected conv padding"])
def test_a_mistake_is_named_through_bfloat16_noise(short, name):
    plant, first_bad, cause = ports.MISTAKES[name]
    report = judge(short, up_to(ports.run(TINY, short, "bfloat16", plant), first_bad), expect="bfloat16")
    assert (report.first_bad, report.cause) == (first_bad, cause)


def test_the_output_alone_names_a_cause_but_is_too_few_taps_in_bfloat16(short):
    report = judge(short, ports.run(TINY, short, "float32", ports.MISTAKES["tanh GELU"].plant)["output"])
    assert (report.first_bad, report.cause, report["output"].blocks) == ("output", "tanh GELU", 4)
    report = judge(short, ports.honest(TINY, short, "bfloat16")["output"], expect="bfloat16")
    assert report.ok and not report.conclusive and "Too few taps" in str(report)


def test_transformers_own_result_as_it_is(mel):
    batch = torch.tensor(mel[None])
    result = ports.pretrained(TINY, "float32")(batch, output_hidden_states=True)
    report = judge(batch, result.hidden_states)
    assert report.ok and report.conclusive
    assert [tap.name for tap in report.taps] == ["stem", "layers.0", "layers.1", "layers.2", "output"]


def test_values_inside_a_block_match_transformers_modules(tiny, short):
    modules = {"attention_norm": "self_attn_layer_norm", "attention_out": "self_attn.out_proj", "mlp_out": "fc2"}
    modules |= {"mlp_norm": "final_layer_norm", "mlp_hidden": "activation_fn"}
    modules |= {name: f"self_attn.{name}_proj" for name in "qkv"}
    theirs = {}

    def hook(encoder):
        for name, path in modules.items():
            module = encoder.layers[1].get_submodule(path)
            module.register_forward_hook(lambda _, __, y, name=name: theirs.update({f"layers.1.{name}": y[0].numpy()}))

    ports.run(TINY, short, "float32", hook)
    assert len(theirs) == 8 and judge(short, theirs).ok
    assert all(error(value, theirs[name]) < 1e-3 for name, value in tiny.trace(short, theirs).items())


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_simulated_rounding_is_pytorchs(name):
    rng = np.random.default_rng(0)
    x = (rng.choice([-1, 1], 100_000) * np.exp(rng.uniform(-9, 11, 100_000))).astype(np.float32)
    theirs, ours = torch.tensor(x).to(getattr(torch, name)).float().numpy(), FORMATS[name].rounded(x)
    assert np.array_equal(abs(ours - x), abs(theirs - x))  # a tie may go either way
