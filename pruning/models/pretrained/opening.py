"""Opening a Hugging Face folder: with which class, and for an embedder with which pooling."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from evoprune.pruning.models.pretrained.hub import checked_config
from evoprune.pruning.models.pretrained.huggingface import LOCAL_ONLY, HuggingFace, left_random, quiet_transformers
from evoprune.pruning.models.pretrained.pooling import POOLER, Pooling
from evoprune.pruning.models.pretrained.sentence_embedders import SentenceEmbedder
from evoprune.pruning.spec.errors import SpecError, describe, listing, require
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import COSINE, RECALL, family

_BACKBONE = "AutoModel"
_AUTO_CLASSES = {
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "AutoModelForSemanticSegmentation": "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES",
    _BACKBONE: "MODEL_MAPPING_NAMES",
}
_BY_TASK = {
    "language-model": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "segmentation": "AutoModelForSemanticSegmentation",
    "outputs": _BACKBONE,
}


def open_folder(folder: Path, spec: JobSpec, needs_weights: bool) -> tuple[nn.Module, HuggingFace]:
    """With `needs_weights`, a model that would be partly random is refused."""
    unknown = [name for name in spec.model_args if name != "dtype"]
    if unknown:
        raise SpecError(
            f"a Hugging Face model takes only dtype, as in bfloat16. Remove {listing(unknown)}.", field="model_args"
        )
    sentences = SentenceEmbedder.read(folder, spec.model)
    folder = folder / sentences.transformer if sentences else folder
    settings = checked_config(folder, spec.model)
    with quiet_transformers() as transformers:
        class_name, embeds = _class_name(transformers, settings, spec, sentences is not None)
        options = LOCAL_ONLY | {"dtype": spec.model_args.get("dtype", "auto"), "output_loading_info": True}
        try:
            kind = getattr(transformers, class_name)
            model, found = kind.from_pretrained(folder, ignore_mismatched_sizes=True, **options)
        except Exception as error:
            raise SpecError(
                f"'{spec.model}' does not open ({describe(error)}). Check that its files are whole.", field="model"
            ) from error
    faulty, pretrained = left_random(found), HuggingFace.of(model, folder)
    if embeds:
        untrained = [name for name in faulty if name.startswith("pooler.")]
        pretrained = with_pooling(model, pretrained, sentences, has_pooler=not untrained)
        faulty = [name for name in faulty if name not in untrained]
    if needs_weights and faulty:
        raise SpecError(
            f"in '{spec.model}', {listing(faulty)} are missing or have the wrong shape, so they would be "
            "random. Give a model that was trained for this task.",
            field="model",
        )
    return model, pretrained


def with_pooling(
    model: Any, pretrained: HuggingFace, sentences: SentenceEmbedder | None = None, has_pooler: bool = True
) -> HuggingFace:
    """A text encoder gets its folder's pooling or the mean, and an image backbone its pooler or its first token."""
    if model.main_input_name == "input_ids":
        sentences = sentences or SentenceEmbedder.with_mean_pooling(model.config.get_text_config().hidden_size)
        return replace(pretrained, pooling=sentences.pooling, sentences=sentences)
    if model.main_input_name != "pixel_values":  # such as sound
        return replace(pretrained, pooling=Pooling(("mean",)))
    return replace(pretrained, pooling=Pooling((POOLER if has_pooler else "cls",)))


def has_one_encoder(config: dict[str, Any]) -> bool:
    """As against an encoder with a decoder, or one for text and one for images."""
    return not config.get("is_encoder_decoder") and not {"text_config", "vision_config"} <= config.keys()


def wants_embeddings(spec: JobSpec, is_backbone: bool) -> bool:
    """A model with no head is taken for an embedder, unless the job asks about its outputs as they are."""
    if spec.task or not is_backbone:
        return spec.task == "embedding"
    if spec.outputs or spec.ignore_outputs:
        return False
    return not spec.budget or any(family(each.metric) in (COSINE, RECALL) for each in spec.budgets)


def _class_name(transformers: Any, settings: dict[str, Any], spec: JobSpec, is_embedder: bool) -> tuple[str, bool]:
    """Within transformers, and whether its states are to be pooled."""
    tables = require("transformers.models.auto.modeling_auto", "hf", "A Hugging Face model")
    model_type, saved_as = str(settings.get("model_type")), [str(name) for name in settings.get("architectures") or []]
    known = {kind: getattr(tables, table).get(model_type) for kind, table in _AUTO_CLASSES.items()}
    if not any(known.values()):
        raise SpecError(
            f"'{spec.model}' is of the type '{model_type}', which transformers does not know, and its own code "
            "is never run. Update transformers, or build it in your own FILE.py:callable.",
            field="model",
        )
    classes = {kind: {each} if isinstance(each, str) else set(each or ()) for kind, each in known.items()}
    saved_kind = next((kind for kind in classes if classes[kind] & set(saved_as)), None)
    own_class = next((name for name in saved_as if _is_model_class(transformers, name)), None)
    is_pretrained_only = bool(spec.budget) and any(name.endswith(("MaskedLM", "PreTraining")) for name in saved_as)
    if is_embedder or wants_embeddings(
        spec, (saved_kind == _BACKBONE or is_pretrained_only) and has_one_encoder(settings)
    ):
        return own_class if own_class and own_class.endswith("EncoderModel") else _BACKBONE, True
    if saved_kind and (saved_kind != _BACKBONE or not spec.task):
        if saved_kind != _BACKBONE or not spec.labelled_budgets:
            return saved_kind, False
    elif own_class and (spec.task == "outputs" or not (spec.task or spec.labelled_budgets)):
        return own_class, False
    elif spec.task and known[kind := _BY_TASK.get(spec.task, "AutoModelForSequenceClassification")]:
        return kind, False  # The config names no class that fits, so the user's word decides.
    raise SpecError(
        f"'{spec.model}' is a {listing(saved_as) or model_type}, whose outputs no labels score. Give a budget "
        "such as output-error:5%, or task: embedding with cosine:0.02abs. If it has a trained head, name its task.",
        field="model",
    )


def _is_model_class(transformers: Any, name: str) -> bool:
    found = getattr(transformers, name, None) if name.isidentifier() else None
    return isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
