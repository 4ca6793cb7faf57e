"""Find a chat template, and render it as transformers does."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from jinja2.runtime import Context

from aligner_data.encoding.templates.sandbox import Sandbox, has_generation_markers
from aligner_data.encoding.tokenizers.loading import chatml_template
from aligner_data.errors import BadRow, ConfigError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_BUILTIN_SIZE = 259  # the bytes, and three special tokens


class TemplateChoice:
    """The template texts and the variables that the configuration selects. Nothing is compiled."""

    def __init__(self, tokenizer: Any, chat_template: str | None, kwargs: Mapping[str, Any] | None) -> None:
        chosen = getattr(tokenizer, "chat_template", None) if chat_template is None else _read(chat_template)
        named = chosen if isinstance(chosen, dict) else {"default": chosen}
        self.text: str | None = named.get("default") or None
        self.text_for_tools: str | None = named.get("tool_use") or self.text

        arguments = _plain(kwargs or {})
        for name in OWN_VARIABLES:
            if name in arguments:
                raise ConfigError(f"data.chat_template_kwargs.{name} is set for each row, from its data. Remove it.")
        # Only the tokens that a template names, so that giving a tokenizer a pad token changes no digest.
        texts = f"{self.text}{self.text_for_tools}"
        tokens = {name: _plain(token) for name, token in tokenizer.special_tokens_map.items() if name in texts}
        self.variables: dict[str, Any] = tokens | arguments
        content = json.dumps([self.text, self.text_for_tools, sorted(self.variables.items())])
        self.digest = hashlib.sha256(content.encode()).hexdigest()
        # The builtin tokenizer has a template so that anything can be tried on it, but belongs to no chat model.
        self.is_builtin = chat_template is None and self.text == chatml_template() and len(tokenizer) == _BUILTIN_SIZE


def _read(chat_template: str) -> str:
    if chat_template == "chatml":
        return chatml_template()
    if "{{" in chat_template or "{%" in chat_template:
        return chat_template
    try:
        text = Path(chat_template).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(
            f"data.chat_template={chat_template} cannot be read: {cause}. Use the path of a Jinja file, or chatml."
        ) from error
    if "{{" not in text:
        raise ConfigError(
            f"data.chat_template={chat_template} prints no message. Use a Jinja chat template, or chatml."
        )
    return text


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


class ChatTemplate:
    """One compiled template with its variables."""

    def __init__(self, text: str, variables: dict[str, Any]) -> None:
        sandbox = Sandbox()
        try:
            tree = sandbox.checked_tree(text)
            self.has_markers = has_generation_markers(tree)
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
            # `Template.render` would copy the variables twice and list the globals, for each row.
            context = Context(self._template.environment, variables, None, self._template.blocks)
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(f"The chat template refuses this conversation: {str(error).rstrip('.')}.") from error
