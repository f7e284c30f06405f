add_library(files STATIC files/text_file.cpp)
target_include_directories(files PUBLIC .)

# These read flags and settings, and print. Unoptimised, they build in a third of the time.
set_source_files_properties(decode/options.cpp decode/report.cpp llm/chat_template.cpp llm/tokenizer_config.cpp
  policies/flags.cpp quality/main.cpp replay/hosted_model.cpp replay/main.cpp replay/output.cpp
  PROPERTIES COMPILE_OPTIONS -O0)

# The language model: everything that an engine has besides its cache.
add_library(llm STATIC
  llm/byte_pairs.cpp llm/chat_template.cpp llm/http.cpp llm/hub.cpp llm/hub_settings.cpp llm/llama.cpp
  llm/llama_config.cpp llm/matrix.cpp llm/model_files.cpp llm/pattern.cpp llm/safetensors.cpp llm/text_steps.cpp
  llm/tokenizer.cpp llm/tokenizer_config.cpp)
target_include_directories(llm PUBLIC .)
target_compile_definitions(llm PRIVATE PCRE2_CODE_UNIT_WIDTH=8
  KVCACHE_JINJA_PYTHON="${KVCACHE_JINJA_PYTHON}" KVCACHE_RENDER_CHAT="${CMAKE_CURRENT_SOURCE_DIR}/llm/render_chat.py")
target_link_libraries(llm PUBLIC kvcache::kvcache nlohmann_json::nlohmann_json PRIVATE files Eigen3::Eigen libcurl pcre2)
# g++ 12 warns inside its own AVX-512 header.
set_source_files_properties(llm/matrix.cpp quality/score.cpp PROPERTIES
  COMPILE_OPTIONS "${KVCACHE_NATIVE_FLAGS};$<$<CONFIG:Release>:-O3>;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")

add_library(policies STATIC policies/flags.cpp)
target_link_libraries(policies PUBLIC cpu_pools llm CLI11::CLI11)

add_executable(kvcache-quality quality/divergence.cpp quality/main.cpp quality/panel.cpp quality/reader.cpp
  quality/retrieval.cpp quality/score.cpp quality/streaming.cpp quality/study.cpp)
target_link_libraries(kvcache-quality PRIVATE files policies Eigen3::Eigen)

# Reads what a model's layers keep from its config.json.
add_library(model_config STATIC size/config_fields.cpp size/families.cpp size/layer_heads.cpp size/layer_indexes.cpp
  size/layer_kinds.cpp size/layer_states.cpp size/model_layers.cpp)
target_link_libraries(model_config PUBLIC files kvcache::kvcache nlohmann_json::nlohmann_json)
target_compile_options(model_config PRIVATE -O0) # it runs for a millisecond, and builds in half the time

add_executable(kvcache-replay replay/hosted_model.cpp replay/in_turn.cpp replay/main.cpp replay/output.cpp
  replay/timed.cpp replay/trace.cpp replay/workloads.cpp)
target_link_libraries(kvcache-replay PRIVATE model_config CLI11::CLI11)

add_executable(kvcache-size size/main.cpp size/quantities.cpp)
target_link_libraries(kvcache-size PRIVATE model_config CLI11::CLI11)
target_compile_options(kvcache-size PRIVATE -O0)

# Their files are small beside the headers that they share.
set_target_properties(model_config kvcache-quality kvcache-replay kvcache-size PROPERTIES UNITY_BUILD ON)

# All of kvcache-decode but its CUDA back end.
add_library(decode OBJECT decode/draft_tree.cpp decode/main.cpp decode/on_cpu.cpp decode/options.cpp decode/report.cpp
  decode/request.cpp decode/stores.cpp)
target_link_libraries(decode PUBLIC files policies kvcache::remote)

add_executable(kvcache-decode decode/$<IF:$<BOOL:${KVCACHE_BUILD_CUDA}>,on_cuda.cu,without_cuda.cpp>)
target_link_libraries(kvcache-decode PRIVATE decode)

if(KVCACHE_BUILD_CUDA)
  target_link_libraries(kvcache-decode PRIVATE kvcache::cuda)
  set_target_properties(kvcache-decode PROPERTIES CUDA_ARCHITECTURES "${KVCACHE_EXAMPLE_ARCHITECTURES}")
endif()
