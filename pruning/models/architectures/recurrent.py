"""builtin:word-rnn, builtin:luong and builtin:rnnsearch. They take token ids [n, time], without padding."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from evoprune.pruning.models.architectures.shapes import Shapes

State = list[Tensor]
_SOURCE, _TARGET, _GENERATOR = "source_embedding.weight", "target_embedding.weight", "generator.weight"


class WordRnn(nn.Module):
    """Gives next-token logits [n, time, vocabulary]. Its keys are those of PyTorch's word language model example."""

    def __init__(self, encoder: nn.Embedding, rnn: nn.RNNBase, decoder: nn.Linear) -> None:
        super().__init__()
        self.encoder, self.rnn, self.decoder = encoder, rnn, decoder

    def forward(self, tokens: Tensor) -> Tensor:
        return self.decoder(self.rnn(self.encoder(tokens))[0])


def word_rnn(shapes: Shapes) -> nn.Module:
    shapes.takes("nonlinearity")
    # safetensors' save_model keeps only one key of a tied pair.
    stored = [key for key in ("encoder.weight", "decoder.weight") if key in shapes.by_key]
    words, width = shapes.matrix(stored[0] if stored else "encoder.weight")
    rows, hidden = shapes.matrix("rnn.weight_hh_l0")
    sizes = width, hidden, shapes.count(r"rnn\.weight_hh_l\d+"), "rnn.bias_hh_l0" in shapes.by_key
    rnn: nn.RNNBase
    if rows == 4 * hidden:  # Each gate has `hidden` rows.
        rnn = nn.LSTM(*sizes, batch_first=True)
    elif rows == 3 * hidden:
        rnn = nn.GRU(*sizes, batch_first=True)
    elif rows == hidden:
        rnn = nn.RNN(*sizes[:3], shapes.option("nonlinearity", ("tanh", "relu")), sizes[3], batch_first=True)
    else:
        raise shapes.misfit(f"opens an LSTM, a GRU or a plain RNN, and none has a weight_hh of [{rows}, {hidden}]")
    model = WordRnn(nn.Embedding(words, width), rnn, nn.Linear(hidden, words, bias="decoder.bias" in shapes.by_key))
    if width == hidden and (len(stored) == 1 or ("decoder.weight", "encoder.weight") in shapes.equal):
        model.decoder.weight = model.encoder.weight
    return model


class Translator(nn.Module, ABC):
    """An encoder and a decoder that can be stepped, so that decoding need not start over for each word."""

    source_embedding: nn.Embedding
    target_embedding: nn.Embedding
    generator: nn.Linear
    drop: nn.Dropout

    @abstractmethod
    def encode(self, source: Tensor) -> tuple[State, State]:
        """What attention reads at every step, and the decoder's first state."""

    @abstractmethod
    def advance(self, word: Tensor, memory: State, state: State) -> tuple[Tensor, State]:
        """One step from the previous word's embedding: what `read_out` needs, and the next state."""

    def read_out(self, features: Tensor) -> Tensor:
        return self.generator(features)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Logits [n, time, vocabulary] for the word after each of `target`."""
        memory, state = self.encode(source)
        steps = []
        for word in self.drop(self.target_embedding(target)).unbind(1):
            features, state = self.advance(word, memory, state)
            steps.append(features)
        return self.read_out(torch.stack(steps, 1))


def _attend(scores: Tensor, values: Tensor) -> Tensor:
    return (scores.softmax(1).unsqueeze(2) * values).sum(1)


class Luong(Translator):
    """Stacked LSTMs with global attention and input feeding (Luong, Pham and Manning, 2015), by the general score."""

    def __init__(
        self,
        source_words: int,
        target_words: int,
        source_width: int,
        target_width: int,
        hidden: int,
        layers: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(source_words, source_width)
        self.target_embedding = nn.Embedding(target_words, target_width)
        self.encoder = nn.LSTM(source_width, hidden, layers, batch_first=True)
        widths = [target_width + hidden, *[hidden] * (layers - 1)]
        self.decoder = nn.ModuleList(nn.LSTMCell(width, hidden) for width in widths)
        self.attention = nn.ModuleDict(
            {"score": nn.Linear(hidden, hidden, bias=False), "combine": nn.Linear(2 * hidden, hidden, bias=False)}
        )
        self.generator = nn.Linear(hidden, target_words)
        self.drop = nn.Dropout(dropout)

    def encode(self, source: Tensor) -> tuple[State, State]:
        values, (hidden, cells) = self.encoder(self.drop(self.source_embedding(source)))
        return [self.attention["score"](values), values], [torch.zeros_like(hidden[0]), *hidden, *cells]

    def advance(self, word: Tensor, memory: State, state: State) -> tuple[Tensor, State]:
        keys, values = memory
        x, hidden, cells = torch.cat([word, state[0]], 1), [], []
        for depth, layer in enumerate(self.decoder):
            x, cell = layer(x, (state[1 + depth], state[1 + len(self.decoder) + depth]))
            hidden.append(x)
            cells.append(cell)
        context = _attend((keys * x.unsqueeze(1)).sum(2), values)
        attentional = self.drop(self.attention["combine"](torch.cat([context, x], 1)).tanh())
        return attentional, [attentional, *hidden, *cells]


class RnnSearch(Translator):
    """A bidirectional GRU encoder and a GRU decoder with additive attention (Bahdanau, Cho and Bengio, 2015)."""

    def __init__(
        self,
        source_words: int,
        target_words: int,
        source_width: int,
        target_width: int,
        encoder_hidden: int,
        hidden: int,
        attention: int,
        readout: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(source_words, source_width)
        self.target_embedding = nn.Embedding(target_words, target_width)
        self.encoder = nn.GRU(source_width, encoder_hidden, batch_first=True, bidirectional=True)
        self.bridge = nn.Linear(encoder_hidden, hidden)
        self.attention = nn.ModuleDict(
            {
                "key": nn.Linear(2 * encoder_hidden, attention),
                "query": nn.Linear(hidden, attention, bias=False),
                "score": nn.Linear(attention, 1, bias=False),
            }
        )
        self.decoder = nn.GRUCell(target_width + 2 * encoder_hidden, hidden)
        self.readout = nn.Linear(hidden + target_width + 2 * encoder_hidden, readout)
        self.generator = nn.Linear(readout, target_words)
        self.drop = nn.Dropout(dropout)

    def encode(self, source: Tensor) -> tuple[State, State]:
        values, last = self.encoder(self.drop(self.source_embedding(source)))
        return [self.attention["key"](values), values], [self.bridge(last[1]).tanh()]

    def advance(self, word: Tensor, memory: State, state: State) -> tuple[Tensor, State]:
        keys, values = memory
        energy = (keys + self.attention["query"](state[0]).unsqueeze(1)).tanh()
        x = torch.cat([word, _attend(self.attention["score"](energy).squeeze(2), values)], 1)
        hidden = self.decoder(x, state[0])
        return torch.cat([hidden, x], 1), [hidden]

    def read_out(self, features: Tensor) -> Tensor:
        return self.generator(self.drop(self.readout(features).tanh()))


def luong(shapes: Shapes) -> nn.Module:
    _, hidden = shapes.matrix("encoder.weight_hh_l0")
    return _tied(Luong(*_embeddings(shapes), hidden, shapes.count(r"encoder\.weight_hh_l\d+")), shapes)


def rnnsearch(shapes: Shapes) -> nn.Module:
    hidden, encoder_hidden = shapes.matrix("bridge.weight")
    attention, readout = (shapes.matrix(f"{name}.weight")[0] for name in ("attention.key", "readout"))
    return _tied(RnnSearch(*_embeddings(shapes), encoder_hidden, hidden, attention, readout), shapes)


def _embeddings(shapes: Shapes) -> tuple[int, int, int, int]:
    shapes.takes()
    # safetensors' save_model keeps only one key of those that are tied.
    stored = next((key for key in (_TARGET, _GENERATOR, _SOURCE) if key in shapes.by_key), _TARGET)
    source, target = shapes.matrix(_SOURCE if _SOURCE in shapes.by_key else stored), shapes.matrix(stored)
    return source[0], target[0], source[1], target[1]


def _tied(model: Translator, shapes: Shapes) -> Translator:
    """Tie the matrices that the checkpoint stores with equal values, or stores only once."""
    absent = {key for key in (_SOURCE, _TARGET, _GENERATOR) if key not in shapes.by_key}
    # Where only the target's embedding is absent and both others could stand for it, it is the generator's.
    fits = model.generator.weight.shape == model.target_embedding.weight.shape
    output_tied = fits and ((_GENERATOR, _TARGET) in shapes.equal or absent & {_TARGET, _GENERATOR})
    if (_SOURCE, _TARGET) in shapes.equal or _SOURCE in absent or (_TARGET in absent and (not fits or len(absent) > 1)):
        model.target_embedding.weight = model.source_embedding.weight
    if output_tied:
        model.generator.weight = model.target_embedding.weight
    return model
