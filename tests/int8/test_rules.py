"""Every operator of `quantized_decomposed` gives eager's bits, in native code."""

import pytest
import torch
import torchao.quantization  # noqa: F401 (defines its operators)
from int8.layers import INT8, Compiled, Exported, ops

UINT8 = (0, 255, torch.uint8)


def per_tensor(x):
    scale, zero = ops.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8)
    low, high = zero * 0 - 100, zero * 0 + 90
    fixed = ops.quantize_per_tensor(x, 0.25, 3, *INT8)  # The inputs hold its ties.
    chosen = ops.quantize_per_tensor.tensor(x, scale, zero, *INT8)
    unsigned = ops.quantize_per_tensor(x.half(), 0.013, 121, *UINT8)
    return {
        "parameters": (scale, zero),
        "symmetric": ops.choose_qparams_symmetric.tensor(x, 0, 255, 2**-12, torch.uint8),
        "integers": (fixed, chosen, unsigned),
        "wide": ops.quantize_per_tensor(x, 1e-4, -7, -32768, 32767, torch.int16),
        "bounds": ops.quantize_per_tensor.tensor2(x, scale, zero, low, high, torch.int8),
        "fixed": ops.dequantize_per_tensor(fixed, 0.1, 3, *INT8),
        "half": ops.dequantize_per_tensor(unsigned, 0.013, 121, *UINT8, out_dtype=torch.float16),
        "chosen": ops.dequantize_per_tensor.tensor(chosen, scale, zero, *INT8),
        "tensor2": ops.dequantize_per_tensor.tensor2(chosen, scale, zero, low, high, torch.int8),
        "converted": ops.convert_element_type.no_fuse(fixed, torch.float32),
    }


def per_part(x, scales, zeros):
    channels = ops.quantize_per_channel(x, scales, zeros, 1, *INT8)
    token_scales, token_zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    tokens = ops.quantize_per_token(x, token_scales, token_zeros, *INT8)
    rows, group_scales, group_zeros = x[0].expand(4, 24), scales[:12].view(4, 3), zeros[:12].view(4, 3)
    groups = ops.quantize_per_channel_group(rows, group_scales, group_zeros, -8, 7, torch.int8, 8)
    return {
        "integers": (channels, tokens, groups),
        "channels": ops.dequantize_per_channel(channels, scales, zeros, 1, *INT8),
        "doubles": ops.dequantize_per_channel(channels, scales.double() / 3, None, 1, *INT8),
        "parameters": (token_scales, token_zeros),
        "symmetric": [part.double() for part in ops.choose_qparams_per_token(x, torch.int8)],
        "tokens": ops.dequantize_per_token(tokens, token_scales, token_zeros, *INT8, torch.float32),
        "groups": ops.dequantize_per_channel_group(
            groups, group_scales, group_zeros, -8, 7, torch.int8, 8, torch.float32
        ),
    }


def test_every_operator_rounds_as_eager_does():
    def both(x, scales, zeros):
        return per_tensor(x), per_part(x, scales, zeros)

    compiled, parameters = Compiled(both), (torch.rand(24) / 20 + 0.01, torch.randint(-5, 5, [24]))
    ties = torch.arange(-360, 360).view(-1, 24) / 8
    for x in (torch.randn(37, 24), ties, torch.zeros(2, 24), torch.rand(3, 24) + 5, -torch.rand(2, 24)):
        torch._dynamo.mark_static(x, 1)
        torch.testing.assert_close(compiled(x, *parameters), both(x, *parameters), rtol=0, atol=0)


def test_the_affine_operators_of_torchao():
    def blockwise(x):
        ao, blocks = torch.ops.torchao, [1, 8]
        scale, zero = ao.choose_qparams_affine(x, "ASYMMETRIC", blocks, torch.int8, -8, 7, 1e-5)
        integers = ao.quantize_affine(x, blocks, scale, zero, torch.int8, -8, 7)
        return integers, ao.dequantize_affine(integers, blocks, scale, zero, torch.int8, -8, 7)

    x = torch.randn(5, 24)
    compiled = Exported(blockwise, (x,), ({0: torch.export.Dim("rows")},))
    for rows in (x, x[:1], torch.randn(19, 24)):
        torch.testing.assert_close(compiled(rows), blockwise(rows), rtol=0, atol=0)


def test_too_few_scales_raise():
    compiled = Compiled(lambda x, scales: ops.dequantize_per_channel(x, scales, None, 0, *INT8))
    x = torch.ones(4, 2, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="3 scales or zero points, but the tensor needs 4"):
        compiled(x, torch.ones(3))
