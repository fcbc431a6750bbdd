"""builtin:word-rnn, with the keys of PyTorch's word language model example."""

from torch import Tensor, nn

from evoprune.pruning.models.architectures.shapes import Shapes


class WordRnn(nn.Module):
    """Token ids [n, time] to next-token logits [n, time, vocabulary]."""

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
    if rows == 4 * hidden:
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
