"""Writing Core ML bundles. Each op is given its result in NumPy, so a program comes with its own expected values."""

import struct
from dataclasses import dataclass

import numpy as np
from scipy.special import erf

NAMES = {"float16": "fp16", "float32": "fp32", "float64": "fp16", "int64": "int32"}
CODES = {"fp16": 1, "fp32": 2, "uint8": 3, "int8": 4}


@dataclass
class Var:
    name: str
    value: np.ndarray


class Text(str):
    """A value that is already in MIL's syntax."""


class Writer:
    def __init__(self, version="1.0"):
        self.version, self.inputs, self.lines, self.weights = version, [], [], bytearray(struct.pack("<II56x", 0, 2))

    def type(self, element, shape=()):
        return element if self.version == "1.3" and not shape else f"tensor<{element}, {list(shape)}>"

    def type_of(self, value):
        return self.type(NAMES.get(value.dtype.name, value.dtype.name), value.shape)

    def blob_at(self, offset, type):
        path, uint64 = self.literal("@model_path/weights/weight.bin"), self.type("uint64")
        return Text(f"{type}(BLOBFILE(path = {path}, offset = {uint64}({offset})))")

    def blob(self, value):
        self.weights += bytes(-len(self.weights) % 64)
        offset, code = len(self.weights), CODES[NAMES.get(value.dtype.name, value.dtype.name)]
        self.weights += struct.pack("<IIQQ40x", 0xDEADBEEF, code, value.nbytes, offset + 64) + value.tobytes()
        return self.blob_at(offset, self.type_of(value))

    def literal(self, value):
        if isinstance(value, Var | Text):
            return getattr(value, "name", value)
        if isinstance(value, str):
            return f'{self.type("string")}("{value}")'
        if isinstance(value, tuple):
            return f"({', '.join(map(self.literal, value))})"
        value = np.asarray(value, np.float32 if isinstance(value, float) else None)
        if value.size > 16 and value.dtype.name in ("float16", "float32", "uint8", "int8"):
            return self.blob(value)
        return f"{self.type_of(value)}({_nested(value.tolist())})"

    def input(self, name, value):
        self.inputs.append(f"{self.type_of(value)} {name}")
        return Var(name, np.float64(value))

    def op(self, op, result, attributes=(), **arguments):
        results = result if isinstance(result, list) else [result]
        made = [Var(f"v{len(self.lines)}_{index}", np.asarray(value)) for index, value in enumerate(results)]
        declared = ", ".join(f"{self.type_of(var.value)} {var.name}" for var in made)
        inside, after = (
            ", ".join(f"{key} = {self.literal(value)}" for key, value in part.items())
            for part in (arguments, {"name": "same for all", **dict(attributes)})
        )
        self.lines.append(f"        {declared} = {op}({inside})[{after}];")
        return made if isinstance(result, list) else made[0]

    def const(self, value):
        return Var(self.op("const", value, {"val": value}).name, np.float64(value))

    def text(self, *outputs):
        strings = f"{self.type('string')}, {self.type('string')}"
        head = [f"program({self.version})", f'[buildInfo = dict<{strings}>({{{{"coremlc-version", "1"}}}})]', "{"]
        tail = [f"    }} -> ({', '.join(var.name for var in outputs)});", "}"]
        return "\n".join([*head, f"    func main<ios16>({', '.join(self.inputs)}) {{", *self.lines, *tail])

    def save(self, folder, *outputs):
        bundle = folder / "Model.mlmodelc"
        (bundle / "weights").mkdir(parents=True, exist_ok=True)
        (bundle / "model.mil").write_text(self.text(*outputs))
        (bundle / "weights/weight.bin").write_bytes(self.weights)
        return bundle


def _nested(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_nested, value))}]"
    return value.hex() if isinstance(value, float) else str(value).lower()


class ToyEncoder(Writer):
    """An encoder from toys.toy_tensors, spelt as one of the published families spells it, perhaps with a fault."""

    def __init__(self, tensors, mel, heads=2, weights="dense", norm="batch", attention="chunks", fault=None):
        super().__init__("1.3" if attention == "matmul" else "1.0")
        self.tensors, self.heads, self.fault, self.rng = dict(tensors), heads, fault, np.random.default_rng(0)
        self.weight_form, self.norm_form, self.attend = weights, norm, getattr(self, f"attend_{attention}")
        x = self.input("features", mel[None, :, None])
        x = self.gelu(self.project(self.gelu(self.project(x, "conv1")), "conv2", stride=2))
        x = self.add(x, self.const(tensors["embed_positions.weight"].T[None, :, None].copy()))
        for layer in range(sum(name.endswith("fc1.bias") for name in tensors)):
            h = self.norm(x, f"layers.{layer}.self_attn_layer_norm")
            h = self.attend(*(self.project(h, f"layers.{layer}.self_attn.{p}_proj") for p in "qkv"))
            x = self.add(x, self.project(h, f"layers.{layer}.self_attn.out_proj"))
            h = self.gelu(self.project(self.norm(x, f"layers.{layer}.final_layer_norm"), f"layers.{layer}.fc1"))
            x = self.add(x, self.project(h, f"layers.{layer}.fc2"))
        self.output = self.norm(x, "layer_norm")
        self.expected = self.output.value[0, :, 0].T
        if attention == "split":
            x = self.transpose(self.op("squeeze", self.output.value[:, :, 0], x=self.output, axes=[2]), 0, 2, 1)
            self.output = self.op("cast", np.float32(x.value), x=x, dtype="fp32")

    def add(self, x, y):
        return self.op("add", x.value + y.value, x=x, y=y)

    def mul(self, x, y):
        y = self.const(np.float16(y)) if isinstance(y, float) else y
        return self.op("mul", x.value * y.value, x=x, y=y)

    def transpose(self, x, *perm):
        return self.op("transpose", x.value.transpose(perm), x=x, perm=list(perm))

    def reshape(self, x, *shape):
        return self.op("reshape", x.value.reshape(shape), x=x, shape=list(shape))

    def concat(self, parts, axis):
        return self.op("concat", np.concatenate([part.value for part in parts], axis), values=tuple(parts), axis=axis)

    def gelu(self, x):
        if self.fault == "tanh gelu":
            y = x.value / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x.value + 0.044715 * x.value**3)))
            return self.op("gelu", y, x=x, mode="TANH_APPROXIMATION")
        return self.op("gelu", x.value / 2 * (1 + erf(x.value / 2**0.5)), x=x, mode="EXACT")

    def softmax(self, x, axis):
        return self.op("softmax", np.exp(x.value) / np.exp(x.value).sum(axis, keepdims=True), x=x, axis=axis)

    def conv(self, x, weight, bias=None, stride=1, pad=None):
        taps = weight.value.shape[-1]
        pad = pad or [taps // 2] * 2
        padded = np.pad(x.value[0, :, 0], ((0, 0), pad))
        y = sum(weight.value[:, :, 0, i] @ padded[:, i : padded.shape[1] - taps + 1 + i : stride] for i in range(taps))
        y, extra = (y, {}) if bias is None else (y + np.float64(bias)[:, None], {"bias": self.const(bias)})
        geometry = {"strides": [stride, stride], "pad_type": "custom", "pad": [0, 0, *pad]}
        return self.op("conv", y[None, :, None], x=x, weight=weight, **geometry, **extra)

    def project(self, x, name, stride=1):
        """Also records in `tensors` the weight that the compressed parts add up to."""
        original, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        weight = original.reshape(*original.shape[:2], 1, -1)
        if self.weight_form == "dense":
            return self.conv(x, self.const(weight), bias, stride)
        table, shape = np.linspace(-0.3, 0.3, 16).astype(np.float16), np.uint32(weight.shape)
        indices = np.abs(weight.reshape(-1, 1) - table).argmin(1).astype(np.uint8)
        packed = {"indices": indices[::2] | indices[1::2] << 4, "lut": table, "shape": shape}
        inliers = self.op("constexpr_lut_to_dense", np.float64(table[indices]).reshape(shape), packed)
        if self.weight_form == "outliers":
            mask = np.abs(weight) > 0.4
            sparse = {"mask": np.packbits(mask, bitorder="little"), "nonzero_data": weight[mask], "shape": shape}
            rest = np.float64(weight * mask)
            pad = [2, 0] if self.fault == "outliers shifted" and name == "conv1" else None
            second = self.conv(x, self.op("constexpr_sparse_to_dense", rest, sparse), None, stride, pad)
        else:
            sizes = (3, *shape[1:]), (shape[0], 3, 1, 1)
            down, up = (self.const(np.float16(self.rng.standard_normal(size) / 8)) for size in sizes)
            rest = np.tensordot(up.value[:, :, 0, 0], down.value, 1)
            second = self.conv(self.conv(x, down, None, stride), up)
        self.tensors[f"{name}.weight"] = np.float32(inliers.value + rest).reshape(original.shape)
        return self.add(self.conv(x, inliers, bias, stride), second)

    def mean(self, x, axis=1):
        return self.op("reduce_mean", x.value.mean(axis, keepdims=True), x=x, axes=[axis], keep_dims=True)

    def norm(self, x, name):
        gamma, beta, epsilon = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"], float(np.float32(1e-5))
        gain, shift = np.float64(gamma)[:, None, None], np.float64(beta)[:, None, None]
        axis = 3 if self.fault == "norm over time" else 1
        y = (x.value - x.value.mean(axis, keepdims=True)) / np.sqrt(x.value.var(axis, keepdims=True) + epsilon)
        if self.norm_form == "affine":
            return self.op("layer_norm", y * gain + shift, x=x, axes=[1], gamma=gamma, beta=beta, epsilon=epsilon)
        if self.norm_form == "batch":
            x = self.op("layer_norm", y, x=x, axes=[axis], epsilon=epsilon)
        else:
            mean = self.mean(x, 3 if self.fault == "mean over time" else 1)
            deviation = self.op("sub", x.value - mean.value, x=x, y=mean)
            variance = self.mean(self.mul(deviation, x if self.fault == "not a square" else deviation))
            variance = self.add(variance, self.const(np.float32(epsilon / 2)))
            root = self.op("rsqrt", (variance.value + epsilon / 2) ** -0.5, x=variance, epsilon=epsilon / 2)
            x = self.mul(deviation, root)
        mean, variance = (0.5, 3.0) if self.fault == "statistics" else (0.0, 1.0)
        statistics = {"mean": np.full_like(gamma, mean), "variance": np.full_like(gamma, variance), "epsilon": 0.0}
        y = (x.value - mean) / variance**0.5 * gain + shift
        return self.op("batch_norm", y, x=x, gamma=gamma, beta=beta, **statistics)

    def cut(self, x, axis, count):
        size, parts = x.value.shape[axis] // count, []
        for index, part in enumerate(np.split(x.value, count, axis)):
            begin, end = ([bound * size * (other == axis) for other in range(4)] for bound in (index, index + 1))
            mask = [other != axis for other in range(4)]
            parts.append(self.op("slice_by_index", part, x=x, begin=begin, end=end, end_mask=mask))
        return parts

    def einsum(self, equation, x, y):
        return self.op("einsum", np.einsum(equation, x.value, y.value), values=(x, y), equation=equation)

    def head(self, q, k, v, scale):
        scores = self.einsum("bkhc,bchq->bkhq", k, q)
        weights = self.softmax(self.mul(scores, scale) if scale else scores, 3 if self.fault == "softmax axis" else 1)
        return self.einsum("bchk,bkhq->bchq", v, self.mul(weights, 0.5) if self.fault == "late scale" else weights)

    def attend_chunks(self, q, k, v):
        fault, scale = self.fault, (q.value.shape[1] // self.heads) ** -0.5
        queries, values = self.cut(q, 1, self.heads), self.cut(v, 1, self.heads)
        keys, heads = self.cut(self.transpose(k, 0, 3, 2, 1), 3, self.heads), []
        keys, values = keys[:: -1 if fault == "swapped keys" else 1], values[:: -1 if fault == "swapped values" else 1]
        for index, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
            if fault == "half the keys":
                key, value = self.cut(key, 1, 2)[0], self.cut(value, 3, 2)[0]
            own = 0.75 if fault == "another scale" or (fault == "one head's scale" and index) else scale
            chunks = [self.head(chunk, key, value, own) for chunk in self.cut(query, 3, 3)]
            order = {"missing chunk": (0, 1, 1), "swapped chunks": (1, 0, 2)}.get(fault, (0, 1, 2))
            heads.append(self.concat([chunks[place] for place in order], 3))
        return self.concat(heads[:: -1 if fault == "swapped heads" else 1], 1)

    def attend_split(self, q, k, v):
        q = self.mul(q, (q.value.shape[1] // self.heads) ** -0.5)
        parts = (
            self.op("split", np.split(x.value, self.heads, axis), x=x, axis=axis, num_splits=self.heads)
            for x, axis in ((q, 1), (self.transpose(k, 0, 3, 2, 1), 3), (v, 1))
        )
        return self.concat([self.head(*head, None) for head in zip(*parts, strict=True)], 1)

    def attend_matmul(self, q, k, v):
        width = q.value.shape[1]
        q, k, v = (self.reshape(x, 1, self.heads, width // self.heads, -1) for x in (q, k, v))
        if self.fault == "interleaved heads":
            k = self.transpose(self.reshape(k, 1, width // self.heads, self.heads, -1), 0, 2, 1, 3)
        q = self.mul(q, (width // self.heads) ** -0.5)
        weights = self.softmax(self.op("matmul", q.value.mT @ k.value, x=q, y=k, transpose_x=True), 3)
        flip = self.fault != "weights transposed"
        y = self.op("matmul", v.value @ (weights.value.mT if flip else weights.value), x=v, y=weights, transpose_y=flip)
        return self.reshape(y, 1, width, 1, -1)
