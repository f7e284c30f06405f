add_executable(kvcache-quickstart quickstart.cpp)
target_link_libraries(kvcache-quickstart PRIVATE kvcache::kvcache)

# The language model: everything that an engine has besides its cache.
add_library(llm STATIC
  llm/byte_pairs.cpp llm/chat_template.cpp llm/hub.cpp llm/llama.cpp llm/llama_config.cpp llm/matrix.cpp
  llm/model_files.cpp llm/pattern.cpp llm/safetensors.cpp llm/tokenizer.cpp)
target_include_directories(llm PUBLIC .)
target_link_libraries(llm PUBLIC kvcache::kvcache nlohmann_json::nlohmann_json PRIVATE Eigen3::Eigen pcre2)
# g++ 12 warns inside its own AVX-512 header.
set_source_files_properties(llm/matrix.cpp PROPERTIES
  COMPILE_OPTIONS "${KVCACHE_NATIVE_FLAGS};$<$<CONFIG:Release>:-O3>;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")

add_executable(kvcache-decode decode/main.cpp decode/on_cpu.cpp decode/options.cpp decode/report.cpp decode/request.cpp)
target_link_libraries(kvcache-decode PRIVATE llm CLI11::CLI11)
