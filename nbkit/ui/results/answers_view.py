"""The base and the tuned model's answers, side by side."""

import textwrap
from collections.abc import Sequence

from nbkit.data.formats.messages import as_text, written_out
from nbkit.data.images.marks import with_placeholders
from nbkit.formatting import counted
from nbkit.inference.generation import Answer, Generation
from nbkit.system.secrets import plain
from nbkit.ui.draw.markup import block, muted, text
from nbkit.ui.draw.result_page import page, reply, said


class Generations(list[Generation]):
    """A list, in the order of the prompts, that shows its answers side by side."""

    def __repr__(self) -> str:
        return answers_text(self)

    def _repr_html_(self) -> str:
        return page(answers_html(self))


def answers_html(generations: Sequence[Generation], with_prompts: bool = True) -> str:
    exchanges = []
    for one in generations:
        replies = (reply(name, _aside(answer), answer.text) for name, answer in _sides(one))
        exchanges.append(block("exchange", said(_prompt(one)) * with_prompts, block("pair", *replies)))
    return "".join(exchanges)


def answers_text(generations: Sequence[Generation]) -> str:
    exchanges = []
    for one in generations:
        parts = [f"{name} ({_ending(answer)}):\n{textwrap.indent(answer.text, '  ')}" for name, answer in _sides(one)]
        exchanges.append("\n".join([textwrap.indent(_prompt(one), "> "), *parts]))
    return plain("\n\n".join(exchanges))


def _sides(one: Generation) -> tuple[tuple[str, Answer], ...]:
    return ("Base", one.base), ("Tuned", one.tuned)


def _prompt(one: Generation) -> str:
    turns = [{**turn, "content": with_placeholders(as_text(turn["content"]))} for turn in one.prompt]
    return turns[0]["content"] if len(turns) == 1 else written_out(turns)


def _ending(answer: Answer) -> str:
    return f"{counted(answer.tokens, 'token')}, {'stopped' if answer.stopped else 'did not stop'}"


def _aside(answer: Answer) -> str:
    return muted(_ending(answer)) if answer.stopped else f'<span class="nbk-cut">{text(_ending(answer))}</span>'
