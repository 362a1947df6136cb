# Builds main.cpp with the sources that convert.py wrote into MODELS.
cmake_minimum_required(VERSION 3.19)
project(mobile_example CXX)

set(MODELS "${CMAKE_CURRENT_SOURCE_DIR}/models" CACHE PATH "The folder that convert.py wrote")
find_package(executorch CONFIG REQUIRED)
add_subdirectory("${MODELS}/spectrum-sources" spectrum)
add_subdirectory("${MODELS}/detector-sources" detector)

add_executable(mobile_example main.cpp)
target_link_libraries(mobile_example PRIVATE latebind_spectrum latebind_detector ${EXECUTORCH_LIBRARIES})
