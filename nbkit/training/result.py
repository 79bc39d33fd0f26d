"""Writing what a run is for: a standard PEFT adapter, or a whole model, with its tokenizer."""

from typing import Any

import torch

from nbkit.model.adapters import trainable
from nbkit.store import checkpoints, trust
from nbkit.system.files import copy_files, read_json, write_json
from nbkit.system.inventories import replacing
from nbkit.training.session import Session


def save_result(session: Session, model: Any, weights: dict[str, torch.Tensor] | None = None) -> None:
    """On rank 0. `weights` stands in for the model's own where those are sharded."""
    session.reporter.phase("saving")
    if not session.leader:
        return
    folder, lora = session.folder, bool(session.config.lora_r)
    parameters = set(weights.values()) if weights else trainable(model).values() if lora else model.parameters()
    checkpoints.make_room(folder, 4 * sum(parameter.numel() for parameter in parameters))
    with replacing(folder.result(), folder.owner, lambda text: session.reporter.note(text, "warning")) as draft:
        if lora:
            whole = session.saves_embeddings
            model.save_pretrained(draft, state_dict=weights, selected_adapters=["default"], save_embedding_layers=whole)
            (draft / "README.md").unlink(missing_ok=True)  # PEFT's is an empty form
            # The base was loaded from a cache folder that means nothing on another machine.
            named = {"base_model_name_or_path": session.files.name, "revision": session.files.revision}
            write_json(draft / "adapter_config.json", read_json(draft / "adapter_config.json") | named)
        else:
            model.save_pretrained(draft, state_dict=weights)
        copy_files((folder.data / "tokenizer").iterdir(), draft)
        model.generation_config.to_json_file(draft / "generation_config.json")
        stops = {"eos_token_id": read_json(folder.data / "stop_ids.json")}
        write_json(draft / "generation_config.json", read_json(draft / "generation_config.json") | stops)
    trust.vouch_for(folder)  # the result may bring the model's code
