if(LOCKSTEP_CUDA)
  lockstep_sources(sources src/backends/cuda)
  list(FILTER sources EXCLUDE REGEX "/absent\\.cc$")
  add_library(lockstep_cuda STATIC ${sources})
  target_link_libraries(lockstep_cuda PRIVATE lockstep_sidecar CUDA::cudart_static)
  # Only the headers: the library is loaded to profile. Some toolkits keep them apart, or lack them.
  if(CUDAToolkit_CUPTI_INCLUDE_DIR)
    set_property(SOURCE profiler/kernel_log.cc PROPERTY
                 INCLUDE_DIRECTORIES ${CUDAToolkit_CUPTI_INCLUDE_DIR})
  endif()
  list(JOIN LOCKSTEP_CUDA_ARCHITECTURES "," architectures)
  set_source_files_properties(device.cc PROPERTIES
                              COMPILE_DEFINITIONS LOCKSTEP_ARCHITECTURES="${architectures}")
else()
  add_library(lockstep_cuda STATIC absent.cc installation.cc routes.cc)
endif()
target_link_libraries(lockstep_cuda PUBLIC lockstep_ops)
