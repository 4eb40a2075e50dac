"""The `forward` that `patch` gives to transformers' WhisperEncoder.

The module stays where it is, because generation reads its `conv1`, and saving the model needs its weights.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from . import tracing
from .agreement import EXACT, INTEGER, ROUNDED, check_agreement
from .encoder import Encoder
from .engine.errors import MelencError
from .loading import load
from .models.in_memory import find_encoder, torch_module

ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")

# For word timestamps, `generate` asks the whole model for attentions and uses only the decoder's.
_attentions_are_unused = ContextVar("attentions_are_unused", default=False)


def patch_transformers(model: Any, encoder: Encoder | None) -> None:
    module = find_encoder(model)
    if module.config.model_type != "whisper":
        raise MelencError(f"patch takes Whisper models, not {module.config.model_type}; melenc.load takes this one")
    forward = Forward(module, encoder)
    forward.current_encoder()  # a refusal leaves the model as it was
    module.forward = forward
    for owner in torch_module(model).modules():
        if hasattr(type(owner), "detect_language"):
            owner.generate = partial(_generate, owner.generate)


def _generate(generate: Callable[..., Any], *args: Any, **options: Any) -> Any:
    token = _attentions_are_unused.set(not options.get("output_attentions"))
    try:
        return generate(*args, **options)
    finally:
        _attentions_are_unused.reset(token)


class _NoGradient(torch.autograd.Function):
    """Much inference runs without `no_grad`, so only a backward pass that reaches the encoder is an error."""

    @staticmethod
    def forward(context: Any, features: Any, source: Any) -> Any:
        return features.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise MelencError("a patched encoder gives no gradients; freeze it (freeze_encoder()), or train unpatched")


class Forward:
    def __init__(self, module: Any, given: Encoder | None) -> None:
        self._module, self._given = module, given
        self._ready: tuple[list[Any], Encoder] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model prepares its own encoder when it first runs."""
        return Forward, (None, self._given), {"_module": self._module}

    def current_encoder(self) -> Encoder:
        """The encoder for the module as it is now: new weights or adapters are loaded, or checked, again."""
        state = _state_of(self._module)
        if self._ready is None or self._ready[0] != state:
            if self._given is not None:
                self._check(self._given)
            self._ready = state, self._given or load(self._module, threads=torch.get_num_threads())
        return self._ready[1]

    def _check(self, encoder: Encoder) -> None:
        module, like = self._module, self._module.layer_norm.weight

        def own(mel: np.ndarray) -> np.ndarray:
            modes = {part: part.training for part in module.modules()}
            try:
                with torch.no_grad():
                    features = type(module).forward(module.eval(), torch.from_numpy(mel).to(like))[0]
            finally:
                for part, mode in modes.items():
                    part.training = mode
            return np.asarray(features.float().cpu().numpy())

        window = module.config.num_mel_bins, 2 * module.config.max_source_positions
        size = min(parameter.element_size() for parameter in module.parameters())
        is_integer = size == 1 or any("quantized" in type(part).__module__ for part in module.modules())
        is_rounded = size == 2 or torch.is_autocast_enabled(like.device.type)
        check_agreement(encoder, own, window, INTEGER if is_integer else ROUNDED if is_rounded else EXACT)

    def __call__(self, input_features: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        """Like transformers' own, it ignores `attention_mask`."""
        module = self._module

        def option(name: str, default: Any = None) -> Any:
            return getattr(module.config, name, default) if kwargs.get(name) is None else kwargs[name]

        if option("output_attentions") and not _attentions_are_unused.get():
            raise MelencError("a patched encoder gives no attention weights; leave output_attentions out")
        for name in "head_mask", "adapter_names", "is_causal":
            if option(name) is not None and option(name) is not False:
                raise MelencError(f"a patched encoder does not take {name}")
        _refuse_what_runs_inside(module)
        encoder = self.current_encoder()
        if input_features.ndim != 3 or input_features.shape[-1] != encoder.max_frames:
            raise MelencError(
                f"Whisper takes whole windows, (batch, {encoder.n_mels}, {encoder.max_frames}), "
                f"not {tuple(input_features.shape)}"
            )

        taps = _hidden_taps(encoder, option("output_hidden_states"), option("tie_last_hidden_states") is not False)
        mels = input_features.detach().float().cpu().numpy()
        if taps:
            traces = [encoder.trace(mel, ["output", *filter(None, taps)]) for mel in mels]
            arrays = {name: np.stack([trace[name] for trace in traces]) for name in traces[0]}
        else:
            arrays = {"output": encoder.encode(mels)}
        values = {name: torch.from_numpy(array).to(module.layer_norm.weight) for name, array in arrays.items()}
        source = next((x for x in (input_features, *module.parameters()) if x.requires_grad), None)
        if source is not None and torch.is_grad_enabled():
            values = {name: _NoGradient.apply(value, source) for name, value in values.items()}
        hidden_states = tuple(name and values[name] for name in taps) or None
        result = BaseModelOutput(last_hidden_state=values["output"], hidden_states=hidden_states)
        return result.to_tuple() if option("return_dict") is False else result


def _hidden_taps(encoder: Encoder, wanted: Any, ends_normalised: bool) -> list[str | None]:
    """`wanted` is a flag, an index or a list of indices; what it does not select is None."""
    names = tracing.hidden_states(encoder.model) if ends_normalised else tracing.main_taps(encoder.model)[:-1]
    if wanted is None or isinstance(wanted, bool):
        return list(names) if wanted else []
    chosen = {wanted} if isinstance(wanted, int) else set(wanted)
    return [name if {i, i - len(names)} & chosen else None for i, name in enumerate(names)]


def _state_of(module: Any) -> list[Any]:
    """It changes when a weight is replaced or written to (other than through `.data`), or an adapter is switched."""
    weights = [(x.data_ptr(), x.dtype, x.is_inference() or x._version) for x in module.parameters()]
    adapted = [part for part in module.modules() if hasattr(type(part), "active_adapters") and part is not module]
    return [*weights, *(repr(getattr(part, name, None)) for part in adapted for name in ADAPTER_STATE)]


def _refuse_what_runs_inside(module: Any) -> None:
    config = module.config
    rates = config.dropout, config.attention_dropout, config.activation_dropout, config.encoder_layerdrop
    if module.training and any(rates):
        raise MelencError("a patched encoder has no dropout; call eval() on it, or train unpatched")
    for name, part in module.named_modules():
        for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values()) if name else ():
            if not str(getattr(hook, "__module__", "")).startswith(("transformers.", "peft.")):
                raise MelencError(
                    f"a patched encoder would never call the hook on its {name}; use output_hidden_states"
                )
