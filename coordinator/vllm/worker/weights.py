"""Tells whether a rank has loaded the same weights as an earlier one. It needs no vLLM."""

import zlib

import torch

#: Of each parameter. Training changes nearly all, and reading all of a large model takes long.
_SAMPLES = 64


@torch.inference_mode()
def checksum(model: torch.nn.Module) -> int:
    total = 0
    for name, parameter in model.named_parameters():
        total = zlib.crc32(f"{name}{tuple(parameter.shape)}".encode(), total)
        data = parameter.data
        is_plain = type(data) is torch.Tensor and data.layout is torch.strided and not data.is_meta
        if is_plain and data.numel() and data.is_contiguous():
            values = data.view(-1).view(torch.uint8).view(-1, data.element_size())
            sample = values[:: max(len(values) // _SAMPLES, 1)]
            total = zlib.crc32(bytes(sample.flatten().tolist()), total)
    return total
