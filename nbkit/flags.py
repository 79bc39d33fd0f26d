"""Config's fields as command-line flags."""

import argparse
import json
from typing import Any

from nbkit.config import Config, as_config, is_switch, section_of, takes_mapping


def add_config_flags(parser: argparse.ArgumentParser, names: list[str] | None = None) -> None:
    """A flag for each of `names`; by default for every field, beside an optional YAML file."""
    if names is None:
        parser.add_argument("config", nargs="?", help="a YAML config; flags override it")
    groups: dict[str, Any] = {}
    for name in names or Config.model_fields:
        field, section = Config.model_fields[name], section_of(name)
        groups[section] = groups.get(section) or parser.add_argument_group(section)
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": str(field.description).replace("%", "%%")}
        if is_switch(name):
            options["action"] = argparse.BooleanOptionalAction
        else:  # other values stay text for Config to convert, so that its errors are the only ones
            options |= {"type": _mapping, "metavar": "JSON"} if takes_mapping(name) else {"metavar": "X"}
        groups[section].add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), **options)


def given_fields(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in Config.model_fields}


def config_from(args: argparse.Namespace) -> Config:
    return as_config(args.config, **given_fields(args))


def _mapping(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f'should be JSON, such as \'{{"name": "value"}}\' ({error})') from None
