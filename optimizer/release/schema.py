"""The manifest's JSON Schema. Later releases may add keys under one schema version, and never take any away."""

from __future__ import annotations

from typing import Any

from optimizer.release.manifest import SCHEMA_VERSION

Schema = dict[str, Any]


def _of(*types: str, about: str | None = None) -> Schema:
    return {"type": types[0] if len(types) == 1 else list(types)} | ({"description": about} if about else {})


def _record(required: Schema, optional: Schema | None = None) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _map(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def _named(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _definitions() -> Schema:
    text, number, digest, block = _of("string"), _of("number", "null"), _named("digest"), _of("object")
    status, path = (
        {"enum": ["validated", "unvalidated", "failed"]},
        _of("string", "null", about="Relative to the folder."),
    )
    interval = _list(number) | {"minItems": 2, "maxItems": 2, "description": "An unbounded end is null."}
    tensor = _record({"name": text, "dtype": text, "shape": _list(_of("integer", "string")) | _of("array", "null")})
    gate = _record(
        {
            "name": text,
            "step": text,
            "value": number,
            "bound": {"enum": ["min", "max"]},
            "threshold": number,
            "passed": _of("boolean"),
        },
        {"message": text, "interval": interval, "confidence": number, "judged_on": {"enum": ["value", "bound"]}}
        | {"samples": _of("integer"), "reference": number, "drop": number, "drop_interval": interval, "slice": text},
    )
    layer = _record({"name": text, "op": text, "share": number, "asked": text, "built": text}, {"reason": text})
    engine = {"id": text, "target": text, "backend": text, "status": status, "path": path, "sha256": digest}
    engine |= {"bytes": _of("integer"), "inputs": _list(tensor), "outputs": _list(tensor), "profiles": _list(block)}
    engine |= {"device": text, "runtime": text, "settings": block, "precision": _map(number), "layers": _list(layer)}
    engine |= {"gates": _list(gate), "caveats": _list(text)}
    measured = {"files": _map(digest), "samples": path, "metrics": _map(number), "changed": _list(block)}
    measured |= {
        "benchmark": block,
        "baseline": block,
        "selection": text,
        "deferred": _list(block),
        "validated_on": block,
    }
    step = {"id": text, "pass": text, "status": {"enum": ["ran", "cached", "failed", "skipped"]}, "seconds": number}
    step |= {"key": {"anyOf": [digest, _of("null")]}, "needs": _list(text), "options": block, "inputs": _map(digest)}
    step |= {
        "outputs": _map(digest),
        "tools": _map(_of("string", "null")),
        "device": _of("string", "null"),
        "notes": block,
    }
    return {
        "digest": {"type": "string", "pattern": "^[0-9a-f]{64}$", "description": "SHA-256."},
        "status": status,
        "engine": _record(engine, measured),
        "step": _record(step, {"passed": _of("boolean"), "reason": text, "error": text}),
    }


def json_schema() -> Schema:
    text, digest, block = _of("string"), _named("digest"), _of("object")
    maybe = {"anyOf": [digest, _of("null")]}
    environment = {
        "python": text,
        "platform": text,
        "packages": block,
        "device": block,
        "driver": _of("object", "null"),
    }
    top = {
        "schema_version": {"const": SCHEMA_VERSION},
        "status": _named("status"),
        "created": text | {"format": "date-time"},
        "recipe": _record({"name": text, "version": _of("integer"), "sha256": digest}),
        "source": _record({"model": text, "sha256": maybe}, {"revision": text, "relative_error": _of("number")}),
        "targets": _list(_record({"name": text, "backend": text}, {"reason": text})),
        "data": _map(_record({"sha256": maybe, "random": _of("boolean"), "options": block})),
        "environment": _record(environment | {"git_commit": _of("string", "null")}),
        "steps": _list(_named("step")),
        "engines": _list(_named("engine")),
        "rejected": _list(_named("engine")) | {"description": "The engines that `select` passed over."},
        "packages": _list(_record({"id": text, "engine": text, "format": text, "path": text})),
        "warnings": _list(text),
        "errors": _list(text),
        "files": _map(digest) | {"description": "Every file of the folder but the manifest and its signature."},
    }
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "optimize manifest"}
    return head | _record(top) | {"$defs": _definitions()}
