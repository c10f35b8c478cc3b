# The examples, on an installed library: cmake -S examples/c -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.13)
project(device_arena_examples C CXX)

find_package(device_arena 0.4 REQUIRED)

add_executable(engine engine.c)
target_link_libraries(engine PRIVATE device_arena::device_arena)

add_executable(server server.cpp)
target_compile_features(server PRIVATE cxx_std_17)
target_link_libraries(server PRIVATE device_arena::static)
