"""A stand-in for the NVIDIA driver with two T4s, put in at pynvml's functions.

driver = fake_nvml.install(monkeypatch)
driver.cards[1].used = 14 * GIB
driver.cards[0].failing = {"nvmlDeviceGetTemperature"}
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

MIB, GIB = 2**20, 2**30
UUIDS = ("GPU-a1f0c3d2-0000-4000-8000-000000000000", "GPU-b27e9a41-1111-4111-8111-111111111111")


@dataclass
class Card:
    uuid: str
    name: str = "Tesla T4"
    capability: tuple[int, int] = (7, 5)
    total: int = 15360 * MIB
    used: int = 448 * MIB  # what the driver keeps for itself
    utilization: int = 0
    temperature: int = 40
    failing: set[str] = field(default_factory=set)  # names of the queries that raise


_QUERIES = {
    "nvmlDeviceGetUUID": lambda card: card.uuid,
    "nvmlDeviceGetName": lambda card: card.name,
    "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
    "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(
        total=card.total, used=card.used, free=card.total - card.used
    ),
    "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.utilization, memory=0),
    "nvmlDeviceGetTemperature": lambda card: card.temperature,
}


class FakeDriver:
    def __init__(self, cards):
        self.cards = cards
        self.loaded = True
        self.connections = 0  # NVML counts them too

    def init(self):
        if not self.loaded:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        self.connections += 1

    def shutdown(self):
        self._check()
        self.connections -= 1

    def count(self):
        self._check()
        return len(self.cards)

    def handle(self, index):
        return self.query("nvmlDeviceGetHandleByIndex", lambda card: card)(self.cards[index])

    def query(self, name, answer):
        def ask(card, *_):
            self._check()
            if name in card.failing:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            return answer(card)

        return ask

    def _check(self):
        if not self.connections:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)


def install(monkeypatch, cards=None):
    """Replace the driver for one test, with two idle T4s unless `cards` says otherwise."""
    driver = FakeDriver([Card(uuid) for uuid in UUIDS] if cards is None else cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", driver.init)
    monkeypatch.setattr(pynvml, "nvmlShutdown", driver.shutdown)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", driver.count)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", driver.handle)
    for name, answer in _QUERIES.items():
        monkeypatch.setattr(pynvml, name, driver.query(name, answer))
    return driver
