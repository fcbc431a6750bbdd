"""A job's text files as examples."""

from torch import nn

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.text.conventions import fit_convention
from evoprune.pruning.data.text.lines import Lines, read_lines, read_parallel
from evoprune.pruning.data.text.parallel import Pairs, padded
from evoprune.pruning.data.text.running import Windows
from evoprune.pruning.data.text.vocabulary import Vocabulary
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec

DEFAULT_WINDOW = 35
_LONGEST_SENTENCE = 1000
Sides = tuple[Lines, ...]  # one for plain text; the source and the target for parallel text


def read_text(spec: JobSpec, model: nn.Module, notes: list[str]) -> dict[str, Examples]:
    """By field."""
    texts: dict[str, Sides] = {}
    for field in DATA_FIELDS:
        if paths := spec.paths(field):
            texts[field] = read_parallel(paths, field) if len(paths) == 2 else (read_lines(paths[0], field),)
    vocabularies = _vocabularies(spec, texts)
    convention = fit_convention(model, vocabularies, texts["data"][0].source)
    ids = {
        field: [vocabulary.encode(side, notes) for vocabulary, side in zip(vocabularies, sides, strict=True)]
        for field, sides in texts.items()
    }
    if len(vocabularies) == 1:
        windows, window = Windows(vocabularies[0].end, convention), spec.window or DEFAULT_WINDOW
        streams = {field: [each for line in lines for each in line] for field, (lines,) in ids.items()}
        return {field: windows.cut(stream, window, texts[field][0].source) for field, stream in streams.items()}
    form = Pairs(vocabularies[1].start, vocabularies[1].end, vocabularies[1].words, convention)
    return {
        field: Examples(
            padded(ids[field][0], _longest(source) + 1),
            padded(ids[field][1], _longest(target) + 1),
            source.source,
            form=form,
            references=tuple(" ".join(line) for line in target.words),
        )
        for field, (source, target) in texts.items()
    }


def _vocabularies(spec: JobSpec, texts: dict[str, Sides]) -> list[Vocabulary]:
    if paths := spec.paths("vocabulary"):
        return [Vocabulary.read(path) for path in paths] * (len(texts["data"]) // len(paths))
    if "train" not in texts:
        raise SpecError(
            f"{texts['data'][0].source} is text, which needs the model's vocabulary. Give that as vocabulary, one "
            "token a line, or give the training text as train to rebuild it from."
        )
    return [Vocabulary.rebuilt(side) for side in texts["train"]]


def _longest(lines: Lines) -> int:
    longest = max(lines.words, key=len)
    if len(longest) > _LONGEST_SENTENCE:
        raise SpecError(
            f"{lines.source}: the line that starts '{' '.join(longest[:5])}' has {len(longest):,} words, and parallel "
            f"text may have {_LONGEST_SENTENCE:,}. Give one sentence a line."
        )
    return len(longest)
