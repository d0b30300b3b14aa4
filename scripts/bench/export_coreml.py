#!/usr/bin/env python3
"""Convert a YOLO-sized detector and MiniLM with coremltools, beside their ONNX twins, for `benchmark.py`.

It needs an environment with torch, transformers, onnx and coremltools. The answers are PyTorch's, with the
weights rounded to f16, as coremltools stores them.
"""

import argparse
from pathlib import Path

import coremltools as ct
import numpy as np
import torch
import transformers
from torch import Tensor, nn

_CLASSES, _BINS, _SIDE, _TOKENS = 80, 16, 640, 128


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.SiLU())


class _Stage(nn.Module):
    """Half the channels go through a chain of bottlenecks, and every link's result is joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, is_residual: bool = False) -> None:
        super().__init__()
        half, self.is_residual = outputs // 2, is_residual
        self.first, self.last = _conv(inputs, outputs), _conv((2 + depth) * half, outputs)
        self.chain = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for link in self.chain:
            parts.append(parts[-1] + link(parts[-1]) if self.is_residual else link(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """With the layers and widths of YOLOv8n, and random weights."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv(3, 16, 3, 2), _conv(16, 32, 3, 2), _Stage(32, 32, 1, True))
        self.backbone = nn.ModuleList(
            nn.Sequential(_conv(width // 2, width, 3, 2), _Stage(width, width, depth, True))
            for width, depth in ((64, 2), (128, 2), (256, 1))
        )
        self.narrow, self.pyramid = _conv(256, 128), _conv(512, 256)
        self.up = nn.ModuleList([_Stage(384, 128), _Stage(192, 64)])
        self.shrink = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([_Stage(192, 128), _Stage(384, 256)])
        self.heads = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(_conv(width, n, 3), _conv(n, n, 3), nn.Conv2d(n, n, 1))
                for n in (4 * _BINS, _CLASSES)
            )
            for width in (64, 128, 256)
        )
        self.expectation = nn.Conv2d(_BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(_BINS)).view(1, _BINS, 1, 1)
        cells = [torch.arange(_SIDE // step) + 0.5 for step in (8, 16, 32)]
        self.centres = torch.cat([torch.cartesian_prod(c, c).flip(1) for c in cells]).T[None]
        self.steps = torch.cat([torch.full((len(c) ** 2,), _SIDE / len(c)) for c in cells])

    def forward(self, image: Tensor) -> Tensor:
        maps = [self.stem(image)]
        for stage in self.backbone:
            maps.append(stage(maps[-1]))
        pooled = [self.narrow(maps.pop())]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = [self.pyramid(torch.cat(pooled, 1))]
        for stage in self.up:
            coarse.append(
                stage(torch.cat([nn.functional.interpolate(coarse[-1], scale_factor=2), maps.pop()], 1))
            )
        levels = [coarse.pop()]
        for shrink, stage in zip(self.shrink, self.down):
            levels.append(stage(torch.cat([shrink(levels[-1]), coarse.pop()], 1)))
        raw = [torch.cat([head(x) for head in heads], 1).flatten(2) for x, heads in zip(levels, self.heads)]
        bins, scores = torch.cat(raw, 2).split([4 * _BINS, _CLASSES], 1)
        shares = bins.view(1, 4, _BINS, -1).transpose(2, 1).softmax(1)
        before, after = self.expectation(shares).view(1, 4, -1).chunk(2, 1)
        boxes = torch.cat([self.centres + (after - before) / 2, before + after], 1)
        return torch.cat([boxes * self.steps, scores.sigmoid()], 1)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x, bias = self.bert.embeddings(input_ids=ids), (1.0 - mask[:, None, None].float()) * -1e4
        for layer in self.bert.encoder.layer:
            x = layer(x, bias)
        return x


def export(folder: Path, module: nn.Module, inputs: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    arguments, arrays = tuple(inputs.values()), {name: x.numpy() for name, x in inputs.items()}
    module = module.half().float().eval()
    np.savez(folder / "expected.npz", y=module(*arguments).numpy())
    for name in ("inputs.npz", "onnx_inputs.npz"):
        np.savez(folder / name, **arrays)
    torch.onnx.export(module, arguments, folder / "model.onnx", input_names=list(inputs), dynamo=False)
    ct.convert(
        torch.jit.trace(module, arguments),
        inputs=[ct.TensorType(name, x.shape, x.dtype) for name, x in arrays.items()],
        outputs=[ct.TensorType("y", dtype=np.float32)],
        minimum_deployment_target=ct.target.iOS17,
        skip_model_load=True,
    ).save(str(folder / "model.mlpackage"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    export(folder / "detector_f16", Detector(), {"image": torch.rand(1, 3, _SIDE, _SIDE).half().float()})
    ids = torch.randint(1000, 30000, (1, _TOKENS), dtype=torch.int32)
    export(folder / "minilm_f16", Encoder(), {"ids": ids, "mask": (torch.arange(_TOKENS)[None] < 100).int()})


if __name__ == "__main__":
    main()
