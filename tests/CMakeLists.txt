find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_compile_definitions(LOCKSTEP_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
# Tests spend their time in the product, so their own code is built for a quick compile.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)

lockstep_sources(support_sources tests/support)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC lockstep_cpu lockstep_cuda GTest::gmock)

# Makes the program test_<name> from tests/.../<name>. The other arguments are what it links.
function(lockstep_test folder)
  cmake_path(GET folder FILENAME name)
  lockstep_sources(sources tests/${folder})
  add_executable(test_${name} ${sources})
  target_link_libraries(test_${name} PRIVATE ${ARGN} GTest::gmock_main rapidcheck)
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()

lockstep_test(base lockstep_base)
lockstep_test(formats lockstep_formats nlohmann_json::nlohmann_json)
lockstep_test(text lockstep_text)
lockstep_test(grammar lockstep_grammar)
lockstep_test(ops test_support)
lockstep_test(doctor lockstep_doctor test_support)
lockstep_test(engine lockstep_engine lockstep_text test_support nlohmann_json::nlohmann_json)
lockstep_test(chat lockstep_chat lockstep_cpu)
lockstep_test(server lockstep_server lockstep_cpu CURL::libcurl)
lockstep_test(cli lockstep_base)
target_sources(test_cli PRIVATE ${PROJECT_SOURCE_DIR}/src/cli/comparison.cc)

add_subdirectory(fuzz)

lockstep_test(sidecar lockstep_sidecar test_support)
foreach(fault none other_abi no_table null_function refusing failing idle top_left log2)
  lockstep_sidecar_library(fake_sidecar_${fault} fakes/sidecar.cc)
  target_compile_definitions(fake_sidecar_${fault} PRIVATE FAULT="${fault}" FAULT_${fault})
  add_dependencies(test_sidecar fake_sidecar_${fault})
endforeach()
if(TARGET lockstep_cudnn)
  add_dependencies(test_sidecar lockstep_cudnn)
endif()

# The engine under traffic. The sanitizers watch only the code that runs once a model is loaded,
# so that the compiler's cache has the rest from the ordinary build.
if(LOCKSTEP_SANITIZE)
  add_executable(test_sanitized engine/traffic_test.cc engine/cache_traffic_test.cc)
  target_link_libraries(test_sanitized PRIVATE lockstep_engine test_support GTest::gmock_main)
  file(GLOB watched CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/engine/*.cc
       ${PROJECT_SOURCE_DIR}/src/engine/speculation/*.cc ${PROJECT_SOURCE_DIR}/src/engine/cache/*.cc
       ${PROJECT_SOURCE_DIR}/src/backends/cpu/*.cc)
  set_property(
    SOURCE ${watched} ${PROJECT_SOURCE_DIR}/src/models/model.cc
           ${PROJECT_SOURCE_DIR}/src/models/layer.cc ${PROJECT_SOURCE_DIR}/src/models/mtp.cc
           ${PROJECT_SOURCE_DIR}/src/models/dflash.cc ${PROJECT_SOURCE_DIR}/src/models/stream_stack.cc
           ${PROJECT_SOURCE_DIR}/src/base/thread_pool.cc ${PROJECT_SOURCE_DIR}/src/base/worker.cc
           engine/traffic_test.cc engine/cache_traffic_test.cc
    DIRECTORY ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}
    PROPERTY COMPILE_OPTIONS -fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  target_link_options(lockstep_base INTERFACE -fsanitize=${LOCKSTEP_SANITIZE})
endif()

# Small programs through which the Python tests compare a part with its outside oracle.
add_library(lockstep_language ALIAS lockstep_grammar)
file(GLOB probes CONFIGURE_DEPENDS probes/*.cc)
foreach(probe IN LISTS probes)
  cmake_path(GET probe STEM name)
  add_executable(probe_${name} ${probe})
  target_link_libraries(probe_${name} PRIVATE lockstep_${name} nlohmann_json::nlohmann_json)
endforeach()
target_link_libraries(probe_engine PRIVATE lockstep_cpu)
