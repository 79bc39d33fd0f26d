"""Write docs/config.md from Config: python scripts/config_reference.py"""

import itertools
import typing
from pathlib import Path

from nbkit.config import Config, section_of
from nbkit.methods import methods_using

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
INTRODUCTION = """\
# Settings

Each setting is a keyword of `nbkit.train` and `nbkit.Config`, a line of a YAML file, a field of the form and a flag
(`--batch-size 16`). This page is written by `scripts/config_reference.py`.

```python
config = nbkit.Config(model="Qwen/Qwen2.5-0.5B-Instruct", data="pairs.jsonl", method="dpo")
config.save("run.yaml")  # every field, and a format version
nbkit.train(nbkit.Config.load("run.yaml"), beta=0.05)
```

A setting that the method would ignore is an error. [Training](training.md#defaults) gives the values behind `auto`.
"""


def choices(annotation: typing.Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def row(name: str) -> str:
    field = Config.model_fields[name]
    default = "required" if field.is_required() else f"`{field.default!r}`"
    words = [field.description]
    if len(options := choices(field.annotation)) > 1:
        words.append(f"Choices: {', '.join(f'`{option}`' for option in options)}.")
    if methods := methods_using(name):
        words.append(f"For {', '.join(methods)}.")
    return f"| `{name}` | {default} | {' '.join(words)} |"


def page() -> str:
    lines = [INTRODUCTION]
    for section, names in itertools.groupby(Config.model_fields, section_of):
        lines += [f"## {section}\n", "| Setting | Default | Meaning |", "|---|---|---|", *map(row, names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
