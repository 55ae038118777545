cmake_minimum_required(VERSION 3.16)
project(label_scan LANGUAGES CXX)

find_package(spconv_gs 1.0 REQUIRED)
add_executable(label_scan label_scan.cpp)
target_compile_features(label_scan PRIVATE cxx_std_17)
target_link_libraries(label_scan PRIVATE spconv_gs::runtime)
