"""`trace`: runs `net.py:build` on every run, and gives `export` the digest of what it returned to be keyed by."""

from optimizer.api import Context, Pass
from optimizer.frameworks import ExportOptions
from passes.export import ExportFacts, request_for, source_uses


def run(options: ExportOptions, context: Context[ExportFacts]) -> None:
    from optimizer.frameworks import torch_code

    context.reusable = False
    digest, data_inputs = torch_code.trace(request_for(options, context.facts, context))
    context.describe("program", digest=digest, data_inputs=[tensor.to_json() for tensor in data_inputs])
    if digest is None:
        context.warnings.append(
            "tracing does not show all that the model computes, so it is exported on every run. "
            "To cache it, list all that it reads in `export: {files: [...], cache: true}`"
        )


PASS = Pass(
    ExportOptions, run, gives=("program",), prepare=source_uses, isolated=True, internal=True, unkeyed=("python",)
)
