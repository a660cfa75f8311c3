"""Export of a transformer encoder (Dosovitskiy et al. 2021) to ONNX, with int8 matrix products.

A few activations are outliers, which would dominate the quantization range. Two transformations, both exact
without rounding, prevent that. The residual stream is rotated, which spreads an outlier over all dimensions
(Ashkboos et al. 2024, "QuaRot"; here the rotation is random, and commutes with layer norm). The MLP's hidden
activations, which cannot be rotated, are scaled per token.
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cbirfw.core.arrays import Array
from cbirfw.networks.architectures import GELU_APPROXIMATIONS, EncoderConfig, LayerNames
from cbirfw.networks.checkpoint import LinearWeights, TensorReader

INPUT_NAME, OUTPUT_NAME = "input", "output"
_CONTRIB_DOMAIN = "com.microsoft"  # the domain of ONNX Runtime's own operators
_MAX_INLINE_BYTES = 1024
_ALIGNMENT = 4096
# Without VNNI, x86 sums two uint8 x int8 products in int16. 2 * 255 * 64 is the largest safe sum.
_MAX_QUANTIZED_WEIGHT = 64
_ONE = np.array(1, np.float32)
_GELU_OFFSET = np.array(0.25, np.float32)  # GELU is never below -0.17, so adding this makes it positive.


class GraphBuilder:
    """Builds an ONNX graph from nodes in topological order. Values are referenced by name.

    Large constants are written directly to `data_file`, which ONNX Runtime memory-maps.
    """

    def __init__(self, data_file: BinaryIO) -> None:
        self._data_file = data_file
        self._nodes: list[Any] = []
        self._constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        """Add a node and return the name of its one output. An array in `inputs` becomes a constant."""
        return self._append_node(operator, inputs, 1, attributes)[0]

    def add_attention(self, qkv: str, head_count: int) -> str:
        """Add self-attention. `qkv` holds the queries, keys and values, concatenated on the last axis."""
        parts = self._append_node("Split", (qkv,), 3, {"axis": -1, "num_outputs": 3})
        return self.add_node("MultiHeadAttention", *parts, num_heads=head_count, domain=_CONTRIB_DOMAIN)

    def add_quantized_linear(self, values: str, matrix: Array, bias: Array | str = "") -> str:
        """Add an int8 linear layer, with per-channel weight scales and a dynamic per-tensor input scale."""
        scales = np.maximum(np.abs(matrix).max(axis=0), 1e-20) / np.float32(_MAX_QUANTIZED_WEIGHT)
        quantized = np.rint(matrix / scales).astype(np.int8)
        return self.add_node(
            "DynamicQuantizeMatMul", values, quantized, scales, "", bias, domain=_CONTRIB_DOMAIN
        )

    def serialize(self, output: str, dims: int) -> bytes:
        """Return the serialized model from `INPUT_NAME` to `output`, both of shape (1, tokens, dims)."""
        nodes = [*self._nodes, helper.make_node("Identity", [output], [OUTPUT_NAME])]
        value_infos = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, dims])
            for name in (INPUT_NAME, OUTPUT_NAME)
        ]
        graph = helper.make_graph(nodes, "encoder", value_infos[:1], value_infos[1:], self._constants)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(_CONTRIB_DOMAIN, 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString())

    def _append_node(
        self, operator: str, inputs: tuple[str | Array, ...], output_count: int, attributes: dict[str, Any]
    ) -> list[str]:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [f"{operator}{len(self._nodes)}.{index}" for index in range(output_count)]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def _add_constant(self, array: Array) -> str:
        tensor = numpy_helper.from_array(array, f"constant{len(self._constants)}")
        if array.nbytes > _MAX_INLINE_BYTES:
            self._data_file.write(bytes(-self._data_file.tell() % _ALIGNMENT))
            external_data = {
                "location": Path(self._data_file.name).name,
                "offset": self._data_file.tell(),
                "length": array.nbytes,
            }
            self._data_file.write(tensor.raw_data)
            tensor = TensorProto(
                name=tensor.name,
                data_type=tensor.data_type,
                dims=tensor.dims,
                data_location=TensorProto.EXTERNAL,
                external_data=[{"key": key, "value": str(value)} for key, value in external_data.items()],
            )
        self._constants.append(tensor)
        return tensor.name


class EncoderBuilder:
    """Builds the graph of one encoder, and writes its large constants to `data_file`."""

    def __init__(self, config: EncoderConfig, weights: TensorReader, data_file: BinaryIO) -> None:
        self._config, self._weights, self._graph = config, weights, GraphBuilder(data_file)
        self._final_norm = weights.read_layer_norm(config.final_norm)
        self._dims = len(self._final_norm[0])
        self._rotation = _make_rotation(self._dims)

    def build(self) -> bytes:
        """Return the serialized model from the input embeddings to the output of the final layer norm."""
        add, config = self._graph.add_node, self._config
        tokens = add("MatMul", INPUT_NAME, self._rotation)
        for index in range(config.num_hidden_layers):
            layer = f"{config.layer_prefix}.{index}."
            names = LayerNames(*(layer + name for name in config.layer_names))
            scales = [self._weights[layer + name] if name else _ONE for name in config.layer_scales]
            tokens = add("Add", tokens, self._add_attention_block(tokens, names, scales[0]))
            tokens = add("Add", tokens, self._add_mlp_block(tokens, names, scales[1]))
        tokens = add("MatMul", tokens, self._rotation.T)
        return self._graph.serialize(self._add_layer_norm(tokens, *self._final_norm), self._dims)

    def _add_attention_block(self, tokens: str, names: LayerNames, scale: Array) -> str:
        matrices, biases = zip(
            *map(self._weights.read_linear, (names.query, names.key, names.value)), strict=True
        )
        qkv = self._add_norm_and_linear(tokens, names.attention_norm, np.hstack(matrices), np.hstack(biases))
        attended = self._graph.add_attention(qkv, self._config.num_attention_heads)
        return self._graph.add_quantized_linear(
            attended, *self._read_output_projection(names.attention_out, scale)
        )

    def _add_mlp_block(self, tokens: str, names: LayerNames, scale: Array) -> str:
        add = self._graph.add_node
        hidden = self._add_norm_and_linear(tokens, names.mlp_norm, *self._weights.read_linear(names.mlp_in))
        hidden = add("Gelu", hidden, approximate=GELU_APPROXIMATIONS[self._config.hidden_act])
        token_scales = add("Add", add("ReduceMax", hidden, np.array([-1])), _GELU_OFFSET)
        matrix, bias = self._read_output_projection(names.mlp_out, scale)
        projected = self._graph.add_quantized_linear(add("Div", hidden, token_scales), matrix)
        return add("Add", add("Mul", projected, token_scales), bias)

    def _add_norm_and_linear(self, tokens: str, norm: str, matrix: Array, bias: Array) -> str:
        """Add a layer norm of rotated `tokens`, and a linear layer with the norm's weights folded in."""
        gain, shift = self._weights.read_layer_norm(norm)
        normalized = self._add_layer_norm(tokens, np.ones_like(gain))
        return self._graph.add_quantized_linear(
            normalized, (self._rotation.T * gain) @ matrix, bias + shift @ matrix
        )

    def _read_output_projection(self, name: str, scale: Array) -> LinearWeights:
        """Return linear layer `name`, with LayerScale and the residual stream's rotation folded in."""
        matrix, bias = self._weights.read_linear(name)
        return (matrix * scale) @ self._rotation, (bias * scale) @ self._rotation

    def _add_layer_norm(self, tokens: str, *weights: Array) -> str:
        return self._graph.add_node(
            "LayerNormalization", tokens, *weights, epsilon=self._config.layer_norm_eps
        )


def _make_rotation(dims: int) -> Array:
    """Return a random orthogonal matrix that fixes (1, ..., 1), and so preserves mean and variance."""
    matrices = np.random.default_rng(0).normal(size=(2, dims, dims))
    matrices[:, :, 0] = 1
    first, second = np.linalg.qr(matrices).Q  # Two bases that start with the same vector.
    return np.asarray(first @ second.T, np.float32)
