"""A table's labels, if it has any and the job can use them."""

from evoprune.pruning.data.columns import column_named, label_column
from evoprune.pruning.data.context import ReadingContext
from evoprune.pruning.data.tables import LABEL_NAMES, Table
from evoprune.pruning.spec.errors import SpecError, listing


def find_labels(
    context: ReadingContext, table: Table, taken: list[str], field: str
) -> tuple[list[str], list[str] | None]:
    """The columns that hold them, and each row's as text. `taken` are the columns that hold the inputs."""
    if flags := _flag_columns(context, table):
        rows = zip(*(table.columns[name] for name in flags), strict=True)
        return flags, ["|".join(cell or "0" for cell in row) for row in rows]
    name = _label_column(context, table, taken, field)
    if name is None:
        return [], None
    cells, spec = table.columns[name], context.spec
    if not any(cells) or (field == "train" and not spec.epochs):  # Only retraining uses those of train.
        return [name], None
    if context.task == "multi-label":  # There an empty cell means that no label applies.
        return [name], cells
    if "" in cells and (field == "train" or spec.is_label_free):
        return [name], None
    return [name], table.filled(name)


def _label_column(context: ReadingContext, table: Table, taken: list[str], field: str) -> str | None:
    spec = context.spec
    known = context.settled.get("label_column", spec.label_column)
    required = field != "train" and bool(spec.labelled_budgets)
    if known and field != "data" and not required and not column_named(table, [known]):
        return None
    # Beside text or named inputs, any other column might pass for labels. Among numbers, one has to be left out.
    does_without = spec.is_label_free or (bool(spec.input_columns) and not spec.labelled_budgets)
    is_in_doubt = bool(taken) and does_without and not column_named(table, LABEL_NAMES)
    if not known and (field == "train" or is_in_doubt):
        return None
    name = label_column(table, known, taken, required or (field == "data" and not taken))
    if name:
        context.settled.setdefault("label_column", name)
    return name


def _flag_columns(context: ReadingContext, table: Table) -> list[str]:
    """Where each class of a multi-label model has a column of its own."""
    if context.task != "multi-label" or context.spec.label_column:
        return []
    names = context.spec.classes or context.pretrained.label_names() or []
    found = [column for name in names if (column := column_named(table, [name]))]
    if 0 < len(found) < len(names) and not column_named(table, LABEL_NAMES):
        lacking = listing([name for name in names if not column_named(table, [name])])
        raise SpecError(
            f"{table.source} has a column for {listing(found)}, but none for {lacking}. Give each label one."
        )
    return found if len(found) == len(names) else []
