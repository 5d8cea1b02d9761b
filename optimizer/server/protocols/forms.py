"""Bodies of `multipart/form-data`."""

from collections.abc import AsyncGenerator

from python_multipart.exceptions import FormParserError
from starlette.formparsers import MultiPartException, MultiPartParser

from optimizer.server.errors import HttpError
from optimizer.server.exchange import Exchange


def is_form(exchange: Exchange) -> bool:
    return exchange.request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_form(exchange: Exchange, body: bytes) -> list[tuple[str, str | bytes]]:
    """Return each part's name, with its text or its file's content. No file goes to disk."""

    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(exchange.request.headers, whole(), max_files=exchange.limits.items)
    parser.spool_max_size = len(body)
    try:
        parts = (await parser.parse()).multi_items()
    except (MultiPartException, FormParserError) as error:
        raise HttpError(400, f"the body is not multipart/form-data ({error}). Correct it.") from error
    return [(name, value if isinstance(value, str) else await value.read()) for name, value in parts]
