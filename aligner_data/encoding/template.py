"""Find a chat template, and render it in Jinja's sandbox as transformers does."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from aligner_data.encoding.tokenizer import chatml_template
from aligner_data.errors import ConfigError
from aligner_data.records.example import BadRow

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

TODAY = datetime(2025, 1, 1)
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class TemplateChoice:
    """The template texts and the variables that the configuration selects. Nothing is compiled."""

    def __init__(self, tokenizer: Any, chat_template: str | None, kwargs: Mapping[str, Any] | None) -> None:
        chosen = getattr(tokenizer, "chat_template", None) if chat_template is None else _read(chat_template)
        named = chosen if isinstance(chosen, dict) else {"default": chosen}
        self.text: str | None = named.get("default") or None
        self.text_for_tools: str | None = named.get("tool_use") or self.text

        arguments = _plain(kwargs or {})
        for name in _OWN_VARIABLES:
            if name in arguments:
                raise ConfigError(f"data.chat_template_kwargs.{name} is set for each row, from its data. Remove it.")
        # Only the tokens that a template names, so that giving a tokenizer a pad token changes no digest.
        texts = f"{self.text}{self.text_for_tools}"
        tokens = {name: _plain(token) for name, token in tokenizer.special_tokens_map.items() if name in texts}
        self.variables: dict[str, Any] = tokens | arguments
        content = json.dumps([self.text, self.text_for_tools, sorted(self.variables.items())])
        self.digest = hashlib.sha256(content.encode()).hexdigest()


def _read(chat_template: str) -> str:
    if chat_template == "chatml":
        return chatml_template()
    if "{{" in chat_template or "{%" in chat_template:
        return chat_template
    try:
        return Path(chat_template).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(
            f"data.chat_template={chat_template} cannot be read: {cause}. Use the path of a Jinja file, or chatml."
        ) from error


def _plain(value: Any) -> Any:
    """`value` in JSON's types, which have no method that the sandbox would need to guard."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    raise ConfigError(
        f"data.chat_template_kwargs holds a {type(value).__name__}. Use strings, numbers, booleans, lists and mappings."
    )


class _GenerationMarkers(Extension):
    """`{% generation %}...{% endgeneration %}`, which prints its body between the two `generation_brackets`."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_bracket"), [], [], body).set_lineno(line)

    @jinja2.pass_context
    def _bracket(self, context: Context, caller: Callable[[], str]) -> str:
        return caller().join(context["generation_brackets"])


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    """One compiled template with its variables."""

    def __init__(self, text: str, variables: dict[str, Any]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarkers, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: TODAY.strftime(form)}
        try:
            tree = sandbox.parse(text)
            self.has_markers = any(node.name == "_bracket" for node in tree.find_all(nodes.ExtensionAttribute))
            self._template = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template cannot be parsed at its line {error.lineno}: {str(error.message).rstrip('.')}. "
                "Fix it, or set data.chat_template to another Jinja file or to chatml."
            ) from error
        self._variables = {**sandbox.globals, "documents": None, **variables}

    def render(
        self,
        messages: list[Message],
        tools: Tools = None,
        *,
        generation_prompt: bool = False,
        generation_brackets: tuple[str, str] = ("", ""),
    ) -> str:
        """The conversation as text. Raises `BadRow` if the template refuses it."""
        variables = {
            **self._variables,
            # Templates read reasoning under either name, and transformers supplies both.
            "messages": [
                {"thinking": message["reasoning_content"], **message} if "reasoning_content" in message else message
                for message in messages
            ],
            "tools": tools,
            "add_generation_prompt": generation_prompt,
            "generation_brackets": generation_brackets,
        }
        try:
            # A shared context takes the variables as they are. `Template.render` copies them twice for each row.
            return "".join(self._template.root_render_func(self._template.new_context(variables, shared=True)))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(f"The chat template refuses this conversation: {str(error).rstrip('.')}.") from error
