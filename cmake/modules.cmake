# The compiler may not fuse a multiply and an add on its own: it would do so in one loop and not
# in its remainder, and a row's bits would depend on the batch.
set(cxx_flags -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
if(LOCKSTEP_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
include_directories(${PROJECT_SOURCE_DIR}/src)

# Sets `out` to the sources under a folder of the project.
function(lockstep_sources out folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS
       ${PROJECT_SOURCE_DIR}/${folder}/*.cc ${PROJECT_SOURCE_DIR}/${folder}/*.cu)
  set(${out} ${sources} PARENT_SCOPE)
endfunction()

# Makes the library lockstep_<name> from src/.../<name>. The other arguments are what it links.
function(lockstep_module folder)
  cmake_path(GET folder FILENAME name)
  lockstep_sources(sources src/${folder})
  add_library(lockstep_${name} STATIC ${sources})
  target_link_libraries(lockstep_${name} ${ARGN})
endfunction()
