# The examples, on an installed library: cmake -S examples/c -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.13)
project(device_arena_examples C CXX)

find_package(device_arena 0.3 REQUIRED)

add_executable(engine engine.c)
target_link_libraries(engine PRIVATE device_arena::device_arena)

add_executable(memory_resource memory_resource.cpp)
target_compile_features(memory_resource PRIVATE cxx_std_17)
target_link_libraries(memory_resource PRIVATE device_arena::static)
