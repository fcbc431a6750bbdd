"""Small models, written as a user would. Jobs also load this file by its path."""

import functools
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn


def mlp(hidden=48, outputs=4):
    return nn.Sequential(nn.Linear(12, hidden), nn.ReLU(), nn.Linear(hidden, 24), nn.ReLU(), nn.Linear(24, outputs))


def cnn(channels=1):
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 4)
    )


class TiedLm(nn.Module):
    def __init__(self, vocabulary=40, width=24):
        super().__init__()
        self.encoder = nn.Embedding(vocabulary, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.Linear(width, vocabulary)
        self.decoder.weight = self.encoder.weight

    def forward(self, tokens):
        return self.decoder(self.rnn(self.encoder(tokens))[0])


class Troubled(nn.Sequential):
    """The MLP, until it has been pruned. Then it raises, dies, hangs, dawdles or talks."""

    def __init__(self, trouble, marker=None):
        super().__init__(*mlp())
        self.trouble, self.marker = trouble, marker

    def forward(self, x):
        if self.trouble == "print":
            print("chatter")
        elif not torch.all(self[0].weight != 0):
            if self.trouble == "raise":
                raise KeyError("the flux capacitor")
            if self.trouble == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if not Path(f"{self.marker}.go").exists():
                with suppress(PermissionError):  # in a server's sandbox
                    Path(self.marker).touch()
                time.sleep(0.05 if self.trouble == "slow" else 120)
        return super().forward(x)


@functools.cache
def the_same_mlp():
    return mlp()


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4)),
    )


class TimeFirstLm(nn.Module):
    """Takes [time, n] and a state, and gives flat log-probabilities, like PyTorch's word language model example."""

    def __init__(self, vocabulary, kind="LSTM", tied=False, width=16):
        super().__init__()
        self.encoder = nn.Embedding(vocabulary, width)
        self.rnn = getattr(nn, kind)(width, width, 2)
        self.decoder = nn.Linear(width, vocabulary)
        if tied:
            self.decoder.weight = self.encoder.weight

    def forward(self, tokens, hidden):
        states, hidden = self.rnn(self.encoder(tokens), hidden)
        return self.decoder(states).flatten(0, 1).log_softmax(1), hidden


class OwnTranslator(nn.Module):
    """Hides a built-in translator's steps, so that only `forward` is there to decode with."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, source, target):
        return self.inner(source, target)
