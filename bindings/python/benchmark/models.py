"""ResNet-50 and a BERT with random weights, which allocate as trained ones do."""

import torch
from torch import nn


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            *convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Sequential(*([] if same else convolution(inputs, 4 * width, 1, stride)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet50() -> nn.Module:
    layers, inputs = [*convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        parts = (self.query(x), self.key(x), self.value(x))
        heads = [part.view(batch, length, 12, -1).transpose(1, 2) for part in parts]
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2)
        x = self.norms[0](x + self.out(attended.reshape(batch, length, width)))
        return self.norms[1](x + self.feed(x))


def bert() -> nn.Module:
    """The sizes of all-MiniLM-L6-v2."""
    return nn.Sequential(nn.Embedding(30_522, 384), *(Encoder(384) for _ in range(6)))


def make(name: str) -> nn.Module:
    torch.manual_seed(0)
    return {"resnet50": resnet50, "bert": bert}[name]().eval()
