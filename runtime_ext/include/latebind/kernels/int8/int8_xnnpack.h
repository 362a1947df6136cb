// XNNPACK's operators on int8 with a scale for each output channel: "qs8" gives int8, and "qd8" floats.
#pragma once

#include "latebind/kernels/xnnpack.h"

namespace lb::xnnpack {

// xnn_quantization_params. Kernels read this many entries past the last sample's.
struct SampleScale {
  i32 zero;
  f32 scale;
};
constexpr int kExtraSampleScales = 15;

template <class... Rest>
using CreateWindowed = Status (*)(uint32_t top, uint32_t right, uint32_t bottom, uint32_t left,
                                  uint32_t kernel_height, uint32_t kernel_width, uint32_t stride_height,
                                  uint32_t stride_width, uint32_t dilation_height, uint32_t dilation_width,
                                  uint32_t groups, size_t group_inputs, size_t group_outputs,
                                  size_t input_stride, size_t output_stride, Rest...);

using ReshapeWindowed = Status (*)(Operator, size_t batch, size_t height, size_t width,
                                   size_t* workspace_size, size_t* out_height, size_t* out_width, void* pool);

// Each member is the function whose name is "xnn_" and its own.
struct Int8Api {
  Status (*create_fully_connected_nc_qd8_f32_qc8w)(size_t inputs, size_t outputs, size_t input_stride,
                                                   size_t output_stride, const f32* scales, const i8* weight,
                                                   const f32* bias, f32 low, f32 high, uint32_t flags,
                                                   WeightStore*, Operator*);
  Status (*reshape_fully_connected_nc_qd8_f32_qc8w)(Operator, size_t rows, size_t* workspace_size,
                                                    void* pool);
  Status (*setup_fully_connected_nc_qd8_f32_qc8w)(Operator, const i8* input, f32* output, void* workspace,
                                                  const SampleScale*);

  // Input zero and scale, weight scales, weight, bias, output zero and scale, low, high, flags.
  CreateWindowed<i8, f32, const f32*, const i8*, const i32*, i8, f32, i8, i8, uint32_t, WeightStore*,
                 Operator*>
      create_convolution2d_nhwc_qs8_qc8w;
  ReshapeWindowed reshape_convolution2d_nhwc_qs8_qc8w;
  Status (*setup_convolution2d_nhwc_qs8_qc8w)(Operator, void* workspace, const i8* input, i8* output);

  // Weight scales, weight, bias, low, high, flags.
  CreateWindowed<const f32*, const i8*, const f32*, f32, f32, uint32_t, WeightStore*, Operator*>
      create_convolution2d_nhwc_qd8_f32_qc8w;
  ReshapeWindowed reshape_convolution2d_nhwc_qd8_f32_qc8w;
  Status (*setup_convolution2d_nhwc_qd8_f32_qc8w)(Operator, void* workspace, const i8* input, f32* output,
                                                  const SampleScale*);

  explicit Int8Api(lb_host* host) {
#define LB_FIND(name)                                                             \
  name = reinterpret_cast<decltype(name)>(host->find_symbol(host, "xnn_" #name)); \
  if (!name) fail(LB_RUNTIME_ERROR, "this XNNPACK lacks xnn_" #name ", which int8 layers need")
    LB_FIND(create_fully_connected_nc_qd8_f32_qc8w);
    LB_FIND(reshape_fully_connected_nc_qd8_f32_qc8w);
    LB_FIND(setup_fully_connected_nc_qd8_f32_qc8w);
    LB_FIND(create_convolution2d_nhwc_qs8_qc8w);
    LB_FIND(reshape_convolution2d_nhwc_qs8_qc8w);
    LB_FIND(setup_convolution2d_nhwc_qs8_qc8w);
    LB_FIND(create_convolution2d_nhwc_qd8_f32_qc8w);
    LB_FIND(reshape_convolution2d_nhwc_qd8_f32_qc8w);
    LB_FIND(setup_convolution2d_nhwc_qd8_f32_qc8w);
#undef LB_FIND
  }
};

}  // namespace lb::xnnpack
