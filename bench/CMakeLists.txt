find_package(benchmark REQUIRED)

add_library(bench_main OBJECT support/main.cc)
target_link_libraries(bench_main PUBLIC benchmark::benchmark)

# The time is the device's, so this code is built for a quick compile.
file(GLOB benchmarks CONFIGURE_DEPENDS *.cc)
list(FILTER benchmarks EXCLUDE REGEX /masks.cc$)
foreach(source IN LISTS benchmarks)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_compile_options(bench_${name} PRIVATE -O1)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(bench_${name} PRIVATE test_support bench_main)
endforeach()

add_executable(bench_masks masks.cc)
target_link_libraries(bench_masks PRIVATE lockstep_grammar)
