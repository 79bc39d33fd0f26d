"""Loading a model so that each rank only ever keeps its own part."""

from typing import Any

from nbkit.config import Config
from nbkit.models import ModelFiles
from nbkit.planning.settings import Settings
from nbkit.training import collectives
from nbkit.training.sharding.fsdp import Fsdp
from nbkit.training.sharding.refusals import check_shardable
from nbkit.training.sharding.shards import Shards
from nbkit.training.sharding.skeleton import Skeleton
from nbkit.training.sharding.zero3 import Zero3


def load_sharded(config: Config, settings: Settings, files: ModelFiles, arguments: Any) -> Shards:
    """The trainable model, as `.model`, with its optimiser. `arguments` are the run's TrainingArguments."""
    check_shardable(config, settings, files)
    skeleton = Skeleton(config, settings, files, collectives.device())
    if settings.strategy == "zero3":
        return Zero3(skeleton, arguments, settings.precision)
    return Fsdp(skeleton, arguments, settings.precision, lora=bool(config.lora_r))
