"""Rewrites of an exported graph that onnxruntime does not make by itself. None changes the outputs."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoprune.pruning.export.onnx_session import onnx_module

# Each of these treats every position of a sequence by itself.
_UNARY = {"Relu", "Gelu", "Erf", "Tanh", "Sigmoid", "Sqrt", "Neg", "Identity", "Cast"}
_BINARY = {"Add", "Sub", "Mul", "Div", "Pow"}
SELECTED = "/selected"  # ends the names of the nodes that see one position only


class Constants:
    def __init__(self, graph: Any) -> None:
        self._graph, self._helper = graph, onnx_module("onnx").numpy_helper
        self._tensors = {each.name: each for each in graph.initializer}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._helper.to_array(self._tensors[name])

    def rank(self, name: str) -> int:
        return len(self._tensors[name].dims)

    def add(self, name: str, array: NDArray[Any]) -> str:
        if name not in self._tensors:
            self._graph.initializer.append(self._helper.from_array(array, name))
            self._tensors[name] = self._graph.initializer[-1]
        return name


def attribute(node: Any, name: str, default: Any) -> Any:
    helper = onnx_module("onnx").helper
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def set_nodes(graph: Any, nodes: list[Any]) -> None:
    """And drop the constants that nothing reads any more."""
    copies = [type(node).FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
    if not _has_branches(graph):
        read = {name for node in graph.node for name in node.input} | {each.name for each in graph.output}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]


def tune(graph: Any) -> None:
    """For a graph from torch.export, which states its shapes."""
    fold_constants(graph)
    _pool_globally(graph)
    _split_heads_in_attention(graph)
    _select_early(graph)
    forget_shapes(graph)


def forget_shapes(graph: Any) -> None:
    """With them, onnxruntime fuses a sum and a LayerNorm into a kernel that takes three times as long (in 1.32)."""
    del graph.value_info[:]


def fold_constants(graph: Any) -> None:
    """The exporters leave large weights behind a Transpose or an Identity, where the quantiser does not see them."""
    constants, kept, outputs = Constants(graph), [], {each.name for each in graph.output}
    for node in graph.node:
        if node.op_type in ("Transpose", "Identity") and node.input[0] in constants and node.output[0] not in outputs:
            array = constants[node.input[0]]
            constants.add(
                node.output[0], array.transpose(attribute(node, "perm", None)) if node.op_type == "Transpose" else array
            )
        else:
            kept.append(node)
    set_nodes(graph, kept)


def _pool_globally(graph: Any) -> None:
    """torch writes global average pooling as a mean, for which onnxruntime would leave its fast layouts and int8."""
    constants, shapes = Constants(graph), _shapes(graph)
    for node in graph.node:
        if node.op_type == "ReduceMean" and node.input[1:] and node.input[1] in constants:
            over_the_image = len(shapes.get(node.input[0], ())) == 4 and set(constants[node.input[1]] % 4) == {2, 3}
            if over_the_image and attribute(node, "keepdims", 1):
                node.op_type = "GlobalAveragePool"
                del node.input[1:], node.attribute[:]


def _split_heads_in_attention(graph: Any) -> None:
    """The operator can take [batch, time, width] as it is, which spares four transposes."""
    shapes, makers, readers = _shapes(graph), {node.output[0]: node for node in graph.node}, _readers(graph)

    def swaps_heads_and_time(node: Any) -> bool:
        return node is not None and node.op_type == "Transpose" and attribute(node, "perm", None) == [0, 2, 1, 3]

    def before_the_split(name: str) -> tuple[str, int] | None:
        """And the number of heads."""
        reshape = makers.get(makers[name].input[0]) if swaps_heads_and_time(makers.get(name)) else None
        if reshape is None or reshape.op_type != "Reshape":
            return None
        flat, split = shapes.get(reshape.input[0], []), shapes.get(name, [None])
        known = len(flat) == 3 and isinstance(flat[-1], int) and isinstance(split[-1], int)
        known = known and len(split) == 4 and flat[1] == split[2]  # Attention within windows splits time as well.
        return (reshape.input[0], flat[-1] // split[-1]) if known else None

    def only_reader(node: Any) -> Any:
        return makers[next(iter(names))] if node is not None and len(names := readers[node.output[0]]) == 1 else None

    for node in (each for each in graph.node if each.op_type == "Attention" and len(each.output) == 1):
        query, key, value = map(before_the_split, node.input[:3])
        transpose = only_reader(node)
        joined = only_reader(transpose) if swaps_heads_and_time(transpose) else None
        if (
            query
            and key
            and value
            and joined
            and joined.op_type == "Reshape"
            and len(shapes.get(joined.output[0], ())) == 3
        ):
            node.input[:3] = query[0], key[0], value[0]
            make_attribute = onnx_module("onnx").helper.make_attribute
            node.attribute.extend([make_attribute("q_num_heads", query[1]), make_attribute("kv_num_heads", key[1])])
            node.output[0], joined.output[0] = joined.output[0], f"{joined.output[0]}/unread"
    if not _has_branches(graph):
        needed, nodes = {each.name for each in graph.output}, []
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        set_nodes(graph, nodes[::-1])


def _readers(graph: Any) -> dict[str, set[str]]:
    """For each value, the first outputs of the nodes that read it."""
    readers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.output[0])
    return readers


def _has_branches(graph: Any) -> bool:
    """A branch or a loop may read any value, without naming it as an input."""
    return any(each.HasField("g") for node in graph.node for each in node.attribute)


def _select_early(graph: Any) -> None:
    """Where only one position of a sequence is read, as by a classifier's head, compute only that one.

    After the last attention, nothing mixes positions. So the selection moves up to that attention's query, past the
    projections and feed-forward layers that are most of a block's work.
    """
    for output in [node.output[0] for node in graph.node if node.op_type == "Gather"]:
        constants, shapes = Constants(graph), _shapes(graph)
        gather = next(node for node in graph.node if node.output[0] == output)
        source, index = gather.input
        selects_one = index in constants and not constants.rank(index) and attribute(gather, "axis", 0) == 1
        if selects_one and len(shapes.get(source, ())) == 3 and shapes[source][1] not in (1, None):
            region = _position_wise_region(graph, gather, shapes, constants)
            if any(node.op_type == "MatMul" for node in region.values()):
                _move_selection(graph, gather, region, shapes, constants)


def _shapes(graph: Any) -> dict[str, list[Any]]:
    """Each size is a number, a symbol, or None."""
    values = [each for each in (*graph.input, *graph.value_info) if each.type.tensor_type.HasField("shape")]
    shapes = {e.name: [d.dim_value or d.dim_param or None for d in e.type.tensor_type.shape.dim] for e in values}
    return shapes | {each.name: list(each.dims) for each in graph.initializer}


def _position_wise_region(
    graph: Any, gather: Any, shapes: dict[str, list[Any]], constants: Constants
) -> dict[str, Any]:
    """By their outputs: the nodes whose results reach nothing but the selection."""
    length, readers = shapes[gather.input[0]][1], _readers(graph)
    if _has_branches(graph):
        return {}

    def is_sequence(name: str) -> bool:
        return len(shapes.get(name, ())) == 3 and shapes[name][1] == length

    def broadcasts(name: str) -> bool:
        return name in shapes and shapes[name][-2:-1] in ([], [1])

    region: dict[str, Any] = {}
    outputs = {each.name for each in graph.output}  # and whatever else is needed whole
    for node in reversed(graph.node):
        first, *others = node.input or [""]
        if node.op_type == "Attention":  # Each query stands alone, but it reads all keys and values.
            masks = [shapes.get(name, []) for name in others[2:]]
            fits = is_sequence(first) and not attribute(node, "is_causal", 0) and len(masks) <= 1
            fits = fits and all(len(shape) == 4 and shape[2] in (1, length) for shape in masks)
            outputs.update(others)
        elif node.op_type == "MatMul":
            fits = is_sequence(first) and others[0] in constants and constants.rank(others[0]) == 2
        else:
            is_norm = node.op_type == "LayerNormalization" and attribute(node, "axis", -1) in (-1, 2)
            fits = is_norm or node.op_type in _UNARY | _BINARY
            fits = fits and all(is_sequence(name) or broadcasts(name) for name in node.input)
        name = node.output[0]
        private = name not in outputs and readers[name] and readers[name] <= {gather.output[0], *region}
        if fits and private and len(node.output) == 1 and is_sequence(name):
            region[name] = node
    return region


def _move_selection(
    graph: Any, gather: Any, region: dict[str, Any], shapes: dict[str, list[Any]], constants: Constants
) -> None:
    """The sequence's axis stays, with a length of 1, so that every node keeps its meaning."""
    label, length, nodes = gather.output[0], shapes[gather.input[0]][1], []
    index = constants.add(f"{label}/index", constants[gather.input[1]].reshape(1))
    selected = set[str]()
    for node in graph.node:
        for place, name in enumerate(node.input) if node.output[0] in region else ():
            axis = None if name in region else _axis_of_time(node, place, shapes.get(name, []), length)
            if axis is not None:
                node.input[place] = own = f"{name}/{label}"
                if name not in selected:
                    nodes.append(onnx_module("onnx").helper.make_node("Gather", [name, index], [own], own, axis=axis))
                    selected.add(name)
        if node.output[0] in region:
            node.name += SELECTED
        nodes.append(node)
    gather.input[1] = constants.add(f"{label}/first", np.array(0, np.int64))
    set_nodes(graph, nodes)
    for value in (each for each in graph.value_info if each.name in region):
        value.type.tensor_type.shape.dim[1].dim_value = 1


def _axis_of_time(node: Any, place: int, shape: list[Any], length: Any) -> int | None:
    """Along which that input of the node is to be selected. It is the last but one, also of attention's mask."""
    is_key_or_value = node.op_type == "Attention" and place in (1, 2)
    return len(shape) - 2 if len(shape) > 2 and shape[-2] == length and not is_key_or_value else None
