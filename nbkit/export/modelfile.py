"""Ollama's Modelfile. Its templates are Go's, so one is made of what the model's own writes between turns."""

import json
import re

from nbkit.data.formats.messages import message
from nbkit.data.tokenize.chat import ANSWER, ANSWERED, ASKED, QUESTION, SYSTEM, Chat

GGUF_FILE = "model.gguf"

_TEMPLATE = (
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}%(cue)s{{ else }}%(after_question)s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%(after_answer)s{{ end }}{{ end }}{{ end }}'
)


def modelfile(chat: Chat) -> str:
    literals = {name: f"{{{{ {_quoted(text)} }}}}" for name, text in template_parts(chat).items()}
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{_TEMPLATE % literals}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in chat.stops]
    return "\n".join([*lines, "PARAMETER repeat_penalty 1"]) + "\n"


def template_parts(chat: Chat) -> dict[str, str]:
    def between(*turns: dict[str, str]) -> list[str]:
        text = chat.attempt(list(turns), open_answer=True)
        bos = chat.tokenizer.bos_token
        if bos and chat.tokenizer.encode("a")[0] == chat.tokenizer.bos_token_id:  # llama.cpp then adds it itself
            text = text.removeprefix(bos)
        return re.split("|".join((SYSTEM, QUESTION, ANSWER)), text)

    opening, *_, cue = between(ASKED)
    turns, with_system = between(ASKED, ANSWERED, ASKED), between(message("system", SYSTEM), ASKED)
    # As in training, a template without system messages gets one at the head of the first question.
    before_system, after_system = with_system[:2] if len(with_system) == 3 else (opening, "\n\n")
    after_question, after_answer = turns[1:3] if len(turns) == 4 else (cue, chat.ending + opening)
    return {
        "opening": opening, "before_system": before_system, "after_system": after_system, "cue": cue,
        "after_question": after_question, "after_answer": after_answer,
    }  # fmt: skip


def _quoted(text: str) -> str:
    """JSON's strings are Go's too."""
    return json.dumps(text, ensure_ascii=False)
