"""Find a chat template, and render it as transformers does."""

import copy
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

from aligner_data.encoding.templates import budget
from aligner_data.encoding.templates.sandbox import BRACKETS, Sandbox
from aligner_data.encoding.tokenizers.loading import chatml_template
from aligner_data.errors import BadRow, ConfigError, safe_cause

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_LOOP_OVER_CONTENT = re.compile(r"""\bfor\s+\w+\s+in\s+\(?(\w+\.content\b|\w+\[["']content["']\]|content\b)""")
_SHORT_CONVERSATION = 100  # messages; a template that cannot finish so few is at fault, not the row


class TemplateChoice:
    """The template texts and the variables that the configuration selects. Nothing is compiled."""

    def __init__(self, tokenizer: Any, chat_template: str | None, kwargs: Mapping[str, Any] | None) -> None:
        chosen = getattr(tokenizer, "chat_template", None) if chat_template is None else _read(chat_template)
        named = chosen if isinstance(chosen, dict) else {"default": chosen}
        self.text: str | None = named.get("default") or None
        self.text_for_tools: str | None = named.get("tool_use") or self.text

        self.arguments: dict[str, Any] = _plain(kwargs or {})
        for name in OWN_VARIABLES:
            if name in self.arguments:
                raise ConfigError(f"data.chat_template_kwargs.{name} is set for each row, from its data. Remove it.")
        # Only the tokens that a template names, so that giving a tokenizer a pad token changes no digest.
        texts = f"{self.text}{self.text_for_tools}"
        tokens = {name: _plain(token) for name, token in tokenizer.special_tokens_map.items() if name in texts}
        self.variables: dict[str, Any] = tokens | self.arguments
        content = json.dumps([self.text, self.text_for_tools, sorted(self.variables.items())])
        self.digest = hashlib.sha256(content.encode()).hexdigest()
        # The digest is a stored format, and covers a file as it was read, so the wrapper comes off afterwards.
        if chat_template is not None and chat_template != self.text and _JSON_OBJECT.match(self.text or ""):
            self.text = self.text_for_tools = _unwrapped(chat_template, str(self.text))

    @property
    def takes_parts(self) -> bool:
        """Whether the template loops over a message's content. A server then gives it parts, and does not join them."""
        return _LOOP_OVER_CONTENT.search(self.text or "") is not None

    def names(self, token: str) -> bool:
        """Whether a token stands in the template's text, or is the value of one of its variables."""
        return token in f"{self.text}{self.text_for_tools}" or token in self.variables.values()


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
        ) from safe_cause(error)
    if "{{" not in text:
        raise ConfigError(
            f"data.chat_template={chat_template} prints no message. Use a Jinja chat template, or chatml."
        )
    return text


def _unwrapped(path: str, text: str) -> str:
    """The template inside a file such as chat_template.json or tokenizer_config.json."""
    try:
        template = json.loads(text).get("chat_template")
    except ValueError:
        template = None
    if not isinstance(template, str) or "{{" not in template:
        raise ConfigError(
            f'data.chat_template={path} is not whole JSON, or has no "chat_template" that is one Jinja text. '
            "Use a model's chat_template.json, a Jinja file, or chatml."
        )
    return template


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
    """One compiled template. `names` are the variables that it reads, and `strings` the texts in it and in those."""

    sandbox_class: Any = Sandbox

    def __init__(self, text: str, variables: dict[str, Any]) -> None:
        self._template, self.names, written = _compile(self.sandbox_class, text)
        self.strings = {each for each in (*written, *map(variables.get, self.names)) if isinstance(each, str)}
        self.has_markers = BRACKETS[0] in self.names
        self.variables = {**self._template.environment.globals, "documents": None, **variables}
        self._gets_parts = False

    def with_variables(self, variables: dict[str, Any]) -> Self:
        """This template with further variables, which win over its own. Nothing is compiled again."""
        other = copy.copy(self)
        other.variables = self.variables | variables
        return other

    def with_parts(self) -> Self:
        """This template, which then gets each content as a list of parts."""
        other = copy.copy(self)
        other._gets_parts = True
        return other

    def as_given(self, messages: list[Message]) -> list[Message]:
        """The messages with each content in the form that this template takes."""
        return [each | {"content": _parts(each["content"])} for each in messages] if self._gets_parts else messages

    def render(
        self,
        messages: list[Message],
        tools: Tools = None,
        *,
        generation_prompt: bool = False,
        generation_brackets: tuple[str, str] = ("", ""),
    ) -> str:
        """The conversation as text. Raises `BadRow` if the template refuses it, `ConfigError` if it never ends."""
        messages = self.as_given(messages)
        variables = {
            **self.variables,
            # Templates read reasoning under either name, and transformers supplies both.
            "messages": [
                {"thinking": message["reasoning_content"], **message} if "reasoning_content" in message else message
                for message in messages
            ],
            "tools": tools,
            "add_generation_prompt": generation_prompt,
            BRACKETS[0]: generation_brackets[0],
            BRACKETS[1]: generation_brackets[1],
            budget.BUDGET: budget.new_budget(),
        }
        try:
            # `Template.render` would copy the variables twice and list the globals, for each row.
            context = Context(self._template.environment, variables, None, self._template.blocks)
            return "".join(self._template.root_render_func(context))
        except budget.OverBudgetError as limit:
            if isinstance(limit, budget.TooSlowError) or len(messages) <= _SHORT_CONVERSATION:
                raise ConfigError(
                    f"The chat template was stopped at the limit of {limit}, on a conversation of {len(messages):,} "
                    "message(s). Fix its loops, or set data.chat_template to another Jinja file or to chatml."
                ) from None
            raise BadRow(
                f"The chat template goes over the limit of {limit} on this conversation of {len(messages):,} "
                "messages. Divide the conversation into shorter ones, or set data.chat_template to chatml."
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(f"The chat template refuses this conversation: {str(error).rstrip('.')}.") from error


@lru_cache(maxsize=16)
def _compile(sandbox_class: type[Sandbox], text: str) -> tuple[jinja2.Template, set[str], list[Any]]:
    """The template, the names that it reads, and the constants in its source."""
    sandbox = sandbox_class()
    try:
        tree = sandbox.checked_tree(text)
        names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        constants = [node.value for node in tree.find_all(nodes.Const)]
        constants += [node.data for node in tree.find_all(nodes.TemplateData)]
        budget.add_budget(tree)
        tree.set_environment(sandbox)
        return sandbox.from_string(tree), names, constants
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template cannot be parsed at its line {error.lineno}: {str(error.message).rstrip('.')}. "
            "Fix it, or set data.chat_template to another Jinja file or to chatml."
        ) from error


def _parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
