"""From a list of messages to the text that a chat model reads, through its template."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from optimizer.runtime import InputError, suggest
from optimizer.runtime.packages import require

PACKAGE = "jinja2"
_KEYS = {"messages", "tools"}
# Follows an answer that is to be continued, to show where the template puts its end.
_END = "\N{OBJECT REPLACEMENT CHARACTER}END\N{OBJECT REPLACEMENT CHARACTER} "


def messages_of(chat: Any) -> list[dict[str, Any]]:
    messages = chat.get("messages") if isinstance(chat, Mapping) else chat
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            'a chat is a list of messages. For one, write [{"role": "user", "content": "..."}] as the item.'
        )
    for number, message in enumerate(messages):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            raise InputError(f"message {number} needs a `role` and a `content`, as texts.")
    return list(map(dict, messages))


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _to_json(value: Any, *, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def compile_template(source: str) -> Any:
    """Return the template in Jinja's sandbox, with the settings and the names that Transformers gives it."""
    require([PACKAGE], "a chat")
    from jinja2 import TemplateSyntaxError, ext, nodes, sandbox

    class GenerationTag(ext.Extension):
        """Marks the assistant's words for training, and changes no text."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().astimezone().strftime(form)}
    try:
        return environment.from_string(source, names)
    except TemplateSyntaxError as error:
        raise InputError(f"line {error.lineno} of the chat template: {error}. Correct `chat_template`.") from error


def render(chat: Any, source: str | None, special_tokens: Mapping[str, str]) -> str:
    """Return the prompt for the assistant's answer. If the last message is the assistant's, that is continued."""
    *earlier, last = messages_of(chat)
    if unknown := sorted(chat.keys() - _KEYS if isinstance(chat, Mapping) else ()):
        raise InputError(f"a chat has no key `{unknown[0]}`. {suggest(unknown[0], _KEYS)}")
    if not source:
        raise InputError(
            "this is a chat, and the release has no chat template. Give a text, or build from a model that has one, "
            "or with `chat_template` in its data set."
        )
    template = compile_template(source)
    if continues := last["role"] == "assistant" and isinstance(last.get("content"), str):
        last["content"] += _END
    given = {"tools": chat.get("tools") if isinstance(chat, Mapping) else None, "documents": None}
    try:
        text = str(
            template.render(special_tokens, messages=[*earlier, last], add_generation_prompt=not continues, **given)
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the chat template fails on these messages ({type(error).__name__}: {error}).") from error
    if not continues:
        return text
    start, found, rest = text.rpartition(_END.strip())
    if not found:
        raise InputError("the chat template leaves out the last message, so it cannot be continued. Remove it.")
    # A template that trims a message would have trimmed the answer's own end.
    return start if rest.startswith(" ") else start.rstrip()
