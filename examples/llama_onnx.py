"""Write a Llama model from the Hugging Face hub as ONNX with 8-bit weights, for chat.py.

The file has the operators and the names that onnxruntime-genai's model builder writes, which needs PyTorch to run.
Unlike that, it gives the logits of the last token only.
"""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy the bfloat16 in which the weights are stored.
import numpy as np
import onnx
import platformdirs
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from safetensors.numpy import load_file

BLOCK = 32
"""Weights that share a scale."""


def converted(repository):
    """The path of the ONNX file, which is written on first use."""
    source = Path(hf_hub_download(repository, "model.safetensors"))
    path = platformdirs.user_cache_path("ulna-examples", ensure_exists=True) / f"{source.parent.name}.onnx"
    if not path.exists():
        config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text(encoding="utf-8"))
        onnx.save(llama(config, load_file(source)), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return path


def llama(config, weights):
    """For a model whose output layer is its embedding."""
    graph = onnx.GraphProto(name="llama")
    heads = {"num_heads": config["num_attention_heads"], "kv_num_heads": config["num_key_value_heads"]}
    head_size = config["hidden_size"] // heads["num_heads"]

    def node(operator, *inputs, outputs=(), **attributes):
        domain, _, operator = operator.rpartition(".")
        result = f"{operator}_{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [result, *outputs], domain=domain, **attributes))
        return result

    def constant(values, dtype):
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values, dtype), f"w{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def quantized(*names):
        matrix = np.concatenate([weights[f"model.{name}.weight"] for name in names]).astype(np.float32)
        blocks = matrix.reshape(len(matrix), -1, BLOCK)
        scales = np.maximum(abs(blocks).max(axis=2) / 127, 1e-12)
        return constant(np.rint(blocks / scales[..., None]) + 128, np.uint8), constant(scales, np.float32), matrix.shape

    def dense(x, codes, scales, shape):
        sizes = {"N": shape[0], "K": shape[1], "bits": 8, "block_size": BLOCK}
        return node("com.microsoft.MatMulNBits", x, codes, scales, accuracy_level=4, **sizes)

    def normalized(x, name):
        scale = constant(weights[f"model.{name}.weight"], np.float32)
        return node("SimplifiedLayerNormalization", x, scale, epsilon=config["rms_norm_eps"])

    def declare(ends, name, dtype, *shape):
        ends.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    ids = declare(graph.input, "input_ids", TensorProto.INT64, 1, "new")
    mask = declare(graph.input, "attention_mask", TensorProto.INT64, 1, "total")
    total = node("Cast", node("Shape", mask, start=1), to=TensorProto.INT32)
    last = node("Sub", total, constant([1], np.int32))
    frequencies = config["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    angles = np.outer(np.arange(config["max_position_embeddings"]), frequencies)
    rotary = constant(np.cos(angles), np.float32), constant(np.sin(angles), np.float32)

    codes, scales, shape = embedding = quantized("embed_tokens")
    table = node("Reshape", codes, constant(shape, np.int64))
    x = node("com.microsoft.GatherBlockQuantized", table, ids, scales, bits=8, block_size=BLOCK)
    for number in range(config["num_hidden_layers"]):
        layer, slots = f"layers.{number}", [f"{number}.key", f"{number}.value"]
        past, present = (
            [
                declare(ends, f"{name}.{s}", TensorProto.FLOAT, 1, heads["kv_num_heads"], length, head_size)
                for s in slots
            ]
            for ends, name, length in ((graph.input, "past_key_values", "past"), (graph.output, "present", "total"))
        )
        y = dense(
            normalized(x, f"{layer}.input_layernorm"), *quantized(*(f"{layer}.self_attn.{n}_proj" for n in "qkv"))
        )
        inputs = y, "", "", *past, last, total, *rotary
        y = node("com.microsoft.GroupQueryAttention", *inputs, outputs=present, do_rotary=1, **heads)
        x = node("Add", x, dense(y, *quantized(f"{layer}.self_attn.o_proj")))
        y = normalized(x, f"{layer}.post_attention_layernorm")
        gate, up = (dense(y, *quantized(f"{layer}.mlp.{name}_proj")) for name in ("gate", "up"))
        y = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x = node("Add", x, dense(y, *quantized(f"{layer}.mlp.down_proj")))
    dense(normalized(node("Gather", x, constant([-1], np.int64), axis=1), "norm"), *embedding)
    graph.node[-1].output[0] = declare(graph.output, "logits", TensorProto.FLOAT, 1, 1, shape[0])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
