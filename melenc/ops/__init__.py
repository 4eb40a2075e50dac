"""The operators of a key-value cache: ONNX Runtime's GroupQueryAttention and ONNX's TensorScatter.

Each checks everything before it writes anything, so an error leaves a cache as it was.
"""

from .attention import group_query_attention
from .scatter import tensor_scatter

__all__ = ["group_query_attention", "tensor_scatter"]
