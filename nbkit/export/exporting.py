"""`run.export()`: a folder that other tools load, with the tokenizer, the template, the stop tokens and a card."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from nbkit.errors import ConfigError
from nbkit.export.card import model_card, public_name
from nbkit.export.llama_cpp import Conversion
from nbkit.export.target_folder import check_disk, drafted
from nbkit.jobs.tasks import Task, Wait, saved_result
from nbkit.model.identity import weight_files
from nbkit.model.locating import ModelFiles
from nbkit.store import trust
from nbkit.store.folder import RunFolder
from nbkit.system.files import cache_dir, copy_files, read_json, write_json
from nbkit.system.inventories import INVENTORY
from nbkit.system.links import belongs_to, entries_under

Format = Literal["merged", "adapter", "gguf"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

_FROM_BASE = ("*processor_config.json", "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*")
_VOCABULARIES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)  # transformers no longer saves them; llama.cpp reads them
_NOT_FROM_RESULT = ("*.safetensors", "*.safetensors.index.json", "adapter_config.json", INVENTORY)
_PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file")
_NOTABLE_ROUNDING = 0.5


class Options(NamedTuple):
    format: str
    base: str | os.PathLike[str] | None = None
    precision: str = "auto"
    quantization: str | None = None
    llama_cpp: str | os.PathLike[str] | None = None


def export(folder: RunFolder, path: str | os.PathLike[str], options: Options, wait: Wait) -> Path:
    result = check_options(folder, options)
    target = Path(path).expanduser().resolve()
    base = os.fspath(options.base) if options.base else None
    if any(target.is_relative_to(kept) for kept in (result, folder.checkpoints, folder.data, folder.start)):
        raise ConfigError(f"{target} lies in a part of the run that resuming replaces. Choose another folder.")
    if options.format == "gguf" and target.suffix.lower() == ".gguf":
        raise ConfigError(
            f"An export is a folder, for the GGUF file and its Modelfile. Name one: {target.with_suffix('')}."
        )
    with drafted(target) as draft:
        if options.format == "gguf":
            conversion = Conversion.prepare(options.quantization, options.llama_cpp)
            with tempfile.TemporaryDirectory(
                dir=cache_dir("merged")
            ) as merged:  # the working folder is small on Kaggle
                _write_merged(folder, result, Path(merged), base, options.precision, wait, quiet=True)
                task = Task("nbkit.export.gguf_worker:convert", folder, Path(merged), draft, conversion, items=0)
                for warning in wait(task, "Exporting").values()[0]:
                    warnings.warn(warning, stacklevel=3)
        elif options.format == "adapter":
            _write_adapter(result, draft, base)
        else:
            _write_merged(folder, result, draft, base, options.precision, wait)
        _drop_paths(draft)
        (draft / "README.md").write_text(model_card(folder, target.name, options.format, base), encoding="utf-8")
    return target


def check_options(folder: RunFolder, options: Options) -> Path:
    """Returns the run's result."""
    format, base, precision = options[:3]
    for name, value, kind in (("format", format, Format), ("precision", precision, Precision)):
        if value not in get_args(kind):
            raise ConfigError(f"`{name}` should be {' or '.join(get_args(kind))}, not {value!r}.")
    if format != "gguf" and (options.quantization or options.llama_cpp):
        raise ConfigError('`quantization` and `llama_cpp` are for format="gguf". Set that, or remove them.')
    result = saved_result(folder)
    if result == folder.model and (format == "adapter" or base):
        raise ConfigError('This run tuned every weight, so it has no adapter to merge. Use format="merged" alone.')
    if format == "adapter" and precision != "auto":
        raise ConfigError('An adapter is exported as it was trained, in fp32. Remove `precision`, or use "merged".')
    return result


def _drop_paths(draft: Path) -> None:
    for name in ("config.json", "tokenizer_config.json"):
        if (draft / name).is_file():
            write_json(draft / name, _without_paths(read_json(draft / name)))


def _write_adapter(result: Path, draft: Path, base: str | None) -> None:
    check_disk(draft, sum(file.stat().st_size for file in result.iterdir()))
    copy_files((file for file in result.iterdir() if file.name != INVENTORY), draft)
    if base:
        named = str(Path(base).resolve()) if Path(base).exists() else base
        name_base(draft, named)


def name_base(adapter: Path, base: str) -> None:
    config = adapter / "adapter_config.json"
    write_json(config, read_json(config) | {"base_model_name_or_path": base, "revision": None})


def hide_local_base(exported: Path) -> None:
    """An adapter finds a base in a folder by its path, which means nothing on another machine."""
    if (exported / "adapter_config.json").is_file():
        base = read_json(exported / "adapter_config.json")["base_model_name_or_path"]
        if public_name(base) != base:
            name_base(exported, public_name(base))
            warnings.warn(
                f"The adapter's base is a local folder, so the upload names it {public_name(base)}. If the Hub has it "
                "under another id, give that as `base=`.",
                stacklevel=4,
            )


def _write_merged(
    folder: RunFolder, result: Path, draft: Path, base: str | None, precision: str, wait: Wait, quiet: bool = False
) -> None:
    (merged,) = wait(Task("nbkit.export.merging:merge", folder, draft, base, precision, items=0), "Exporting").values()
    source = merged["source"]
    if extras := (source if result == folder.adapter else _untuned_model(folder)):
        copy_files(_extras(extras, follow_links=bool(base) or trust.is_own(folder)), draft)
    copy_files((file for file in result.iterdir() if not any(map(file.match, _NOT_FROM_RESULT))), draft)
    stops = read_json(result / "generation_config.json")["eos_token_id"]
    config = read_json(source / "config.json") | merged["config"]
    if "text_config" in config:
        config["text_config"] |= merged["config"]
    write_json(draft / "config.json", _updated(config, stops[0], merged["dtype"]))
    if precision == "auto" and merged["dtype"] and not quiet:
        print(f"The weights are in {merged['dtype']}, since the base's type would round away much of what was learnt.")
    if merged["rounding"] > _NOTABLE_ROUNDING:
        warnings.warn(
            f"The adapter changes the weights so little that rounding them to 16 bits adds an error of "
            f'{merged["rounding"]:.0%} of that change. For the exact model, export with precision="fp32".',
            stacklevel=4,
        )


def _untuned_model(folder: RunFolder) -> Path | None:
    """The path in base.json counts only if the weights that the run began with are there."""
    files = ModelFiles.load(folder.base_file)
    return files.model if weight_files(files.model) and not files.adapter and not files.changes(files.folders) else None


def _extras(base: Path, follow_links: bool) -> Iterator[Path]:
    for file in (file for pattern in (*_FROM_BASE, *_VOCABULARIES) for file in base.glob(pattern)):
        if follow_links or all(belongs_to(entry, base) for entry in entries_under(file)):
            yield file
        else:
            warnings.warn(
                f"{file} is a link that leads out of the model's folder, so it is not exported.", stacklevel=2
            )


def _updated(config: dict[str, Any], stop: int, dtype: str | None) -> dict[str, Any]:
    """Some runtimes read the stop token from here and not from the generation config."""
    updated = {name: _updated(part, stop, dtype) if name == "text_config" else part for name, part in config.items()}
    listed = config.get("eos_token_id")
    if listed is not None and stop not in (listed if isinstance(listed, list) else [listed]):
        updated["eos_token_id"] = [stop, *listed] if isinstance(listed, list) else stop
    if dtype:
        updated |= {name: dtype for name in ("dtype", "torch_dtype") if name == "dtype" or name in config}
    return updated


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_paths(part) for name, part in value.items() if name not in _PATH_KEYS}
