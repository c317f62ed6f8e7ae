"""The two transformers. Several frames make one token, which keeps sequences short."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEAD_WIDTH = 32


def fold(frames: Tensor, count: int) -> Tensor:
    """[B, T, F] to [B, T / count, count * F], with zeros to fill the last token."""
    padded = F.pad(frames, (0, 0, 0, -frames.shape[1] % count))
    return padded.reshape(len(frames), -1, count * frames.shape[2])


def unfold(tokens: Tensor, like: Tensor) -> Tensor:
    """Back to the shape of the frames `like`."""
    return tokens.reshape(len(like), -1, like.shape[2])[:, : like.shape[1]]


def sinusoids(values: Tensor, width: int) -> Tensor:
    angles = values[..., None] * torch.logspace(0, -3, width // 2, device=values.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class _Time(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = _mlp(HEAD_WIDTH, width, width)

    def forward(self, time: Tensor) -> Tensor:
        return self.mlp(sinusoids(100 * time, HEAD_WIDTH))


class _Block(nn.Module):
    """The condition shifts and scales what each half of the block reads."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.modulation = _zeroed(nn.Linear(width, 4 * width))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp, self.dropout = _mlp(width, 2 * width, width), nn.Dropout(dropout)

    def forward(self, x: Tensor, condition: Tensor, bias: Tensor) -> Tensor:
        shift, scale, mlp_shift, mlp_scale = self.modulation(condition)[:, None].chunk(4, -1)
        qkv = self.qkv(torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale))
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        read = torch.addcmul(mlp_shift, F.layer_norm(x, x.shape[-1:]), 1 + mlp_scale)
        return x + self.dropout(self.mlp(read))


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(depth))

    def forward(self, x: Tensor, mask: Tensor, condition: Tensor) -> Tensor:
        """Tokens [B, N, W], of which `mask` marks the real ones, under a condition [B, W]."""
        _, count, width = x.shape
        places = torch.arange(count, device=x.device, dtype=torch.float32)
        # Heads begin with a liking for near tokens, from strong to slight (ALiBi).
        slopes = torch.logspace(0, -2, width // HEAD_WIDTH, device=x.device)[:, None, None]
        bias = torch.where(mask[:, None, None], -slopes * (places - places[:, None]).abs(), -1e9)
        x = x + sinusoids(places, width) + condition[:, None]
        for block in self.blocks:
            x = block(x, F.silu(condition), bias)
        return x


class Denoiser(nn.Module):
    """Estimates a whole motion from a noisy one."""

    def __init__(
        self, text: nn.Module, features: int, frames: int, width: int, depth: int, dropout: float
    ) -> None:
        super().__init__()
        self.text, self.time, self.frames = text, _Time(width), frames
        self.embed = nn.Linear(frames * features, width)
        self.transformer = Transformer(width, depth, dropout)
        self.out = _zeroed(nn.Linear(width, frames * features))

    def forward(
        self, noisy: Tensor, time: Tensor, mask: Tensor, text: Tensor, dropped: Tensor
    ) -> Tensor:
        tokens = self.embed(fold(noisy, self.frames))
        condition = self.text(text, dropped) + self.time(time)
        return unfold(self.out(self.transformer(tokens, mask[:, :: self.frames], condition)), noisy)


class FlowHead(nn.Module):
    """Estimates one token from a noisy one and from what the transformer says of its place.

    The flow's velocity follows from that estimate. Giving the velocity itself would take a head
    wide enough to carry all the noise through.
    """

    def __init__(self, size: int, width: int, depth: int = 2) -> None:
        super().__init__()
        self.embed, self.time = nn.Linear(size, width), _Time(width)
        self.blocks = nn.ModuleList(_mlp(2 * width, 2 * width, width) for _ in range(depth))
        self.out = _zeroed(nn.Linear(width, size))

    def forward(self, noisy: Tensor, time: Tensor, context: Tensor) -> Tensor:
        when = self.time(time)
        x = context + when
        seen = self.embed(noisy) * (1 + when)
        for block in self.blocks:
            x = x + block(torch.cat([F.layer_norm(x, x.shape[-1:]), seen], -1))
        return self.out(x)


class MaskedTransformer(nn.Module):
    """Gives each position a context, from which `head` draws its token."""

    def __init__(self, text: nn.Module, size: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.text, self.embed = text, nn.Linear(size, width)
        self.mask_token = nn.Parameter(torch.randn(width) / 2)
        self.transformer = Transformer(width, depth, dropout)
        self.head = FlowHead(size, width)

    def forward(
        self, tokens: Tensor, hidden: Tensor, mask: Tensor, text: Tensor, dropped: Tensor
    ) -> Tensor:
        x = torch.where(hidden[..., None], self.mask_token, self.embed(tokens))
        return self.transformer(x, mask, self.text(text, dropped))
