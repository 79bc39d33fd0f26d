"""Finding llama.cpp's converter and quantiser, which a GGUF export runs."""

import hashlib
import io
import os
import shutil
import tarfile
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from nbkit.errors import ConfigError, RunError
from nbkit.system.files import cache_dir, staged
from nbkit.system.locks import locked

RELEASE = "b9222"
ARCHIVE = f"https://github.com/ggml-org/llama.cpp/archive/{RELEASE}.tar.gz"
SHA256 = "b49a83f3783d9386e01c182f31371ad12bf7320e62370885e14bdf863733683c"

_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_CONVERTED = ("q8_0", "f16", "bf16", "f32")
_QUANTIZED = (
    "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_xs", "iq4_nl", "q3_k_l",
    "q3_k_m", "q3_k_s", "q2_k",
)  # fmt: skip
_OWN_COPY = f"Or unpack {ARCHIVE} yourself, and name its folder with `llama_cpp=` or in NBKIT_LLAMA_CPP."


class Conversion(NamedTuple):
    quantization: str
    converter: Path
    quantizer: Path | None  # for the types that the converter cannot write

    @classmethod
    def prepare(cls, quantization: str | None, folder: str | os.PathLike[str] | None) -> "Conversion":
        """Before the merge, which takes minutes."""
        wanted = str(quantization or "q8_0").lower()
        if wanted not in _CONVERTED + _QUANTIZED:
            raise ConfigError(
                f"`quantization` should be one of {', '.join(_CONVERTED + _QUANTIZED)}, not {quantization!r}."
            )
        named = folder or os.environ.get("NBKIT_LLAMA_CPP")
        home = Path(named).expanduser().resolve() if named else None
        if home and not (home / _CONVERTER).is_file():
            raise ConfigError(f"{home} has no {_CONVERTER}. Name the top folder of llama.cpp's source.")
        quantizer = _quantizer(wanted, home) if wanted in _QUANTIZED else None
        return cls(wanted, (home or _fetched()) / _CONVERTER, quantizer)


def _quantizer(wanted: str, home: Path | None) -> Path:
    places = [home, home / "bin", home / "build" / "bin"] if home else []
    if found := shutil.which(_QUANTIZER, path=os.pathsep.join([*map(str, places), os.environ.get("PATH", "")])):
        return Path(found).absolute()
    raise ConfigError(
        f"{wanted} needs llama.cpp's program {_QUANTIZER}, which is not on the PATH. Install it with "
        "`conda install -c conda-forge llama.cpp`, or build it in a clone with "
        f"`cmake -B build && cmake --build build -t {_QUANTIZER}` and name that as `llama_cpp=`. q8_0 needs neither."
    )


def _fetched() -> Path:
    release = cache_dir("llama.cpp") / SHA256[:16]
    with locked(release.with_suffix(".lock")):
        if not any(release.glob(f"*/{_CONVERTER}")):
            print(f"Fetching llama.cpp {RELEASE}, for its converter.")
            try:
                with urllib.request.urlopen(ARCHIVE, timeout=60) as response:
                    content = response.read()
            except (OSError, HTTPException) as error:
                raise RunError(f"Cannot fetch llama.cpp ({error}). Turn the internet on. {_OWN_COPY}") from None
            if hashlib.sha256(content).hexdigest() != SHA256:
                raise RunError(f"What was fetched is not llama.cpp {RELEASE}, and was not used. Try again. {_OWN_COPY}")
            with staged(release) as draft, tarfile.open(fileobj=io.BytesIO(content)) as archive:
                archive.extractall(draft, filter="data")
    return next(release.glob(f"*/{_CONVERTER}")).parent
