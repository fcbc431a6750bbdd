"""The forms in which people, shells and YAML write a spec's values, each brought to the one that its field takes."""

import json
import os
import re
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationInfo

from evoprune.pruning.spec.errors import SpecError, suggest
from evoprune.pruning.spec.files import existing_file, text_lines
from evoprune.pruning.spec.quantities import EFFORTS, FLOAT_BITS
from evoprune.pruning.spec.structures import STRUCTURES, parse_pattern, structure_named

_GROUPINGS = ("tensor", "layer", "role", "single")


def field_name(key: object) -> str:
    """`Model args` and `model-args` both name `model_args`."""
    return "_".join(str(key).lower().replace("-", " ").split())


def plain_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def word(value: Any) -> Any:
    return "-".join(value.lower().replace("_", " ").split()) if isinstance(value, str) else value


def json_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise SpecError(f"'{value[:200]}' is not JSON. Write a map as {{\"name\": 1}}.") from None


def text_or_map(value: Any) -> Any:
    return json_text(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def one_or_many(value: Any) -> list[Any]:
    items = []
    for each in _many(value):
        if isinstance(each, dict):  # YAML reads `accuracy: 1pt`, with a space, as a map.
            items += [f"{name}:{amount}" for name, amount in each.items()]
        else:
            items.append(each)
    return items


def listed(value: Any, info: ValidationInfo) -> list[Any]:
    """One text with commas stands for a list, except as a column's name, which may hold one."""
    many = _many(value)
    if len(many) == 1 and isinstance(many[0], str) and info.field_name != "text_column":
        text = many[0].strip()
        if info.field_name == "image_size":
            text = text.strip("[]() ").replace("x", ",")
        elif text.startswith("[") and text.endswith("]"):  # A name may end in a bracket too, as `mass [kg]` does.
            text = text[1:-1]
        many = [part.strip() for part in text.split(",")]
    return [str(each) if isinstance(each, bool) else each for each in many]  # A class may be called `true`.


def one_or_two_paths(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) not in (1, 2):
        raise SpecError(f"has {len(value)} files. Give one, or for parallel text the source and then the target.")
    paths = [plain_path(each) for each in value]
    if not all(isinstance(path, str) for path in paths):
        raise SpecError("must be a path, or a list of two.")
    return paths[0] if len(paths) == 1 else paths


def structure(value: Any) -> str | list[str]:
    """Several are put in the order in which they compose."""
    # YAML reads 2:4 as a number in base 60.
    given = ["{}:{}".format(*divmod(e, 60)) if type(e) is int and e > 60 else str(e) for e in _many(value)]
    texts = re.split(r"[,+]", "".join(",".join(given).lower().split()).strip("[]"))
    names = {text if text in STRUCTURES else "{}:{}".format(*parse_pattern(text)) for text in texts}
    ordered = sorted(names, key=lambda name: (list(STRUCTURES.values()).index(structure_named(name)), name))
    return ordered[0] if len(ordered) == 1 else ordered


def bits(value: Any) -> int | str:
    """`int8`, `8 bits` and `8` are the same, and so are `float` and 32."""
    text = "".join(str(value).lower().split())
    if text == "auto":
        return text
    if text in ("float", "fp32", "float32", "none", str(FLOAT_BITS)):
        return FLOAT_BITS
    if match := re.fullmatch(r"(?:int)?([2-8])(?:\.0)?(?:-?bits?)?", text):
        return int(match[1])
    raise SpecError(f"{ascii(value)[:80]} is no number of bits. Give 2 to 8, auto, or {FLOAT_BITS} for float weights.")


def runtime(value: Any) -> Any:
    return {"pytorch": "torch", "onnxruntime": "onnx", "onnx-runtime": "onnx"}.get(str(word(value)), word(value))


def formats(value: Any) -> list[str]:
    return sorted({str(each).strip().lower() for each in _many(value)})


def grouping(value: Any) -> Any:
    value = text_or_map(value)
    if isinstance(value, str) and value.strip().lower() in _GROUPINGS:
        return value.strip().lower()
    if not isinstance(value, dict) or not value:
        raise SpecError(
            f"{ascii(value)[:80]} is no grouping.{suggest(str(value), _GROUPINGS)} Give {', '.join(_GROUPINGS)}, "
            'or a map such as {"stem": ["conv1.*", "conv2.*"]}.'
        )
    groups = {str(name): [globs] if isinstance(globs, str) else globs for name, globs in value.items()}
    for name, globs in groups.items():
        if not (name and globs and isinstance(globs, list | tuple) and all(g and isinstance(g, str) for g in globs)):
            raise SpecError(f"'{name}' needs a name and a glob, or a list of globs, as in \"rnn.*\".")
    return groups


def file_or_rates(value: Any) -> Any:
    value = text_or_map(value)
    trunk_in(value)  # A wrong one is refused here.
    return value if isinstance(value, str) else rates_in(value)


def bounds(value: Any) -> list[str]:
    rates = [rate.strip("[] ") for each in _many(value) for rate in str(each).split(",")]
    if len(rates) != 2:
        raise SpecError("needs the lowest and the highest rate, as in 0,0.99.")
    return rates


def _many(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def rates_in(document: Any) -> dict[str, float]:
    """Each group's rate, from a map of them, a point of a report's frontier, or a whole report's result."""
    document = _unwrapped(document)
    if isinstance(document, dict) and isinstance(document.get("rates"), dict):
        document = document["rates"]
    elif isinstance(document, dict) and isinstance(document.get("groups"), list):
        document = {str(each.get("name")): each.get("rate") for each in document["groups"] if isinstance(each, dict)}
    if not isinstance(document, dict) or not document or isinstance(document.get("frontier"), list):
        raise SpecError('needs one point of a report\'s frontier, or a map such as {"fc.weight": 0.9}.')
    return {str(name): _rate(name, rate) for name, rate in document.items()}


def trunk_in(document: Any) -> dict[str, Any] | None:
    """What a point, or a report's result, was pruned from: the rates of its parent checkpoint, or a `Lineage`."""
    document = _unwrapped(document)
    trunk = document.get("trunk") if isinstance(document, dict) else None
    if isinstance(trunk, dict) and isinstance(trunk.get("checkpoints"), list):
        if trunk.get("effort") not in EFFORTS:
            raise SpecError(f"has a trunk whose effort is none of {', '.join(EFFORTS)}. Copy the point as it is.")
        return {"effort": trunk["effort"], "checkpoints": [rates_in({"rates": each}) for each in trunk["checkpoints"]]}
    return rates_in({"rates": trunk}) if isinstance(trunk, dict) else None


def _unwrapped(document: Any) -> Any:
    """A filter over the frontier gives a list of one point."""
    return document[0] if isinstance(document, list) and len(document) == 1 else document


def _rate(name: Any, rate: Any) -> float:
    with suppress(ValueError):
        rate = float(rate) if isinstance(rate, str) else rate
    if type(rate) not in (int, float) or not 0 <= rate <= 1:
        raise SpecError(
            f"gives {ascii(rate)[:40]} for '{str(name)[:200]}'. A rate is the fraction removed: from 0 to 1."
        )
    return float(rate)


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated key, parsers would silently keep the last: a second `budget:` would drop the first."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"'{name}' is given twice; give it once, with a list for several values")
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _each_once([(field_name(k.value) if node.start_mark.column == 0 else str(k.value), v) for k, v in node.value])
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-5 for text, which would reach a model's callable as such.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_document(text: str | Path, field: str) -> Any:
    """What a YAML or JSON file holds. It is UTF-8: a job file cannot be read by a setting that stands in it."""
    content = "".join(text_lines(existing_file(text, field), f"{field} '{text}'", encoding=None))
    try:
        return _parse(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        hint = " Quote a value that starts with *." if "alias" in reason else ""
        raise SpecError(f"'{text}' does not read as YAML or JSON: {reason}.{hint}", field=field) from None


def read_rates(text: str | Path) -> tuple[dict[str, float], dict[str, float] | None]:
    """The rates in a file, and those of their parent checkpoint if it has them."""
    document = read_document(text, "rates")
    try:
        return rates_in(document), trunk_in(document)
    except SpecError as error:
        raise SpecError(f"'{text}' {error}", field="rates") from None


def _parse(content: str) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_each_once)  # YAML would not join the halves of an escaped emoji.
    except json.JSONDecodeError:
        return yaml.load(content.expandtabs(4).replace("\N{NO-BREAK SPACE}", " "), _Loader)
