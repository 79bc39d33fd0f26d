"""Everything that a run needs from its data, written once, before the ranks start."""

from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nbkit.config import Config
from nbkit.data.holdout import held_out
from nbkit.data.lengths import describe_lengths, describe_limits, length_bias
from nbkit.data.messages import written_out
from nbkit.data.reader import PairReader
from nbkit.data.report import DataReport, Span, describe_drops
from nbkit.errors import DataError
from nbkit.files import write_json

if TYPE_CHECKING:
    import datasets

    from nbkit.data.templates import Chat


def prepare_data(config: Config, tokenizer_dir: Path, model_dir: Path, context: int | None, into: Path) -> DataReport:
    """Write train/, eval/, tokenizer/, stop_ids.json and report.json. This loads torch, so call it in a helper."""
    import datasets

    from nbkit.data.templates import load_chat
    from nbkit.data.token_cache import tokenized
    from nbkit.data.tokens import CUT

    reader = PairReader(config.data, config.split, config.columns, config.max_samples, config.method)
    chat = load_chat(config, Path(tokenizer_dir), Path(model_dir))
    limit = min(filter(None, (config.max_length, context)), default=None)
    warnings = list(chat.warnings)
    if config.max_length and limit != config.max_length:
        warnings.append(f"`max_length` is beyond the model's context, so the limit is {limit:,} tokens.")
    try:
        chat.tokenizer.save_pretrained(into / "tokenizer")
        tokens = tokenized(reader, chat, into / "tokenizer", limit, config.overlong == "cut")
        dropped = reader.ledger.drops() + tokens.ledger.drops()
        if not len(tokens.prompt_keys):
            advice = " ".join(tokens.ledger.notes) or 'Check the answers, raise `max_length`, or set overlong="cut".'
            raise DataError(f"Every row of {reader.name} was dropped: {describe_drops(dropped)}. {advice}")
        held = held_out(tokens.prompt_keys, config.eval_fraction, config.seed)
        table = datasets.Dataset.from_file(str(tokens.table))
        _save(table, ~held, into / "train")
        _save(table, held, into / "eval")
        write_json(into / "stop_ids.json", chat.stop_ids)
    except OSError as error:
        raise DataError(f"Cannot write the tokens ({error}). Free some disk, or point NBKIT_CACHE elsewhere.") from None
    if config.eval_fraction and not held.any():
        warnings.append("There are too few different prompts to hold any out, so there is no evaluation.")
    sample = table[int(held.argmin())]
    report = DataReport(
        source=reader.name,
        layout=reader.layout.name,
        unit="tokens",
        train_count=int((~held).sum()),
        eval_count=int(held.sum()),
        dropped=dropped,
        max_length=limit,
        cut_count=tokens.ledger.totals.get(CUT, 0),
        limits=describe_limits(tokens.lengths, limit),
        sample_row=sample["row"],
        sample=_as_the_model_sees(sample, chat),
        warnings=reader.ledger.warnings() + warnings + tokens.ledger.warnings() + length_bias(tokens.lengths),
        **describe_lengths(tokens.lengths),
    )
    report.save(into / "report.json")
    return report


def _save(table: "datasets.Dataset", mask: np.ndarray, folder: Path) -> None:
    import datasets

    if not mask.any():
        return
    was_quiet = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        table.select(np.flatnonzero(mask), keep_in_memory=True).save_to_disk(str(folder))
    finally:
        if not was_quiet:
            datasets.enable_progress_bars()


def _as_the_model_sees(ids: Mapping[str, Any], chat: "Chat") -> dict[str, list[Span]]:
    prompt = chat.decode(ids["prompt_ids"])
    spans = {}
    for side in ("chosen", "rejected"):
        if answer := ids[f"{side}_ids"]:
            # Decoded alone, an answer can lose its leading space.
            whole = chat.decode(ids["prompt_ids"] + answer)
            text = whole.removeprefix(prompt) if whole.startswith(prompt) else chat.decode(answer)
            spans[side] = [Span(prompt, False), Span(text, True)]
    return spans


def load_split(into: Path, name: Literal["train", "eval"]) -> Any:
    """The tokenized pairs as a `datasets.Dataset`, or None if none were held out."""
    import datasets

    return datasets.load_from_disk(str(into / name)) if (into / name).is_dir() else None


def report_without_model(
    source: Any, split: str | None, columns: Mapping[str, Any] | None, max_samples: int | None = None
) -> DataReport:
    """The report with lengths in characters. It needs no tokenizer, and holds none of the text."""
    reader = PairReader(source, split, columns, max_samples, None)
    numbers, first = array("q"), None
    for pair in reader:
        first = first or pair
        numbers.extend((pair.row, *(sum(len(turn["content"]) for turn in turns) for turns in pair[1:])))
    assert first is not None  # the reader refuses a source without pairs
    lengths = np.frombuffer(numbers, dtype=np.int64).reshape(-1, 4)
    answers = {"chosen": first.chosen, "rejected": first.rejected}
    return DataReport(
        source=reader.name,
        layout=reader.layout.name,
        unit="characters",
        train_count=len(lengths),
        eval_count=0,
        dropped=reader.ledger.drops(),
        sample_row=first.row,
        sample={
            side: [Span(written_out(first.prompt) + "\n", False), Span(written_out(answer), True)]
            for side, answer in answers.items()
            if answer
        },
        warnings=reader.ledger.warnings() + length_bias(lengths),
        **describe_lengths(lengths),
    )
