"""Everything that a run needs from its data, written once, before the ranks start."""

from array import array
from collections.abc import Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.config import Config, method_of
from nbkit.data.example import Tokens
from nbkit.data.formats.messages import written_out
from nbkit.data.formats.reader import ExampleReader
from nbkit.data.length_figures import describe_lengths, describe_limits, length_bias
from nbkit.data.report import DataReport, Span, describe_drops
from nbkit.data.tokenize.holdout import held_out
from nbkit.data.tokenize.prepared import examples_in
from nbkit.errors import DataError
from nbkit.system.files import write_json

if TYPE_CHECKING:
    from nbkit.data.tokenize.templates import Chat


def prepare_data(config: Config, tokenizer_dir: Path, model_dir: Path, context: int | None, into: Path) -> DataReport:
    """Write train/, eval/, tokenizer/, stop_ids.json and report.json. This loads torch, so call it in a helper."""
    import datasets

    from nbkit.data.tokenize.encoder import CUT
    from nbkit.data.tokenize.templates import load_chat
    from nbkit.data.tokenize.token_cache import tokenized

    reader = ExampleReader(config.data, config.split, config.columns, config.max_samples, method_of(config).takes)
    chat = load_chat(config, Path(tokenizer_dir), Path(model_dir))
    limit = min(filter(None, (config.max_length, context)), default=None)
    warnings = list(chat.warnings)
    if config.max_length and limit != config.max_length:
        warnings.append(f"`max_length` is beyond the model's context, so the limit is {limit:,} tokens.")
    try:
        chat.tokenizer.save_pretrained(into / "tokenizer")
        tokens = tokenized(reader, chat, into / "tokenizer", limit, config.overlong == "cut")
        dropped = reader.row_log.drops() + tokens.row_log.drops()
        if not len(tokens.prompt_keys):
            advice = " ".join(tokens.row_log.notes) or 'Check the answers, raise `max_length`, or set overlong="cut".'
            raise DataError(f"Every row of {reader.name} was dropped: {describe_drops(dropped)}. {advice}")
        held = held_out(tokens.prompt_keys, config.eval_fraction, config.seed)
        table = datasets.Dataset.from_file(str(tokens.table))
        datasets.disable_progress_bars()
        for name, mask in (("train", ~held), ("eval", held)):
            if mask.any():
                table.select(np.flatnonzero(mask), keep_in_memory=True).save_to_disk(str(into / name))
        write_json(into / "stop_ids.json", chat.stop_ids)
    except OSError as error:
        raise DataError(f"Cannot write the tokens ({error}). Free some disk, or point NBKIT_CACHE elsewhere.") from None
    if config.eval_fraction and not held.any():
        warnings.append("There are too few different prompts to hold any out, so there is no evaluation.")
    (sample,) = examples_in(table[[int(held.argmin())]])
    report = DataReport(
        source=reader.name,
        layout=reader.layout.name,
        unit="tokens",
        train_count=int((~held).sum()),
        eval_count=int(held.sum()),
        dropped=dropped,
        max_length=limit,
        cut_count=tokens.row_log.totals.get(CUT, 0),
        limits=describe_limits(tokens.lengths, limit),
        sample_row=sample.row,
        sample=_as_the_model_sees(sample, chat),
        warnings=reader.row_log.warnings() + warnings + tokens.row_log.warnings() + length_bias(tokens.lengths),
        **describe_lengths(tokens.lengths),
    )
    report.save(into / "report.json")
    return report


def _as_the_model_sees(ids: Tokens, chat: "Chat") -> dict[str, list[Span]]:
    def spans(whole: list[int]) -> list[Span]:
        edges = pairwise((0, *chain(*ids.earlier), len(ids.prompt), len(whole)))
        return [Span(stretch(whole, start, end), at % 2 == 1) for at, (start, end) in enumerate(edges)]

    def stretch(whole: list[int], start: int, end: int) -> str:
        before, text = chat.decode(whole[:start]), chat.decode(whole[:end])  # alone, it can lose its leading space
        return text.removeprefix(before) if text.startswith(before) else chat.decode(whole[start:end])

    return {side: spans(ids.prompt + answer) for side, answer in ids.sides.items()}


def report_without_model(
    source: Any, split: str | None, columns: Mapping[str, Any] | None, max_samples: int | None = None
) -> DataReport:
    """The report with lengths in characters. It needs no tokenizer, and holds none of the text."""
    reader = ExampleReader(source, split, columns, max_samples, None)
    numbers, first = array("q"), None
    for example in reader:
        first = first or example
        numbers.extend((example.row, *(sum(len(turn["content"]) for turn in turns) for turns in example.columns)))
    assert first is not None  # the reader refuses a source without pairs
    lengths = np.frombuffer(numbers, dtype=np.int64).reshape(-1, 4)
    return DataReport(
        source=reader.name,
        layout=reader.layout.name,
        unit="characters",
        train_count=len(lengths),
        eval_count=0,
        dropped=reader.row_log.drops(),
        sample_row=first.row,
        sample={
            side: [Span(written_out(first.prompt) + "\n", False), Span(written_out(answer), True)]
            for side, answer in first.sides.items()
        },
        warnings=reader.row_log.warnings() + length_bias(lengths),
        **describe_lengths(lengths),
    )
