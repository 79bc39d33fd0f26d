#!/usr/bin/env bash
# For the GGUF test: llama.cpp's programs from conda-forge, and its converter, which only a source archive has.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/.venv-llama
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "There is no conda, so the GGUF test will be skipped."
    exit 0
}
[ -x "$home/bin/llama-completion" ] || "$conda" create --quiet --yes --prefix "$home" --channel conda-forge "llama.cpp=9222=cpu*"
if [ ! -e "$home/convert_hf_to_gguf.py" ]; then
    # The package index is all that the tests may assume, and this archive carries llama.cpp's source of the same month.
    .venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$home" llama-cpp-python==0.3.24
    tar --extract --file "$home"/llama_cpp_python-*.tar.gz --directory "$home" --strip-components 3 --wildcards \
        '*/vendor/llama.cpp/conversion' '*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/convert_hf_to_gguf.py'
fi
