cmake_minimum_required(VERSION 3.24)
project(uapml_native_tests LANGUAGES CXX)

set(SANITIZE thread CACHE STRING "The value of -fsanitize")
set(CMAKE_CXX_STANDARD 17)
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)

include(${csrc}/parts.cmake)
include_directories(${csrc})
add_compile_options(-O1 -g1 -Wall -Wno-psabi -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
add_link_options(-pthread -fsanitize=${SANITIZE})

add_executable(native main.cpp ${csrc}/ops/launch.cpp ${csrc}/cpu/dispatch.cpp ${csrc}/cpu/threads.cpp)
uapml_add_kernels(native baseline ${csrc}/cpu/kernels.cpp -O0 -DUAPML_VECTOR_BYTES=64 -fno-sanitize=thread)
uapml_add_kernels(native cuda host_kernels.cpp)
