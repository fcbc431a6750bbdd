"""Small networks whose channels are coupled in different ways. Images are [n, 1, 8, 8], and there are four classes."""

import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, size=3, **options):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))


def head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 4))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.first, self.second = unit(inputs, 12, stride=stride), unit(12, outputs)[:2]
        self.skip = nn.Identity() if inputs == outputs else unit(inputs, outputs, 1, stride=stride)[:2]

    def forward(self, x):
        out = self.second(self.first(x))
        out += self.skip(x)
        return out.relu_()


def resnet():
    return nn.Sequential(unit(1, 8), Residual(8, 8), Residual(8, 16, 2), head(16))


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand, self.depthwise, self.project = unit(8, 24, 1), unit(24, 24, groups=24), unit(24, 8, 1)[:2]
        self.gate = nn.Sequential(nn.Linear(24, 6), nn.SiLU(), nn.Linear(6, 24), nn.Hardsigmoid())

    def forward(self, x):
        y = self.depthwise(self.expand(x))
        return x + self.project(y * self.gate(y.mean((2, 3)))[..., None, None])


def mobilenet():
    return nn.Sequential(unit(1, 8), Inverted(), head(8))


class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(1 + 6 * i), nn.ReLU(), nn.Conv2d(1 + 6 * i, 6, 3, padding=1)) for i in range(3)
        )
        self.end = nn.Sequential(nn.BatchNorm2d(19), nn.ReLU(), head(19))

    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return self.end(x)


def grouped():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.GroupNorm(8, 16), nn.PReLU(16), nn.Conv2d(16, 24, 3, groups=8), nn.GELU()),
        *(nn.ConvTranspose2d(24, 8, 2, 2), nn.InstanceNorm2d(8, affine=True), nn.MaxPool2d(2), head(8)),
    )


class Gated(nn.Module):
    """Own attention, whose head count and head size are equal, and a gate made by one layer."""

    def __init__(self):
        super().__init__()
        self.h, self.d, self.depth = 4, 4, 4
        self.embed, self.norm = nn.Linear(8, 16), nn.LayerNorm(16)
        self.qkv, self.mix = nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down, self.out = nn.Linear(16, 40), nn.Linear(20, 16), nn.Linear(128, 4)

    def forward(self, x):
        x = self.norm(self.embed(x[:, 0].mT))
        q, k, v = self.qkv(x).view(len(x), 8, 3, self.h, self.d).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1)
        x = x + self.mix(torch.einsum("bhqk,bkhd->bqhd", scores, v).flatten(2))
        value, gate = self.up(x).chunk(2, -1)
        return self.out((x + self.down((value * functional.silu(gate)).mT.contiguous().mT)).flatten(1))


class Awkward(nn.Module):
    """It has sizes written into its views, and sorts the outputs of one layer."""

    def __init__(self):
        super().__init__()
        self.fixed, self.sorted, self.before = nn.Conv2d(1, 8, 3), nn.Linear(288, 16), nn.Linear(16, 16)
        self.rnn = nn.GRU(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.last, self.out = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        x = self.sorted(self.fixed(x).relu().view(-1, 288)).sort(1).values
        x = self.encoder(self.rnn(self.before(x).view(len(x), -1, 8))[0])
        return self.out(self.last(x.flatten(1)).relu())


def wide():
    """Its linear layer has more inputs than get a full covariance."""
    return nn.Sequential(nn.Conv2d(1, 72, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(72 * 64, 4))


class Heads(nn.Module):
    """With another width and the same count of heads, it still runs."""

    def __init__(self):
        super().__init__()
        self.h, self.qkv, self.mix, self.out = 4, nn.Linear(8, 96), nn.Linear(32, 8), nn.Linear(64, 4)

    def forward(self, x):
        q, k, v = (each.view(len(x), 8, self.h, -1).transpose(1, 2) for each in self.qkv(x[:, 0]).chunk(3, -1))
        mixed = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return self.out((x[:, 0] + self.mix(mixed)).flatten(1))


class RareBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.usual, self.rare = nn.Linear(64, 16), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        hidden, rows = self.first(x.flatten(1)).relu(), x[:, 0, 0, 0] > 1.5
        out = self.usual(hidden)
        if rows.any():
            out[rows] = self.rare(hidden[rows])
        return out


class Auxiliary(nn.Module):
    """Like Inception, it has a second head that runs only in training mode."""

    def __init__(self, aux=None):
        super().__init__()
        self.first, self.second, self.out = unit(1, 8), unit(8, 12), head(12)
        self.aux = aux or nn.Sequential(unit(8, 6, 1), nn.Dropout(), head(6))

    def forward(self, x):
        middle = self.first(x)
        out = self.out(self.second(middle))
        return (out, self.aux(middle)) if self.training else out
