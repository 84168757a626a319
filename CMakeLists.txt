cmake_minimum_required(VERSION 3.25)
project(Lockstep VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

option(LOCKSTEP_TESTS "Build the tests and the kernel benchmarks" ON)
option(LOCKSTEP_FUZZ "Build nothing but the fuzzers, which need Clang" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers for test_sanitized, such as address,undefined")

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/modules.cmake)
include(cmake/embed.cmake)

if(LOCKSTEP_FUZZ)
  include(cmake/fuzz.cmake)
  add_subdirectory(tests/fuzz)
  return()
endif()

# Each folder is one target, and may use only those above it.
lockstep_module(base PUBLIC fmt::fmt Threads::Threads PRIVATE spdlog::spdlog PkgConfig::xxhash)
lockstep_module(formats PUBLIC lockstep_base PRIVATE OpenSSL::Crypto nlohmann_json::nlohmann_json)
lockstep_module(text PUBLIC lockstep_formats nlohmann_json::nlohmann_json
                PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)
lockstep_module(grammar PUBLIC lockstep_base
                PRIVATE nlohmann_json::nlohmann_json PkgConfig::utf8proc)
lockstep_module(ops PUBLIC lockstep_formats)
lockstep_module(backends/cpu PUBLIC lockstep_ops PRIVATE PkgConfig::hwy)
add_subdirectory(src/sidecar)
add_subdirectory(src/backends/cuda)
lockstep_module(doctor PUBLIC lockstep_cuda PRIVATE lockstep_cpu)
lockstep_module(models PUBLIC lockstep_ops)
lockstep_module(engine PUBLIC lockstep_models PRIVATE OpenSSL::Crypto)
lockstep_module(convert PUBLIC lockstep_models lockstep_text)
lockstep_module(chat PUBLIC lockstep_engine lockstep_text lockstep_grammar)
lockstep_module(hub PUBLIC lockstep_base
                PRIVATE CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json)
lockstep_module(server PUBLIC lockstep_chat PRIVATE Boost::headers OpenSSL::Crypto)
lockstep_embed(src/server/web.cc src/server/web)
lockstep_module(tasks PUBLIC lockstep_server)

lockstep_sources(cli_sources src/cli)
add_executable(lockstep ${cli_sources})
target_compile_definitions(lockstep PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep PRIVATE lockstep_tasks lockstep_convert lockstep_hub lockstep_cpu
                      lockstep_doctor CLI11::CLI11 CURL::libcurl tomlplusplus::tomlplusplus
                      PkgConfig::edit)
include(cmake/install.cmake)

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
