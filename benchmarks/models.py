"""The models whose training steps are timed, each with random data of its usual shape."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset


@dataclass
class Workload:
    model: Callable[[], nn.Module]
    data: Callable[[], TensorDataset]
    batch_size: int


def loss(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, -2), batch[1].flatten())


def mlp():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.first = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()
        )
        self.second = nn.Sequential(
            nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        )
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(self.first(x)) + self.skip(x))


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Residual, widths, widths[1:])
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    net = nn.Sequential(nn.Conv2d(3, 64, 3, 1, 1), *blocks, *head)
    return net.to(memory_format=torch.channels_last)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out, self.dropout = nn.Linear(width, width), nn.Dropout(0.1)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, width, depth, length, words, frozen):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.position = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words, bias=False))
        if frozen:
            self.requires_grad_(False)
            self.blocks[-2:].requires_grad_(True)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.position))


def classified(count, *shape):
    return lambda: TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,)))


def language(width, depth, length, words, batch_size, frozen=False):
    return Workload(
        lambda: Transformer(width, depth, length, words, frozen),
        lambda: TensorDataset(*torch.randint(words, (2, 20_000, length))),
        batch_size,
    )


WORKLOADS = {
    "mlp": Workload(mlp, classified(50_000, 64), 64),
    "resnet": Workload(resnet18, classified(20_000, 3, 32, 32), 128),
    "small": language(128, 4, 128, 8192, 32),
    "medium": language(512, 8, 256, 8192, 32),
    "frozen": language(768, 12, 128, 8192, 16, frozen=True),
    "large": language(768, 12, 1024, 50304, 32),
}
