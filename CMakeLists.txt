cmake_minimum_required(VERSION 3.20)
project(fd_backends LANGUAGES NONE)

# Without a suitable compiler the install still succeeds, and the `cpu` backend says what it lacks.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR NOT UNIX)
  message(WARNING "No C++ compiler for a POSIX system: the `cpu` backend will be unavailable.")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#include <bit>
  #include <span>
  int main() { return []<int N>() { return int(std::bit_width(0u)); }.operator()<0>(); }" HAS_CXX20)
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT HAS_CXX20 OR NOT Python_FOUND)
  message(WARNING "No C++20 or no Python headers: the `cpu` backend will be unavailable.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(native fd_backends_cpu/native)
# Contraction would let the compiler round one row differently in different tile shapes.
set(flags -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

set(FD_SANITIZE "" CACHE STRING "clang's sanitizers to build with: see .ci/check-sanitizers")
if(FD_SANITIZE)
  list(APPEND flags -O1 -gline-tables-only -fsanitize=${FD_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(FD_SANITIZED)
  if(FD_SANITIZE MATCHES address)
    add_compile_definitions(FD_GUARD_BUFFERS)
  endif()
endif()

nanobind_add_module(_fd_backends_cpu NOMINSIZE
  ${native}/module.cpp ${native}/device.cpp ${native}/stream.cpp
  ${native}/layer_ops.cpp ${native}/attention_ops.cpp ${native}/expert_ops.cpp
  ${native}/general_ops.cpp ${native}/quantized_ops.cpp ${native}/recurrent_ops.cpp
  ${native}/sampling_ops.cpp)
target_compile_options(_fd_backends_cpu PRIVATE ${flags})
target_link_libraries(_fd_backends_cpu PRIVATE Threads::Threads)

# The kernels are compiled once for each instruction set: see variant.cpp.
function(add_variant name)
  add_library(${name} OBJECT ${native}/variant.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${name} PRIVATE ${flags})
  target_compile_definitions(${name} PRIVATE FD_VARIANT=${name} ${ARGN})
  target_link_libraries(_fd_backends_cpu PRIVATE ${name})
endfunction()

add_variant(baseline)
check_cxx_source_compiles("int main() { return __x86_64__; }" IS_X86_64)
if(IS_X86_64)
  add_variant(avx2 FD_AVX2)
  add_variant(avx512 FD_AVX512)
  add_variant(avx512vnni FD_AVX512 FD_DOT)
  target_compile_definitions(_fd_backends_cpu PRIVATE FD_X86_VARIANTS)
endif()
# Arm's dot product has been checked only with GCC on Linux.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64
   AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_variant(dotprod FD_DOT)
  target_compile_definitions(_fd_backends_cpu PRIVATE FD_ARM_VARIANTS)
endif()

install(TARGETS _fd_backends_cpu LIBRARY DESTINATION .)
