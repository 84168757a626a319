# The program's side of the ABI.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(lockstep_sidecar STATIC ${sources})
target_link_libraries(lockstep_sidecar PUBLIC lockstep_ops PRIVATE ${CMAKE_DL_LIBS})

# Makes lib<name>.so beside the programs, from the other arguments. It exports only the ABI.
function(lockstep_sidecar_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                           CXX_VISIBILITY_PRESET hidden)
endfunction()

if(NOT LOCKSTEP_CUDA)
  return()
endif()

set(LOCKSTEP_SIDECAR_SHAPES "8/2x256;16/4x256;24/4x256;32/8x128;15/5x64" CACHE STRING
    "What the cuDNN sidecar advertises, each as QUERY_HEADS/KV_HEADSxHEAD_SIZE")
set(CUDNN_ROOT "" CACHE PATH "The folder that holds cuDNN's include and lib")
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDNN_ROOT}/include ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY libcudnn.so.9 HINTS ${CUDNN_ROOT}/lib ${CUDAToolkit_LIBRARY_DIR})
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  message(STATUS "cuDNN 9 was not found, so the attention sidecar is not built")
  return()
endif()

set(shapes "")
foreach(shape IN LISTS LOCKSTEP_SIDECAR_SHAPES)
  if(NOT shape MATCHES "^([1-9][0-9]*)/([1-9][0-9]*)x([1-9][0-9]*)$")
    message(FATAL_ERROR "LOCKSTEP_SIDECAR_SHAPES has \"${shape}\", which is not like 24/4x256")
  endif()
  # The spaces make CMake quote the braces, which bash would expand.
  string(APPEND shapes "{${CMAKE_MATCH_1}, ${CMAKE_MATCH_2}, ${CMAKE_MATCH_3}},")
endforeach()

lockstep_sources(sources src/sidecar/cudnn)
lockstep_sidecar_library(lockstep_cudnn ${sources})
target_compile_definitions(lockstep_cudnn PRIVATE "LOCKSTEP_SIDECAR_SHAPES=${shapes}")
target_include_directories(lockstep_cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(lockstep_cudnn PRIVATE ${CUDNN_LIBRARY} CUDA::toolkit)
