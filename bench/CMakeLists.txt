find_package(benchmark REQUIRED)

# The time is the device's, so this code is built for a quick compile.
add_executable(bench_projections projections.cc)
target_compile_options(bench_projections PRIVATE -O1)
target_include_directories(bench_projections PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(bench_projections PRIVATE test_support benchmark::benchmark)
