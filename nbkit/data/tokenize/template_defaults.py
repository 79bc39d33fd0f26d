"""Writing a run's settings into its chat template, so that whoever loads the saved tokenizer renders what training saw.

Training, evaluation and generation therefore pass nothing to the template. A caller's own values still win.
"""

import json
from collections.abc import Mapping
from typing import Any

from nbkit.data.tokenize.chat import Chat
from nbkit.errors import field_error

_RESERVED = ("messages", "add_generation_prompt")
_FOLD_SYSTEM = (
    "{% if messages | length > 1 and messages[0]['role'] == 'system' %}"
    "{% set head, text = messages[0]['content'], messages[1]['content'] %}"
    "{% set joined = head + ('\\n\\n' if text is string else [{'type': 'text', 'text': '\\n\\n'}]) + text %}"
    "{% set messages = [{'role': messages[1]['role'], 'content': joined}] + messages[2:] %}{% endif %}"
)


def set_switches(chat: Chat, switches: Mapping[str, Any]) -> None:
    for name, value in json.loads(json.dumps(switches, default=str)).items():
        if not (name.isidentifier() and name.isascii()) or name in _RESERVED:
            raise field_error("chat_template_kwargs", f"cannot set `{name:.60}`. Name a variable of the template.")
        if name not in chat.tokenizer.chat_template:
            chat.warnings.append(f"The chat template has no switch `{name}`, so setting it changes nothing.")
            continue
        chat.switches[name] = value
        _prepend(chat, f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}")


def set_system_prompt(chat: Chat, text: str) -> None:
    if not chat.takes_system:
        _prepend(chat, _FOLD_SYSTEM)
        chat.takes_system = True
        chat.warnings.append("The chat template takes no system message, so each one joins the user's first.")
    turn = {"role": "system", "content": [{"type": "text", "text": text}] if chat.wants_blocks else text}
    _prepend(
        chat,
        "{% if messages[0]['role'] not in ('system', 'developer') %}"
        f"{{% set messages = [{turn!r}] + messages %}}{{% endif %}}",
    )


def _prepend(chat: Chat, statement: str) -> None:
    """Python's literals are Jinja's too. The line break after a statement is not rendered."""
    chat.tokenizer.chat_template = f"{statement}\n{chat.tokenizer.chat_template}"
