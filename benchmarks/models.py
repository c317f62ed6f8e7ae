"""The models whose training steps are timed, each with random data of its usual shape."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import raytrain


class Supervised(raytrain.Task):
    """A model, and a function that draws its examples."""

    def __init__(self, net, data):
        self.net, self.data = net, data

    def model(self):
        return self.net()

    def dataset(self, split):
        return self.data() if split == "train" else None

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


class Uneven(Supervised):
    """Sequences that are padded to the longest of their batch."""

    def lengths(self, dataset):
        return [len(tokens) for tokens, _ in dataset]

    def collate(self, examples):
        inputs, targets = zip(*examples, strict=True)
        return pad_sequence(inputs, True), pad_sequence(targets, True, -100)

    def loss(self, model, batch):
        return {"loss": super().loss(model, batch), "weight": (batch[1] >= 0).sum()}


def mlp():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def convnet():
    layers = [nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 6 * 6, 10))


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
        return self.head(self.blocks(self.embed(tokens) + self.position[: tokens.shape[1]]))


def classified(net, count, *shape):
    return Supervised(
        net, lambda: TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,)))
    )


def language(width, depth, length, words, frozen=False):
    return Supervised(
        partial(Transformer, width, depth, length, words, frozen),
        lambda: TensorDataset(*torch.randint(words, (2, 20_000, length))),
    )


def uneven(width, depth, longest, words):
    """Lengths are log-normal, like those of sentences, around a third of the longest."""

    def draw():
        lengths = (longest / 3 * torch.randn(4000).mul(0.6).exp()).clamp(4, longest).long()
        return [tuple(torch.randint(words, (2, length))) for length in lengths.tolist()]

    return Uneven(partial(Transformer, width, depth, longest, words, False), draw)


# Each is a task and its batch size.
ON_GPU = {
    "mlp": (classified(mlp, 50_000, 64), 64),
    "resnet": (classified(resnet18, 20_000, 3, 32, 32), 128),
    "small": (language(128, 4, 128, 8192), 32),
    "medium": (language(512, 8, 256, 8192), 32),
    "frozen": (language(768, 12, 128, 8192, frozen=True), 16),
    "large": (language(768, 12, 1024, 50304), 32),
}
ON_CPU = {
    "mlp": ON_GPU["mlp"],
    "convnet": (classified(convnet, 20_000, 1, 28, 28), 32),
    "small-uneven": (uneven(128, 4, 196, 1024), 16),
    "medium-uneven": (uneven(384, 6, 96, 1024), 16),
    "resnet": (classified(resnet18, 2000, 3, 32, 32), 16),
    "frozen": (language(384, 12, 64, 1024, frozen=True), 16),
}
