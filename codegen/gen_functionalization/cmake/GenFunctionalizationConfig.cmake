# find_package(GenFunctionalization CONFIG REQUIRED) defines:
#
#   gen_functionalization(<target>
#     [YAML <file>...] [ATEN] [NAMESPACE <ns>] [RULES <file>...] [OPS <glob>...]
#     [NAME <module>] [LANG python|cpp] [RUNTIME embed|import] [SHARDS <n>]
#     [TEMPLATES <dir>] [OUTPUT_DIR <dir>] [TYPE SHARED|MODULE|OBJECT] [OUT_VAR <variable>])
#
# <target> is a library of the generated C++, and <target>_generate only generates.
# With OUT_VAR or LANG python no library is made: <target> only generates, and the
# variable lists the C++ sources. NAME defaults to <target>.
#
# GenFunctionalization_PYTHON is the interpreter that has the generator.
# GenFunctionalization_INCLUDE_DIR is what the sources of RUNTIME import need on their path.

if(CMAKE_VERSION VERSION_LESS 3.20)
  message(FATAL_ERROR "gen_functionalization() needs CMake 3.20 or later")
endif()
cmake_policy(PUSH)
cmake_policy(VERSION 3.20...3.31)

function(_gen_functionalization_find_python)
  # An installed copy of this file lies in the environment that has the generator.
  set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  get_filename_component(posix_python "${here}/../../../../../bin/python" ABSOLUTE)
  get_filename_component(windows_python "${here}/../../../../Scripts/python.exe" ABSOLUTE)
  find_program(path_python NAMES python3 python NAMES_PER_DIR)
  set(candidates ${Python_EXECUTABLE} ${Python3_EXECUTABLE} "${posix_python}"
                 "${windows_python}" "${path_python}")
  unset(path_python CACHE)
  if(GenFunctionalization_PYTHON)
    set(candidates "${GenFunctionalization_PYTHON}")
  endif()
  foreach(python IN LISTS candidates)
    execute_process(COMMAND "${python}" -m gen_functionalization --version
                    RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      set(GenFunctionalization_PYTHON "${python}"
          CACHE FILEPATH "The interpreter that has gen-functionalization" FORCE)
      return()
    endif()
  endforeach()
  list(JOIN candidates ", " tried)
  message(FATAL_ERROR "No Python with gen-functionalization was found (tried ${tried}). "
                      "Name one with -DGenFunctionalization_PYTHON=<path>.")
endfunction()

# The kernels need only torch's CPU library, so unlike find_package(Torch) this asks for
# no CUDA toolkit. A project that has found Torch keeps that one.
function(_gen_functionalization_link_torch target)
  if(TARGET torch)
    target_link_libraries(${target} PUBLIC torch)
    return()
  endif()
  foreach(part include lib)
    execute_process(
      COMMAND "${GenFunctionalization_PYTHON}" -m gen_functionalization path torch-${part}
      ENCODING UTF8 OUTPUT_VARIABLE ${part} OUTPUT_STRIP_TRAILING_WHITESPACE
      COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC "$<BUILD_INTERFACE:${include}>")
  foreach(library c10 torch_cpu)
    find_library(GenFunctionalization_${library} ${library}
                 PATHS "${lib}" NO_DEFAULT_PATH REQUIRED)
    # conda links to it from torch's folder, and keeps what it needs beside the file itself.
    get_filename_component(file "${GenFunctionalization_${library}}" REALPATH)
    target_link_libraries(${target} PRIVATE "${file}" INTERFACE "$<BUILD_INTERFACE:${file}>")
  endforeach()
  # A program must resolve all of torch's symbols, and conda's libstdc++ may be the newer.
  get_filename_component(folder "${file}" DIRECTORY)
  if(EXISTS "${folder}/libstdc++.so.6")
    target_link_libraries(${target} INTERFACE "$<BUILD_INTERFACE:${folder}/libstdc++.so.6>")
  endif()
endfunction()

# The kernels register themselves, so a program uses no symbol of the library, and a
# linker that runs with --as-needed would leave it out.
function(_gen_functionalization_keep_linked target)
  if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
    set(file "$<TARGET_LINKER_FILE:$<TARGET_NAME:${target}>>")
    target_link_options(${target} INTERFACE
      "SHELL:-Wl,--push-state,--no-as-needed \"${file}\" -Wl,--pop-state")
  endif()
endfunction()

function(gen_functionalization target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "ATEN"
    "NAMESPACE;NAME;LANG;RUNTIME;SHARDS;TEMPLATES;OUTPUT_DIR;TYPE;OUT_VAR"
    "YAML;RULES;OPS")
  if(arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "gen_functionalization(${target}): unknown or empty arguments: "
                        "${arg_UNPARSED_ARGUMENTS} ${arg_KEYWORDS_MISSING_VALUES}")
  endif()
  if(NOT arg_NAME)
    string(MAKE_C_IDENTIFIER "${target}" arg_NAME)
  endif()
  if(NOT arg_TYPE)
    set(arg_TYPE SHARED)
  endif()
  if(NOT arg_OUTPUT_DIR)
    set(arg_OUTPUT_DIR generated)
  endif()
  get_filename_component(folder "${arg_OUTPUT_DIR}" ABSOLUTE
                         BASE_DIR "${CMAKE_CURRENT_BINARY_DIR}")

  set(command "${GenFunctionalization_PYTHON}" -m gen_functionalization -o "${folder}")
  foreach(keyword YAML RULES TEMPLATES NAMESPACE NAME LANG RUNTIME SHARDS OPS)
    string(TOLOWER "${keyword}" option)
    foreach(value IN LISTS arg_${keyword})
      if(keyword MATCHES "^(YAML|RULES|TEMPLATES)$")
        get_filename_component(value "${value}" ABSOLUTE)
      endif()
      list(APPEND command "--${option}=${value}")
    endforeach()
  endforeach()
  if(arg_ATEN)
    list(APPEND command --aten)
  endif()

  execute_process(COMMAND ${command} --list-outputs ENCODING UTF8 RESULT_VARIABLE status
    OUTPUT_VARIABLE outputs OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE errors)
  if(NOT status EQUAL 0)
    message(NOTICE "${errors}")
    message(FATAL_ERROR "gen_functionalization(${target}) failed")
  endif()
  string(REPLACE "\n" ";" outputs "${outputs}")
  # Another version of the generator may write other files.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
               "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../version.py")

  # The sources are byproducts: an unchanged one keeps its time, and is not recompiled.
  set(stamp "${CMAKE_CURRENT_BINARY_DIR}/${target}.stamp")
  add_custom_command(
    OUTPUT "${stamp}"
    BYPRODUCTS ${outputs}
    COMMAND ${command} --quiet --stamp "${target}.stamp" --depfile "${stamp}.d"
    DEPFILE "${stamp}.d"
    COMMENT "Generating functionalization kernels for ${target}"
    VERBATIM)

  set(sources "${outputs}")
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  if(arg_SHARDS)
    list(REMOVE_ITEM sources "${folder}/${arg_NAME}.cpp")
  endif()
  if(arg_OUT_VAR OR NOT sources)
    add_custom_target(${target} ALL DEPENDS "${stamp}")
    if(arg_OUT_VAR)
      set(${arg_OUT_VAR} "${sources}" PARENT_SCOPE)
    endif()
    return()
  endif()

  add_custom_target(${target}_generate DEPENDS "${stamp}")
  add_library(${target} ${arg_TYPE} ${sources})
  add_dependencies(${target} ${target}_generate)
  target_include_directories(${target} INTERFACE "$<BUILD_INTERFACE:${folder}>")
  if(arg_RUNTIME STREQUAL "import")
    target_include_directories(${target}
      PUBLIC "$<BUILD_INTERFACE:${GenFunctionalization_INCLUDE_DIR}>")
  endif()
  target_compile_features(${target} PRIVATE cxx_std_20)
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  _gen_functionalization_link_torch(${target})
  if(arg_TYPE STREQUAL "SHARED")
    _gen_functionalization_keep_linked(${target})
  endif()
endfunction()

_gen_functionalization_find_python()
execute_process(
  COMMAND "${GenFunctionalization_PYTHON}" -m gen_functionalization path include
  ENCODING UTF8 OUTPUT_VARIABLE GenFunctionalization_INCLUDE_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_policy(POP)
