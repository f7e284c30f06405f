# Registers a Python script with CTest. It counts as skipped if any of its cases is, and none fails.
function(kvcache_add_script label name script)
  add_test(NAME "${label}/${name}" COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/tests/${script} ${ARGN})
  set_tests_properties("${label}/${name}" PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77
    SKIP_REGULAR_EXPRESSION "\nOK \\(skipped=[0-9]+\\)\n" ENVIRONMENT
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/tests;KVCACHE_DECODE=$<TARGET_FILE:kvcache-decode>;CXX=${CMAKE_CXX_COMPILER};CMAKE=${CMAKE_COMMAND}")
  set_property(TEST "${label}/${name}" APPEND PROPERTY ENVIRONMENT KVCACHE_QUICK=$<IF:$<BOOL:${KVCACHE_QUICK}>,ON,OFF>)
endfunction()
