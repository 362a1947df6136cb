#include "latebind/kernels/int8/int8_linear.h"

#include "latebind/kernels/int8/int8_layer.h"

namespace lb::int8 {

void run_linear(lb_host* host, const Layer& l, const Constants& constants, WeightCache& cache) {
  const xnnpack::Api& api = xnnpack::require(host);
  const xnnpack::Int8Api& xnn = int8_api(host);
  const i64 m = l.samples, n = l.outputs(), k = l.inputs();
  // With few rows, threads share the channels. Reading the weights takes as long as a few more rows.
  constexpr i64 kFewRows = 16, kReadCost = 3, kRowMultiple = 16, kTileFloats = 6144;
  const auto packed = packed_for(l, constants, cache, threads_for(host, l.work(kFewRows)));
  if (!packed->suits || !l.samples_suit_xnnpack()) return run_plainly(host, l);

  const i64 width = packed->width;
  const auto creator = [&](i64 slice) {
    return [&, slice](xnnpack::WeightStore* store, Operator* made) {
      const i64 count = lesser(width, n - slice * width), out_stride = l.gives_int8 ? count : n;
      const Channels c(l, packed->pools[slice], slice * width, count);
      return xnn.create_fully_connected_nc_qd8_f32_qc8w(k, count, k, out_stride, c.scales, c.weight, c.bias,
                                                        c.low, c.high, 0, store, made);
    };
  };
  for (i64 slice = 0; slice < packed->slices; ++slice)
    packed->pools[slice].stock(host->threads, api, creator(slice), [](Operator) {});

  const i64 tile_rows = greater(2, lesser(16, kTileFloats / width / kRowMultiple)) * kRowMultiple;
  const i64 scale_bytes = padded((tile_rows + xnnpack::kExtraSampleScales) * sizeof(SampleScale));
  const i64 float_bytes = padded(l.gives_int8 ? tile_rows * width * sizeof(f32) : 0);
  const i64 own_bytes = scale_bytes + float_bytes + padded(tile_rows * k);
  const Scratch<char> scratch(host, host->threads * own_bytes);

  const auto run_rows = [&](i64 slice, i64 begin, i64 end, int thread) {
    char* const own = scratch + thread * own_bytes;
    SampleScale* const scales = reinterpret_cast<SampleScale*>(own);
    f32* const floats = reinterpret_cast<f32*>(own + scale_bytes);
    const i64 count = lesser(width, n - slice * width);
    const OperatorPool::Loan op(packed->pools[slice], api, creator(slice));
    for (i64 first = begin; first < end; first += tile_rows) {
      const i64 rows = lesser(tile_rows, end - first);
      if (first == begin || l.varies_by_sample())
        for (i64 row = 0; row < rows + xnnpack::kExtraSampleScales; ++row)
          scales[row] = l.scale_of(lesser(first + row, m - 1));
      const i8* from = l.input + first * k;
      if ((m - first - rows) * k < xnnpack::kOverRead)
        from = static_cast<const i8*>(memcpy(own + scale_bytes + float_bytes, from, rows * k));
      void* const place = l.out_at(first * n + slice * width);
      size_t workspace = 0;
      check(xnn.reshape_fully_connected_nc_qd8_f32_qc8w(op, rows, &workspace, nullptr));
      if (workspace) fail(LB_RUNTIME_ERROR, "XNNPACK wants a workspace for an int8 linear layer");
      f32* const to = l.gives_int8 ? floats : static_cast<f32*>(place);
      check(xnn.setup_fully_connected_nc_qd8_f32_qc8w(op, from, to, nullptr, scales));
      check(api.run_operator(op, nullptr));
      const i64 runs = count == n ? 1 : rows;
      for (i64 run = 0; l.gives_int8 && run < runs; ++run)
        quantise(static_cast<i8*>(place) + run * n, floats + run * count, rows / runs * count, l.output);
    }
  };
  const int threads = threads_for(host, l.work(m + kReadCost));
  if (packed->slices >= threads && m < 4 * kRowMultiple * threads) {
    parallel_for(host, threads, packed->slices, 1, [&](i64 begin, i64 end, int thread) {
      for (i64 slice = begin; slice < end; ++slice) run_rows(slice, 0, m, thread);
    });
  } else {
    parallel_for(host, threads, m, 4, [&](i64 begin, i64 end, int thread) {
      for (i64 slice = 0; slice < packed->slices; ++slice) run_rows(slice, begin, end, thread);
    });
  }
}

template <class Out>
void linear(lb_host* host, View<Out, 3> out, Output output, View<const i8, 3> input, Quantisation of_input,
            View<const i8, 2> weight, Quantisation of_weight, const f32* bias, const Constants& constants,
            WeightCache* cache) {
  const View<const i8, 4> taps{
      weight.data, {weight.size[0], weight.size[1], 1, 1}, {weight.stride[0], weight.stride[1]}};
  const Layer layer{
      out.data,   sizeof(Out) == 1,          output, input.data, of_input, taps, of_weight, bias,
      kPointwise, out.size[0] * out.size[1], {1, 1}, {1, 1}};
  if (layer.samples) run_linear(host, layer, constants, *cache);
}

template void linear(lb_host*, View<i8, 3>, Output, View<const i8, 3>, Quantisation, View<const i8, 2>,
                     Quantisation, const f32*, const Constants&, WeightCache*);
template void linear(lb_host*, View<f32, 3>, Output, View<const i8, 3>, Quantisation, View<const i8, 2>,
                     Quantisation, const f32*, const Constants&, WeightCache*);

}  // namespace lb::int8
