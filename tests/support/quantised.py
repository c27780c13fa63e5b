"""Bases that are already quantised. PaddleNLP's operators for them need CUDA, so ordinary ones stand in."""

from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp.quantization import quantization_linear, quantization_utils
from paddlenlp.quantization.quantization_config import QuantizationConfig

from tests.support import array, default_dtype, llama

BLOCK = 8


class BlockLinear(nn.Layer):
    """Each `BLOCK` rows of a column share a step, so the steps are a float matrix too."""

    def __init__(self, linear):
        super().__init__()
        blocks = array(linear.weight).reshape(-1, BLOCK, linear.weight.shape[1])
        steps = np.abs(blocks).max(1) / 127
        zeros = nn.initializer.Constant(0)
        self.codes = self.create_parameter(linear.weight.shape, dtype="int8", default_initializer=zeros)
        self.steps = self.create_parameter(steps.shape)
        self.codes.set_value(np.rint(blocks / steps[:, None]).astype("int8").reshape(linear.weight.shape))
        self.steps.set_value(steps)
        self.codes.stop_gradient = self.steps.stop_gradient = True

    def forward(self, hidden):
        blocks = self.codes.astype("float32").reshape([self.steps.shape[0], BLOCK, -1]) * self.steps.unsqueeze(1)
        return hidden @ blocks.reshape(self.codes.shape)


def with_block_linears(model, names):
    for parent in model.sublayers():
        for name, child in list(parent.named_children()):
            if name in names:
                setattr(parent, name, BlockLinear(child))
    return model


def saved_in_int8(folder, size, dtype="bfloat16", shard="1GB"):
    """A Llama as PaddleNLP saves it with `weight_only_int8`."""
    settings = QuantizationConfig(weight_quantize_algo="weight_only_int8")
    with default_dtype(dtype):
        model = llama(size)
        originals = {name: array(param).T for name, param in model.named_parameters()}
        names = quantization_utils.replace_with_quantization_linear(model, settings)
    layers = dict(model.named_sublayers())
    for name in names:
        scales = np.abs(originals[f"{name}.weight"]).max(1) / 127
        layers[name].quant_weight.set_value(np.rint(originals[f"{name}.weight"] / scales[:, None]).astype("int8"))
        layers[name].quant_scale.set_value(paddle.to_tensor(scales).astype(dtype))
    model.config.quantization_config = settings
    model.save_pretrained(str(folder), safe_serialization=True, max_shard_size=shard)
    return folder


@contextmanager
def without_cuda():
    def product(hidden, codes, bias, scales, _):
        return paddle.matmul(hidden, codes.astype("float32").astype(hidden.dtype), transpose_y=True) * scales

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantization_linear, "weight_only_linear", product)
        yield
