import torch

from nbkit.training.packed.offloading import Offloader


def test_pinned_blocks_are_given_back_when_their_size_changes(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append("wait"))
    monkeypatch.setattr(torch.accelerator, "empty_host_cache", lambda: calls.append("empty"))
    offloader = Offloader(5120, torch.device("cuda", 0))
    for positions in (11_000, 7000, 13_000):  # all take blocks of 128 MiB
        offloader.saving(positions)
    assert not calls
    offloader.saving(6000)
    assert calls == ["wait", "empty"]
