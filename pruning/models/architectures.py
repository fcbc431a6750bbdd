"""The `builtin:` architectures, which need none of the user's code. Their sizes are read from the checkpoint.

Those for text take token ids [n, time], without padding. A new one is a function from `Shapes`, an entry in
ARCHITECTURES, and its name in the spec.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.matching import bare_key
from evoprune.pruning.models.tensors import same_values
from evoprune.pruning.spec.errors import SpecError, listing

_ACTIVATIONS = ("relu", "tanh", "sigmoid")
_MOST_SHUFFLED = 8  # layers of which every order is tried: 8 have 40,320
Tensors = list[Tensor]
_SOURCE, _TARGET, _GENERATOR = "source_embedding.weight", "target_embedding.weight", "generator.weight"


@dataclass(frozen=True)
class Shapes:
    """What a checkpoint tells about the architecture that wrote it."""

    architecture: str
    by_key: dict[str, tuple[int, ...]]  # without wrappers' prefixes, in the checkpoint's order
    equal: frozenset[tuple[str, str]]  # pairs of matrices with the same values, each pair sorted
    arguments: dict[str, Any]  # the spec's model_args, for what a checkpoint cannot tell

    @classmethod
    def of(cls, architecture: str, state: State, arguments: dict[str, Any]) -> Self:
        named = {bare_key(key): tensor for key, tensor in state.items()}
        matrices = sorted(key for key, tensor in named.items() if tensor.dim() == 2)
        equal = {(a, b) for a in matrices for b in matrices if a < b and same_values(named[a], named[b])}
        return cls(architecture, {key: tuple(each.shape) for key, each in named.items()}, frozenset(equal), arguments)

    def matrix(self, key: str) -> tuple[int, int]:
        shape = self.by_key.get(key, ())
        if len(shape) != 2 or 0 in shape:
            raise self.misfit(f"needs a matrix {key}")
        return shape[0], shape[1]

    def count(self, pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in self.by_key)

    @property
    def ordered(self) -> bool:
        """Whether the checkpoint has kept the order of its layers, which safetensors does not."""
        return list(self.by_key) != sorted(self.by_key)

    def layers(self, dimensions: int) -> list[str]:
        """The modules whose weight has this many dimensions, in the checkpoint's order.

        safetensors keeps only an alphabetical one, in which numbers are put in their numeric order.
        """
        names = [
            key.removesuffix(".weight")
            for key, shape in self.by_key.items()
            if key.endswith(".weight") and len(shape) == dimensions
        ]
        if self.ordered:
            return names
        return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name))

    def option(self, name: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        value = str(self.arguments.get(name, choices[0])).lower()
        if value not in choices:
            raise SpecError(f"{name} is '{value}', but must be one of {', '.join(choices)}.", field="model_args")
        return value

    def takes(self, *names: str) -> None:
        """Refuse any model_args but these."""
        unknown = [name for name in self.arguments if name not in names]
        if unknown:
            raise SpecError(
                f"builtin:{self.architecture} reads its sizes from the checkpoint, and takes "
                f"{'only ' + ', '.join(names) if names else 'no model_args'}. Remove {listing(unknown)}.",
                field="model_args",
            )

    def misfit(self, expectation: str) -> SpecError:
        keys = sorted(self.by_key, key=lambda key: len(self.by_key[key]) < 2)
        return SpecError(
            f"builtin:{self.architecture} {expectation}, but the checkpoint has {listing(keys)}. "
            "Rename its keys as docs/architectures.md lists them, or give your own model as FILE.py:callable."
        )


class Feedforward(nn.Module):
    """Convolutions, each with an activation and 2x2 pooling, and then linear layers with activations between them."""

    def __init__(
        self, layers: dict[str, nn.Module], activation: str = "relu", pooling: str = "max", final: str = "none"
    ) -> None:
        super().__init__()
        for name, layer in layers.items():  # A name such as features.0 needs empty modules above it.
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            owner.add_module(leaf, layer)
        self._pooling = pooling
        self._activations = dict.fromkeys(layers, activation)
        for name in _without_activation(list(layers)):
            self._activations[name] = "none"
        self._activations[list(layers)[-1]] = final

    def forward(self, x: Tensor) -> Tensor:
        for name, activation in self._activations.items():
            layer = self.get_submodule(name)
            x = layer(x.flatten(1) if isinstance(layer, nn.Linear) else x)
            x = x if activation == "none" else getattr(functional, activation)(x)
            if x.dim() == 4 and min(x.shape[2:]) > 1:  # The published LeNet-5's third convolution leaves 1x1.
                x = getattr(functional, f"{self._pooling}_pool2d")(x, 2)
        return x

    def extra_repr(self) -> str:
        return ", ".join(name if each == "none" else f"{name} + {each}" for name, each in self._activations.items())


def mlp(shapes: Shapes) -> nn.Module:
    shapes.takes("activation", "final_activation", "order")
    if not shapes.layers(2) or shapes.layers(4):
        raise shapes.misfit("opens linear layers alone (keys 0.weight, 2.weight, ...)")
    return Feedforward(
        _linear_layers(shapes),
        shapes.option("activation", _ACTIVATIONS),
        final=shapes.option("final_activation", ("none", *_ACTIVATIONS)),
    )


def lenet5(shapes: Shapes) -> nn.Module:
    shapes.takes("activation", "pooling", "padding", "order")
    if not shapes.layers(4) or not shapes.layers(2):
        raise shapes.misfit("opens convolutions and then linear layers (keys such as conv1.weight and fc1.weight)")
    layers: dict[str, nn.Module] = {}
    padding = shapes.option("padding", ("none", "first", "all"))
    for name in _chained(shapes, 4):
        outputs, inputs, height, width = shapes.by_key[f"{name}.weight"]
        padded = padding == "all" or (padding == "first" and not layers)
        biased = f"{name}.bias" in shapes.by_key
        layers[name] = nn.Conv2d(inputs, outputs, (height, width), padding="same" if padded else 0, bias=biased)
    activation, pooling = shapes.option("activation", _ACTIVATIONS), shapes.option("pooling", ("max", "avg"))
    return Feedforward(layers | _linear_layers(shapes), activation, pooling)


def _linear_layers(shapes: Shapes) -> dict[str, nn.Module]:
    return {
        name: nn.Linear(*shapes.matrix(f"{name}.weight")[::-1], bias=f"{name}.bias" in shapes.by_key)
        for name in _chained(shapes, 2)
    }


def _chained(shapes: Shapes, dimensions: int) -> list[str]:
    """The layers in the one order in which each takes what the one before it gives."""
    names = shapes.layers(dimensions)
    sizes = {name: shapes.by_key[f"{name}.weight"] for name in names}
    given = [name for name in map(str, shapes.arguments.get("order") or []) if name in names]
    if "order" in shapes.arguments and sorted(given) != sorted(names):
        raise SpecError(f"order must list each of the layers {listing(names, 12)} once.", field="model_args")

    def chains(order: Sequence[str]) -> bool:
        return all(sizes[first][0] == sizes[second][1] for first, second in pairwise(order))

    def by_kind(order: Sequence[str]) -> list[str]:
        return sorted(order, key=lambda name: re.sub(r"\d+", "", name))

    orders: Iterable[Sequence[str]]
    if given:
        orders = [given]
    elif len(names) > _MOST_SHUFFLED or (shapes.ordered and chains(names)):
        orders = [names]
    else:
        orders = permutations(names)
    fitting = [list(order) for order in orders if chains(order)]
    # fc1 comes before fc2 in any case, but only a torch file tells where `head` stands.
    fitting = [order for order in fitting if by_kind(order) == by_kind(names)] or fitting
    if not fitting:
        raise shapes.misfit("needs layers in which each takes what the one before it gives")
    if len(fitting) > 1:
        raise SpecError(
            f"builtin:{shapes.architecture}: the checkpoint does not tell the order of {listing(names, 12)}. "
            f"Give it in model_args, as in {json.dumps({'order': fitting[0]})}."
        )
    return fitting[0]


def _without_activation(names: list[str]) -> set[str]:
    """The layers of an nn.Sequential that the next one follows at once, with no room for an activation."""
    places = [(name, *name.rpartition(".")[::2]) for name in names]
    gaps = {
        name: (parent, int(later) - int(index))
        for (name, parent, index), (_, other, later) in pairwise(places)
        if parent == other and index.isdecimal() and later.isdecimal()
    }
    # Without any gap, numbered children are rather those of an nn.ModuleList.
    sequential = {parent for parent, gap in gaps.values() if gap > 1} | {""}
    return {name for name, (parent, gap) in gaps.items() if gap == 1 and parent in sequential}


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
    def encode(self, source: Tensor) -> tuple[Tensors, Tensors]:
        """What attention reads at every step, and the decoder's first state."""

    @abstractmethod
    def advance(self, word: Tensor, memory: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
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

    def encode(self, source: Tensor) -> tuple[Tensors, Tensors]:
        values, (hidden, cells) = self.encoder(self.drop(self.source_embedding(source)))
        return [self.attention["score"](values), values], [torch.zeros_like(hidden[0]), *hidden, *cells]

    def advance(self, word: Tensor, memory: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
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

    def encode(self, source: Tensor) -> tuple[Tensors, Tensors]:
        values, last = self.encoder(self.drop(self.source_embedding(source)))
        return [self.attention["key"](values), values], [self.bridge(last[1]).tanh()]

    def advance(self, word: Tensor, memory: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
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


ARCHITECTURES = {"mlp": mlp, "lenet5": lenet5, "word-rnn": word_rnn, "luong": luong, "rnnsearch": rnnsearch}
