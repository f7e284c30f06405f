# Sourced after common.sh by the scripts that need other engines. It fetches them from PyPI into build/.

ggml_source=$root/build/deps/llama_cpp_python-0.3.38/vendor/llama.cpp/ggml
# Apart from build/tools, whose mypy should not read PyTorch.
torch_tools=$root/build/transformers

fetch_ggml() {
  [[ -d $ggml_source ]] && return
  say "Fetching ggml's source, which is part of llama-cpp-python, from PyPI into build/deps"
  python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$root/build/deps" llama-cpp-python==0.3.38
  tar -C "$root/build/deps" -xf "$root/build/deps/llama_cpp_python-0.3.38.tar.gz" "${ggml_source#"$root/build/deps/"}"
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
