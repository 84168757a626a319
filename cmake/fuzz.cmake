# The modules as the fuzzers need them: instrumented, and without the sources that no target reaches.
set(sanitizers address,undefined,float-cast-overflow)
# The library's assertions see a read past the end of a mapped file, which the sanitizer does not.
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_options(-fsanitize=fuzzer-no-link,${sanitizers} -fno-sanitize-recover=all -O1 -g1)
add_link_options(-fsanitize=fuzzer,${sanitizers})
# A function that no target calls is dropped, so it may use sources that are left out.
add_compile_options(-ffunction-sections)
add_link_options(LINKER:--gc-sections,-z,start-stop-gc)

# Makes lockstep_<folder> from the sources under src/<folder> whose paths match. The other
# arguments are what it links.
function(fuzzed_module folder filter pattern)
  lockstep_sources(sources src/${folder})
  list(FILTER sources ${filter} REGEX "/src/${folder}/(${pattern})")
  add_library(lockstep_${folder} STATIC ${sources})
  target_link_libraries(lockstep_${folder} PUBLIC ${ARGN})
endfunction()

fuzzed_module(base EXCLUDE "output_file|digest" fmt::fmt Threads::Threads spdlog::spdlog)
fuzzed_module(formats EXCLUDE ".*_writer|hfqm_metadata" lockstep_base OpenSSL::Crypto
              nlohmann_json::nlohmann_json)
fuzzed_module(text INCLUDE "jinja/|utf8" lockstep_base PkgConfig::utf8proc
              nlohmann_json::nlohmann_json)
fuzzed_module(grammar INCLUDE ".*" lockstep_base PkgConfig::utf8proc nlohmann_json::nlohmann_json)
fuzzed_module(chat INCLUDE "tools/|reply_parser|normalise" lockstep_text lockstep_grammar)
fuzzed_module(server EXCLUDE "http/|guards|metrics|router|server|service|web|.*completions"
              lockstep_chat)
