"""/docs: the OpenAPI document as a page. It is rendered here, so it needs no script and no other site."""

import json
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

Schema = dict[str, Any]
_LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def reference_page(document: Schema) -> str:
    """`document` is what /openapi.json answers."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"type_of": _type_of, "with_code": _with_code}
    operations = [
        {"method": method.upper(), "path": path, **operation}
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    return environment.get_template("reference.html").render(
        version=document["info"]["version"], operations=operations, schemas=document["components"]["schemas"]
    )


def _type_of(schema: Schema) -> Markup:
    """A JSON schema in a few words, with links to the objects that it names."""
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return Markup(" or ").join(_type_of(each) for each in schema["anyOf"])
    if "enum" in schema or "const" in schema:
        return escape(" or ".join(json.dumps(each) for each in schema.get("enum") or [schema["const"]]))
    if schema.get("items"):
        return Markup("list of {}").format(_type_of(schema["items"]))
    if schema.get("format") == "binary":
        return Markup("bytes")
    limits = [f"{sign} {schema[name]:g}" for name, sign in _LIMITS.items() if name in schema]
    return escape(f"{schema.get('type', 'any')} {', '.join(limits)}".strip())


def _with_code(text: str) -> Markup:
    """What stands between backticks becomes code."""
    parts = text.split("`")
    return Markup("").join(Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts))
