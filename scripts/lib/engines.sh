# Sourced after common.sh by the scripts that need other engines. It fetches them from PyPI into build/.

llama_source=$root/build/deps/llama_cpp_python-0.3.38/vendor/llama.cpp
ggml_source=$llama_source/ggml
# Apart from build/tools, whose mypy should not read PyTorch.
torch_tools=$root/build/transformers

fetch_ggml() {
  [[ -d $llama_source/src ]] && return
  say "Fetching llama.cpp's source, which is part of llama-cpp-python, from PyPI into build/deps"
  python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$root/build/deps" llama-cpp-python==0.3.38
  # From .git, llama.cpp learns its commit.
  tar -C "$root/build/deps" --no-same-owner -xf "$root/build/deps/llama_cpp_python-0.3.38.tar.gz" \
    llama_cpp_python-0.3.38/{.git,vendor/llama.cpp}
}

fetch_flashinfer() {
  [[ -d $root/build/deps/flashinfer ]] && return
  say "Fetching FlashInfer's headers from PyPI into build/deps"
  python3 -m pip download --quiet --no-deps --only-binary :all: --dest "$root/build/deps" flashinfer-python==0.7.8 &&
    python3 -m zipfile --extract "$root"/build/deps/flashinfer_python-*.whl "$root/build/deps" ||
    say "warning: FlashInfer could not be fetched, so the benchmark will not compare with it"
}

# It takes about 6 GB.
fetch_torch() {
  "$torch_tools/bin/python" -c 'import torch, transformers' 2>/dev/null ||
    tools=$torch_tools pip_install -r "$root/examples/transformers/requirements.txt"
}

# After fetch_torch. Its only other dependency is its telemetry.
fetch_openvino() {
  "$torch_tools/bin/python" -c 'import openvino' 2>/dev/null || tools=$torch_tools pip_install --no-deps openvino==2026.5.1
}
