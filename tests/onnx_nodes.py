"""One node on ONNX Runtime."""

import pytest


def run_node(operator, inputs, outputs, **attributes):
    """`inputs` may hold None. There are `outputs` results, in the first input's dtype."""
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, domain = onnx.helper, "" if onnx.defs.has(operator) else "com.microsoft"
    names = ["" if x is None else f"input{index}" for index, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    results = [f"output{index}" for index in range(outputs)]

    def declared(name, like):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), None)

    node = helper.make_node(operator, names, results, domain=domain, **attributes)
    ends = [declared(*feed) for feed in feeds.items()], [declared(name, inputs[0]) for name in results]
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], operator, *ends), opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
