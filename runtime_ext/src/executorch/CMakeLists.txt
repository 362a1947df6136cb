# Builds a model that latebind compiled, with its ExecuTorch delegate, as the library that model.cmake names.
#
#   add_subdirectory(<this folder>)
#   target_link_libraries(app PRIVATE <that name>)
#
# It is static unless BUILD_SHARED_LIBS is set, and takes any 64-bit toolchain with GCC or Clang.
cmake_minimum_required(VERSION 3.19)
project(latebind_model CXX)
include(model.cmake)

if(NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR "latebind's code is for 64-bit processors, such as Android's arm64-v8a.")
endif()

# The application may have added ExecuTorch's source tree. Otherwise it is installed, or is the wheel.
if(TARGET executorch_core AND NOT EXECUTORCH_LIBRARIES)
  set(runtime executorch_core)
else()
  find_package(executorch CONFIG REQUIRED)
  set(runtime ${EXECUTORCH_LIBRARIES})
  if(TARGET executorch_core)
    set(runtime executorch_core)
  endif()
endif()
if(runtime STREQUAL executorch_core)
  if(TARGET executorch-shared AND NOT APPLE)
    set(runtime executorch-shared)
  endif()
  if(TARGET extension_threadpool)
    list(APPEND runtime extension_threadpool)
  endif()
  if(MODEL_USES_XNNPACK AND NOT TARGET xnnpack_backend)
    message(FATAL_ERROR "${MODEL_NAME} needs XNNPACK. Build ExecuTorch with EXECUTORCH_BUILD_XNNPACK=ON.")
  elseif(MODEL_USES_XNNPACK)
    list(APPEND runtime xnnpack_backend)
  endif()
else()
  list(FILTER runtime EXCLUDE REGEX "executorch(::|_)(kernels_|etdump|backend_[^x])[a-z_]*(\\.so|\\.dylib|$)")
endif()
find_package(Threads REQUIRED)

add_library(${MODEL_NAME} ${MODEL_SOURCES})
set_target_properties(
  ${MODEL_NAME} PROPERTIES OUTPUT_NAME ${MODEL_FILE} POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
)
target_compile_features(${MODEL_NAME} PUBLIC cxx_std_17)
target_include_directories(${MODEL_NAME} PRIVATE include src PUBLIC public ${EXECUTORCH_INCLUDE_DIRS})
target_include_directories(${MODEL_NAME} SYSTEM PRIVATE eigen)
target_link_libraries(${MODEL_NAME} PUBLIC ${runtime} Threads::Threads)
# The new names let any number of models link into one program.
target_compile_definitions(
  ${MODEL_NAME}
  PUBLIC C10_USING_CUSTOM_GENERATED_MACROS ${EXECUTORCH_COMPILE_DEFINITIONS}
  PRIVATE lb=lb_${MODEL_ID} latebind_program=latebind_program_${MODEL_ID}
)
# Integers wrap and floats are not contracted, so that results are PyTorch's. Even a debug build is optimised.
target_compile_options(
  ${MODEL_NAME} PRIVATE -O2 -fwrapv -fno-fast-math -fno-math-errno -ffp-contract=off -fno-strict-aliasing
                        -fexceptions -fno-rtti
)

# The application names nothing in the library, so the linker has to be told to keep it.
if(APPLE)
  target_link_options(${MODEL_NAME} INTERFACE "LINKER:-u,_latebind_model_${MODEL_ID}")
elseif(BUILD_SHARED_LIBS)
  target_link_options(${MODEL_NAME} PRIVATE "LINKER:-z,nodelete" INTERFACE "LINKER:--no-as-needed")
else()
  target_link_options(${MODEL_NAME} INTERFACE "LINKER:-u,latebind_model_${MODEL_ID}")
endif()
