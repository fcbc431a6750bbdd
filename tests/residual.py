"""Residual networks as users write them. Sequences are [n, 6, 16], and there are four classes."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 16


class Stack(nn.Module):
    def __init__(self, layer, depth=2):
        super().__init__()
        self.stem, self.layers = nn.Linear(WIDTH, WIDTH), nn.ModuleList(layer() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))


class PreNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.up, self.gate, self.down = nn.Linear(WIDTH, 32), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH, bias=False)
        self.scale = nn.Parameter(torch.full((WIDTH,), 0.5))

    def forward(self, x):
        y = self.norm1(x)
        x = x + self.attention(query=y, key=y, value=y, need_weights=False)[0]
        y = self.norm2(x)
        return x + self.scale * self.down(self.up(y) * functional.silu(self.gate(y)))


class WrittenOut(nn.Module):
    """Its attention is no module of its own."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.mlp = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), mlp()

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, -1, 8)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm = mlp(), mlp(), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.left(x) + self.right(x) + x)


class Flat(nn.Module):
    """No list of layers, and sums in place."""

    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second, self.head = nn.Linear(WIDTH, WIDTH), mlp(), mlp(), nn.Linear(WIDTH, 4)

    def forward(self, x):
        x = self.stem(x)
        for branch in (self.first, self.second):
            out = branch(x)
            out += x
            x = out.relu_()
        return self.head(x.mean(1))


class Repeated(Flat):
    def forward(self, x):
        x = self.stem(x)
        for branch in (self.first, self.first, self.second):
            x = x + branch(x)
        return self.head(x.mean(1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.head(self.encoder(x, src_key_padding_mask=torch.zeros(x.shape[:2], dtype=torch.bool)).mean(1))


def pre_norm():
    return Stack(PreNorm)


def written_out():
    return Stack(WrittenOut)


def parallel():
    return Stack(Parallel)
