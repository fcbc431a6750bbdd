"""Small models, as users write them, whose widths need more than cutting rows and columns. Ids are below 30."""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(30, 12), kind(12, 16, batch_first=True, **options)
        self.out = nn.Linear((self.rnn.proj_size or 16) * (1 + self.rnn.bidirectional), 30)

    def forward(self, ids):
        return self.out(self.rnn(self.embed(ids))[0])


class Packed(Tagger):
    def __init__(self, kind=nn.LSTM):
        super().__init__(kind, num_layers=2, bidirectional=True)
        self.last = nn.Linear(32, 30)

    def forward(self, ids):
        packed = pack_padded_sequence(self.embed(ids), 2 + ids[:, 0] % 4, batch_first=True, enforce_sorted=False)
        steps, state = self.rnn(packed)
        hidden = state[0] if isinstance(state, tuple) else state
        steps, _ = pad_packed_sequence(steps, batch_first=True, total_length=ids.shape[1])
        return self.out(steps) + self.last(torch.cat([hidden[-2], hidden[-1]], 1)).unsqueeze(1)


class WrittenState(Tagger):
    def forward(self, ids):
        zeros = torch.zeros(1, len(ids), 16)
        return self.out(self.rnn(self.embed(ids), (zeros, zeros))[0].reshape(-1, 16)).view(*ids.shape, 30)


class Cells(nn.Module):
    """One attribute gives both cells their first states."""

    def __init__(self):
        super().__init__()
        self.size, self.embed, self.out = 16, nn.Embedding(30, 12), nn.Linear(16, 30)
        self.first, self.second = nn.LSTMCell(12, 16), nn.GRUCell(16, 16)

    def forward(self, ids):
        h, c, top = (torch.zeros(len(ids), self.size) for _ in range(3))
        steps = []
        for word in self.embed(ids).unbind(1):
            h, c = self.first(word, (h, c))
            top = self.second(h, top)
            steps.append(self.out(top))
        return torch.stack(steps, 1)


class WordModel(nn.Module):
    """It is given its state, returns the next, and may have a tied decoder."""

    def __init__(self, tied=False):
        super().__init__()
        self.ntoken, self.nhid, self.nlayers = 30, 16, 2
        self.encoder, self.rnn, self.decoder = nn.Embedding(30, 16), nn.LSTM(16, 16, 2), nn.Linear(16, 30)
        if tied:
            self.decoder.weight = self.encoder.weight

    def forward(self, ids, hidden):
        output, hidden = self.rnn(self.encoder(ids), hidden)
        return self.decoder(output).view(-1, self.ntoken).log_softmax(1), hidden

    def init_hidden(self, rows):
        return tuple(self.decoder.weight.new_zeros(self.nlayers, rows, self.nhid) for _ in range(2))


class Encoder(nn.Module):
    """As in PyTorch's tutorial: `d_model` is a factor, and the positions are a buffer."""

    def __init__(self, batch_first=True, **options):
        super().__init__()
        self.d_model, self.batch_first = 16, batch_first
        self.embed, self.out = nn.Embedding(30, 16), nn.Linear(16, 30)
        self.register_buffer("positions", torch.randn(20, 1, 16))
        self.template = nn.TransformerEncoderLayer(16, 4, 24, batch_first=batch_first, **options)
        self.encoder = nn.TransformerEncoder(self.template, 2, enable_nested_tensor=batch_first and not options)

    def forward(self, ids):
        x = self.embed(ids.T) * math.sqrt(self.d_model) + self.positions[: ids.shape[1]]
        padding = (ids == 0) & (torch.arange(ids.shape[1]) == ids.shape[1] - 1)
        x = self.encoder(x.transpose(0, 1) if self.batch_first else x, src_key_padding_mask=padding)
        return self.out(x[:, 0] if self.batch_first else x[0])


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(30, 16), nn.Linear(16, 30)
        self.core = nn.Transformer(16, 4, 1, 1, 24, batch_first=True)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.out(self.core(self.embed(ids[:, 1:]), self.embed(ids), tgt_mask=mask, tgt_is_causal=True))


class CrossAttention(nn.Module):
    """With a mask for each head, and keys and values of widths of their own."""

    def __init__(self, returns_weights=False, **options):
        super().__init__()
        self.query, self.key, self.value = (nn.Embedding(30, width) for width in (16, 12, 10))
        self.attention = nn.MultiheadAttention(16, 4, kdim=12, vdim=10, batch_first=True, **options)
        self.out, self.returns_weights = nn.Linear(16, 30), returns_weights

    def forward(self, ids):
        steps = torch.arange(ids.shape[1])
        slopes = -(steps - steps[:, None]).abs() * torch.arange(4.0).view(4, 1, 1)
        x, weights = self.attention(
            self.query(ids), self.key(ids), self.value(ids), attn_mask=slopes.repeat(len(ids), 1, 1)
        )
        return (self.out(x), weights) if self.returns_weights else self.out(x)


class OwnNorm(nn.Module):
    """Its gain starts at zero, as Gemma's does."""

    def __init__(self, width):
        super().__init__()
        self.g = nn.Parameter(torch.randn(width) / 4)

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.g)


class Block(nn.Module):
    """Its attention takes the size of a head from the width of its input."""

    def __init__(self, norm):
        super().__init__()
        self.n_head, self.n_embd, self.first, self.second = 4, 16, norm(16), norm(16)
        self.qkv, self.mix = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))

    def forward(self, x):
        rows, steps, width = x.shape
        parts = self.qkv(self.first(x)).split(self.n_embd, 2)
        q, k, v = (each.view(rows, steps, self.n_head, width // self.n_head).transpose(1, 2) for each in parts)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(rows, steps, width))
        return x + self.mlp(self.second(x))


class Vit(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.patches, self.out = nn.Conv2d(1, 16, 4, 4), nn.Linear(16, 4)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 16)), nn.Parameter(torch.randn(1, 5, 16))
        self.blocks = nn.Sequential(Block(norm), Block(norm), norm(16))

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.out(self.blocks(x + self.positions)[:, 0])


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 16, 3), nn.Linear(16 * 3 * 3, 8 * 2 * 2)
        self.up = nn.Sequential(nn.Unflatten(1, (8, 2, 2)), nn.Conv2d(8, 4, 2))

    def forward(self, x):
        x = functional.max_pool2d(self.conv(x).relu(), 2).view(-1, 16 * 3 * 3)
        return self.up(self.fc(x).relu()).view(-1, 4)
