"""`run.generate()`: what the model answers before and after training."""

from typing import Any

from nbkit.runs.asking import Asking, Generation
from nbkit.runs.folder import RunFolder
from nbkit.ui.draw.answers import answers_page, answers_text
from nbkit.ui.status import wait_for


class Generations(list[Generation]):
    """A list, in the order of the prompts, that shows its answers side by side."""

    def __repr__(self) -> str:
        return answers_text(self)

    def _repr_html_(self) -> str:
        return answers_page(self)


def generate(folder: RunFolder, prompts: Any, max_new_tokens: int, temperature: float, seed: int) -> Generations:
    asking = Asking(folder, prompts, max_new_tokens, temperature, seed)
    wait_for(asking.task, "Generating")
    return Generations(asking.answers())
