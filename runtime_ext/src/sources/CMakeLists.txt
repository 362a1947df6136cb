# Builds a model that latebind compiled, as the library `latebind_model`. Its API is latebind/package.h.
#
#   add_subdirectory(<this folder>)
#   target_link_libraries(app PRIVATE latebind_model)
#
# It is static unless BUILD_SHARED_LIBS is set, and takes GCC or Clang.
cmake_minimum_required(VERSION 3.19)
project(latebind_model CXX)
option(LATEBIND_JNI "Also build latebind_jni, the library that java/latebind/Model.java loads" ${ANDROID})

file(STRINGS sources.txt sources)
file(STRINGS compile_flags.txt flags)
list(FILTER flags EXCLUDE REGEX "^-(I|isystem|std)")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sources.txt compile_flags.txt)
find_package(Threads REQUIRED)

add_library(latebind_model ${sources})
set_target_properties(latebind_model PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(latebind_model PRIVATE cxx_std_17)
target_compile_options(latebind_model PRIVATE ${flags})
target_include_directories(latebind_model PUBLIC include PRIVATE src)
target_include_directories(latebind_model SYSTEM PRIVATE eigen)
target_link_libraries(latebind_model PRIVATE Threads::Threads)
if(BUILD_SHARED_LIBS AND CMAKE_SYSTEM_NAME MATCHES "Linux|Android")
  target_link_options(latebind_model PRIVATE "LINKER:-z,nodelete")  # Its threads are never stopped.
endif()

if("src/xnnpack.cpp" IN_LIST sources)
  if(TARGET XNNPACK)
    set(XNNPACK_LIBRARY XNNPACK)
  else()
    find_library(XNNPACK_LIBRARY NAMES XNNPACK executorch_backend_xnnpack)
  endif()
  if(NOT XNNPACK_LIBRARY)
    message(FATAL_ERROR "This model's int8 layers need XNNPACK. Add its project first, or set XNNPACK_LIBRARY.")
  endif()
  target_link_libraries(latebind_model PRIVATE ${XNNPACK_LIBRARY})
endif()

if(LATEBIND_JNI)
  add_library(latebind_jni SHARED jni/latebind_jni.cpp)
  target_compile_features(latebind_jni PRIVATE cxx_std_17)
  target_link_libraries(latebind_jni PRIVATE latebind_model)
  if(NOT ANDROID)  # The NDK has jni.h. Elsewhere only the headers are wanted, which a headless JDK has too.
    find_package(JNI QUIET)
    if(NOT JAVA_INCLUDE_PATH)
      message(FATAL_ERROR "jni.h was not found. Set JAVA_HOME to a JDK.")
    endif()
    target_include_directories(latebind_jni SYSTEM PRIVATE ${JAVA_INCLUDE_PATH} ${JAVA_INCLUDE_PATH2})
  endif()
endif()
