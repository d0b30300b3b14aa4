"""The compared networks as a PyTorch user would run them: batch norms folded, and fused attention and LSTMs.

Their weights are random, since PyTorch has no int8 convolutions for CUDA and so cannot give the same results.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, taps: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups)


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x).add_(self.shortcut(x))


def _classifier(features: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)]


def _resnet18() -> nn.Module:
    layers, before = [_conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // before
        body = _conv(before, width, 3, stride), nn.ReLU(True), _conv(width, width, 3)
        shortcut = _conv(before, width, 1, stride) if stride > 1 else None
        layers += [_Residual(*body, shortcut=shortcut), nn.ReLU(True)]
        before = width
    return nn.Sequential(*layers, *_classifier(512, 1000))


# Expansion, channels, blocks and the first block's stride.
_MOBILENET = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _mobilenet_v2() -> nn.Module:
    layers, before = [_conv(3, 32, 3, 2), nn.ReLU6(True)], 32
    for expansion, width, blocks, stride in _MOBILENET:
        for block in range(blocks):
            inner = before * expansion
            body = [_conv(before, inner, 1), nn.ReLU6(True)] if expansion > 1 else []
            body += [
                _conv(inner, inner, 3, 1 if block else stride, inner),
                nn.ReLU6(True),
                _conv(inner, width, 1),
            ]
            layers += [_Residual(*body)] if block else body
            before = width
    return nn.Sequential(
        *layers, _conv(320, 1280, 1), nn.ReLU6(True), *_classifier(1280, 1001), nn.Softmax(1)
    )


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.entry, self.exit = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.entry(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.exit(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _minilm() -> nn.Module:
    layers: list[nn.Module] = []
    for _ in range(6):
        feed_forward = _Residual(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))
        layers += [_Residual(_Attention(384, 12)), nn.LayerNorm(384), feed_forward, nn.LayerNorm(384)]
    return nn.Sequential(*layers)


class _AttentionBilstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.words = nn.Embedding(54, 16), nn.Embedding(7643, 32)
        self.attention, self.lstm = (
            _Attention(160, 16),
            nn.LSTM(160, 64, 2, batch_first=True, bidirectional=True),
        )

    def forward(self, letters: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
        halves = [half.view(-1, 10, 160) for half in (self.letters(letters), self.words(words))]
        return self.lstm(self.attention(torch.cat(halves, 1)))[0]


class _Padded(nn.Module):
    """PyTorch's convolutions pad both ends alike."""

    def __init__(self, pad: Sequence[int], layer: nn.Module) -> None:
        super().__init__()
        self.pad, self.layer = [size for at in range(len(pad), 0, -2) for size in pad[at - 2 : at]], layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(functional.pad(x, self.pad) if any(self.pad) else x)


def _convolution(op: str, weights: list[int], stride: Any, pad: Sequence[int], dilation: Any) -> nn.Module:
    """One TOSA convolution."""
    taps: Any = weights[:2] if op == "DEPTHWISE_CONV2D" else weights[1:-1]
    if op == "TRANSPOSE_CONV2D":
        return nn.ConvTranspose2d(weights[-1], weights[0], taps, stride)
    if op == "DEPTHWISE_CONV2D":
        channels, copies = weights[2:]
        return _Padded(pad, nn.Conv2d(channels, channels * copies, taps, stride, 0, dilation, channels))
    layer = nn.Conv3d if op == "CONV3D" else nn.Conv2d
    return _Padded(pad, layer(weights[-1], weights[0], taps, stride, 0, dilation))


# Each one's network, and the shapes of one item's inputs.
_NETWORKS: dict[str, tuple[Callable[[], nn.Module], list[tuple[int, ...]]]] = {
    "resnet18_int8": (_resnet18, [(3, 224, 224)]),
    "mobilenet_v2_int8": (_mobilenet_v2, [(3, 224, 224)]),
    "minilm_int8": (_minilm, [(128, 384)]),
    "attention-bilstm": (_AttentionBilstm, [(100,), (50,)]),
}


def twin(recipe: Mapping[str, Any]) -> tuple[nn.Module, list[torch.Tensor]]:
    """In f32, with inputs. Images have their channels last in memory, which is cuDNN's quicker form."""
    if "convolution" in recipe:
        *extent, channels = recipe["input"][1:]
        network, shapes = _convolution(**recipe["convolution"]), [(channels, *extent)]
    else:
        make, shapes = _NETWORKS[recipe["network"]]
        network = make()
    if isinstance(network, _AttentionBilstm):
        return network.eval(), [torch.randint(54, (recipe["batch"], *shape)) for shape in shapes]
    x = torch.rand(recipe["batch"], *shapes[0])
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim):
        network, x = network.to(memory_format=layout), x.contiguous(memory_format=layout)
    return network.eval(), [x]
