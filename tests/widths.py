"""Small models, as users write them, whose widths need more than cutting rows and columns. Ids are below 30."""

import torch
from torch import nn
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
