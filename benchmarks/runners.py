"""Us and each peer behind one interface: `start(model, folder, threads)` returns `encode(mel) -> features`.

A peer that needs a converted model makes it in `folder` the first time.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Encode = Callable[[np.ndarray], np.ndarray]


class Runner(NamedTuple):
    kind: str  # the number format of a peer, or one of our precisions
    needs: tuple[str, ...]
    start: Callable[[str, Path, int], Encode]

    @property
    def installed(self) -> bool:
        return all(importlib.util.find_spec(module) for module in self.needs)


def _melenc(precision: str, model: str, folder: Path, threads: int) -> Encode:
    import melenc

    return melenc.load(model, precision=precision, threads=threads).encode


def _torch_encoder(model: str, dtype: str = "float32") -> Any:
    """transformers' encoder as a module from a mel to a tensor."""
    import torch
    from transformers import WhisperModel

    class Features(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = WhisperModel.from_pretrained(model, dtype=getattr(torch, dtype)).encoder

        def forward(self, mel: Any) -> Any:
            return self.encoder(mel).last_hidden_state

    torch.set_grad_enabled(False)
    return Features().eval()


def _example(folder: Path) -> np.ndarray:
    return np.load(folder / "calibration.npy")[None]


def _torch(dtype: str, compiled: bool, model: str, folder: Path, threads: int) -> Encode:
    import torch

    torch.set_num_threads(threads)
    encoder = _torch_encoder(model, dtype)
    if compiled:
        encoder = torch.compile(encoder, options={"freezing": True})
    return lambda mel: encoder(torch.from_numpy(mel)[None].to(getattr(torch, dtype)))[0].float().numpy()


def _openvino_model(model: str, folder: Path, int8: bool) -> Path:
    import openvino

    path = folder / ("openvino-int8.xml" if int8 else "openvino.xml")
    if not path.exists():
        example = _example(folder)
        if int8:
            import nncf

            plain = openvino.Core().read_model(_openvino_model(model, folder, int8=False))
            converted = nncf.quantize(
                plain, nncf.Dataset([example]), subset_size=1, model_type=nncf.ModelType.TRANSFORMER
            )
        else:
            import torch

            converted = openvino.convert_model(
                _torch_encoder(model), example_input=torch.from_numpy(example), input=example.shape
            )
        openvino.save_model(converted, path)
    return path


def _openvino(kind: str, model: str, folder: Path, threads: int) -> Encode:
    import openvino

    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if kind != "int8":  # around int8 products OpenVINO picks the fastest format itself
        settings["INFERENCE_PRECISION_HINT"] = {"float32": "f32", "bf16": "bf16"}[kind]
    path = _openvino_model(model, folder, kind == "int8")
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda mel: request.infer([mel[None]])[0][0]


def _onnxruntime(model: str, folder: Path, threads: int) -> Encode:
    import onnxruntime

    path = folder / "encoder.onnx"
    if not path.exists():
        import torch

        torch.onnx.export(_torch_encoder(model), (torch.from_numpy(_example(folder)),), path, input_names=["mel"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda mel: session.run(None, {"mel": mel[None]})[0][0]


def _ctranslate2(kind: str, model: str, folder: Path, threads: int) -> Encode:
    import ctranslate2

    path = folder / "ctranslate2"
    if not path.exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(path), quantization="float16")
    whisper = ctranslate2.models.Whisper(str(path), compute_type=kind, intra_threads=threads)
    return lambda mel: np.array(whisper.encode(ctranslate2.StorageView.from_array(mel[None])))[0]


TORCH = ("torch", "transformers")
RUNNERS = {
    "melenc-accurate": Runner("accurate", (), partial(_melenc, "accurate")),
    "melenc-fast": Runner("fast", (), partial(_melenc, "fast")),
    "openvino-float32": Runner("float32", ("openvino", *TORCH), partial(_openvino, "float32")),
    "openvino-bf16": Runner("bf16", ("openvino", *TORCH), partial(_openvino, "bf16")),
    "openvino-int8": Runner("int8", ("openvino", "nncf", *TORCH), partial(_openvino, "int8")),
    "torch-float32": Runner("float32", TORCH, partial(_torch, "float32", False)),
    "torch-bf16": Runner("bf16", TORCH, partial(_torch, "bfloat16", False)),
    "compile-float32": Runner("float32", TORCH, partial(_torch, "float32", True)),
    "compile-bf16": Runner("bf16", TORCH, partial(_torch, "bfloat16", True)),
    "onnxruntime-float32": Runner("float32", ("onnxruntime", "onnxscript", *TORCH), _onnxruntime),
    "ctranslate2-float32": Runner("float32", ("ctranslate2", *TORCH), partial(_ctranslate2, "float32")),
    "ctranslate2-int8": Runner("int8", ("ctranslate2", *TORCH), partial(_ctranslate2, "int8")),
}
