cmake_minimum_required(VERSION 3.18)
project(energy CXX)

find_package(Torch REQUIRED)
add_executable(energy energy.cpp)
target_link_libraries(energy PRIVATE ${TORCH_LIBRARIES})
target_compile_features(energy PRIVATE cxx_std_20)
