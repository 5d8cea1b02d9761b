"""OpenAI's route for transcriptions."""

import asyncio
from math import ceil

from starlette.responses import PlainTextResponse, Response

from optimizer.runtime.items import Item
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.speech.subtitles import subtitles
from optimizer.server.exchange import Exchange, json_response
from optimizer.server.fields import Fields, parse_json, refuse
from optimizer.server.protocols.forms import read_form
from optimizer.server.protocols.openai import use_model

_GRANULARITIES = "timestamp_granularities[]"


async def transcriptions(exchange: Exchange) -> Response:
    parts = await read_form(exchange, await exchange.body())
    if (_GRANULARITIES, "word") in parts:
        refuse("timestamp_granularities", "cannot be `word` here. Give `segment`.")
    given = {name: value for name, value in parts if value}
    if not isinstance(content := given.pop("file", None), bytes):
        refuse("file", "is missing, empty or no file. Send the recording's content: the server opens no path or URL.")
    if isinstance(temperature := given.get("temperature"), str):
        given["temperature"] = parse_json(temperature.encode())
    fields = Fields(given)
    model = use_model(exchange, fields, "speech-recognition")
    form = fields.choose("response_format", "json", "text", "srt", "vtt", "verbose_json")
    language, temperature = fields.take("language", str), fields.take("temperature", float, within=(0, 1))
    fields.choose(_GRANULARITIES, "segment")
    fields.choose("stream", "false")
    fields.finish()
    predictor = model.with_options(
        timestamps=form not in ("json", "text"), language=language, temperature=temperature or None
    )
    (result,) = (await exchange.run(predictor, [Item(content, "file")])).ordered
    if form in ("text", "srt", "vtt"):
        return PlainTextResponse(f"{result}\n" if form == "text" else subtitles(result["segments"], form))
    seconds = (await asyncio.to_thread(Recording, content, 16_000)).seconds
    usage = {"type": "duration", "seconds": ceil(seconds)}
    if form == "json":
        return json_response({"text": result, "usage": usage})
    segments = [{"id": number} | segment for number, segment in enumerate(result["segments"])]
    described = {"task": "transcribe", "language": language or "unknown", "duration": seconds}
    return json_response(described | {"text": result["text"], "segments": segments, "usage": usage})
