// What a packaged program takes and returns, and the checks that generated code relies on.
#pragma once

#include "package/json.h"
#include "package/overlap.h"

namespace lb::package {

// `scale * n + offset`, where n is a named dimension's; or just `offset`.
struct Extent {
  int dimension = -1;
  i64 scale = 0, offset = 0;

  bool is_static() const { return dimension < 0; }
};

struct Input {
  std::string name;
  lb_dtype dtype;
  bool is_integer, is_mutated;
  std::vector<Extent> extents;  // a tensor's sizes, or an integer's value
  size_t argument;              // its position among the program's arguments
  std::string not_contiguous;   // the error for a tensor that is not, if the results depend on its strides

  int rank() const { return is_integer ? -1 : int(extents.size()); }
};

// Outside Python an integer arrives as an int64 tensor of rank 0. Any other is left for `check` to refuse.
inline void read_integer(const Input& input, lb_value& value) {
  if (value.rank != 0 || value.dtype != LB_INT64) return;
  if (!value.data)
    fail(LB_VALUE_ERROR, "argument '%s': expected data, but got a null pointer", input.name.c_str());
  memcpy(&value.integer, value.data, sizeof value.integer);
  value.rank = -1;
}

struct Output {
  std::string name;
  lb_dtype dtype;
  std::vector<i64> sizes;  // -1 where it is known only at run time
};

inline lb_dtype read_dtype(const Json& json) {
  for (int dtype = 0; dtype < LB_OPAQUE; ++dtype)
    if (json["dtype"].string() == kDtypes[dtype].name) return lb_dtype(dtype);
  malformed("dtype");
}

inline const std::vector<Json>& read_shape(const Json& json) {
  if (json["shape"].items().size() > LB_MAX_RANK) malformed("shape");
  return json["shape"].items();
}

class Signature {
 public:
  explicit Signature(const Json& json) : argument_count(json["argument_count"].index(INT32_MAX)) {
    for (const Json& range : json["dimensions"].items())
      dimensions_.push_back({range["min"].is_null() ? INT64_MIN : range["min"].integer(),
                             range["max"].is_null() ? INT64_MAX : range["max"].integer()});
    for (const Json& input : json["inputs"].items()) read_input(input);
    for (const Json& output : json["outputs"].items()) {
      outputs.push_back({output["name"].string(), read_dtype(output), {}});
      for (const Json& size : read_shape(output))
        outputs.back().sizes.push_back(size.is_null() ? -1 : size.integer());
    }
  }

  // Fails with LB_VALUE_ERROR, naming the input, unless the program may be run on `given`.
  void check(const lb_value* given) const {
    for (size_t n = 0; n < inputs.size(); ++n) {
      check_type(inputs[n], given[n]);
      for (size_t axis = 0; axis < inputs[n].extents.size(); ++axis) check_extent(given, {n, axis});
      if (!inputs[n].is_integer) check_memory(inputs[n], given[n]);
    }
    for (size_t n = 0; n < inputs.size(); ++n)
      if (inputs[n].is_mutated) check_writable(given, n);
  }

  const size_t argument_count;
  std::vector<Input> inputs;
  std::vector<Output> outputs;

 private:
  struct Place {
    size_t input, axis;
  };

  struct Dimension {
    i64 min, max;
    Place first{SIZE_MAX, 0};  // where a call's value of it is read
  };

  void read_input(const Json& json) {
    inputs.push_back({json["name"].string(), read_dtype(json), !json["value"].is_null(),
                      json["mutated"].boolean(), {}, json["argument"].index(argument_count), {}});
    if (const Json* message = json.find("not_contiguous")) inputs.back().not_contiguous = message->string();
    if (inputs.back().is_integer) return read_extent(json["value"]);
    for (const Json& size : read_shape(json)) read_extent(size);
  }

  void read_extent(const Json& json) {
    std::vector<Extent>& extents = inputs.back().extents;
    if (json.is_integer()) return extents.push_back({-1, 0, json.integer()});
    const int dimension = int(json["dimension"].index(dimensions_.size()));
    if (json["scale"].integer() < 1) malformed("scale");
    Place& first = dimensions_[dimension].first;
    if (first.input == SIZE_MAX) first = {inputs.size() - 1, extents.size()};
    extents.push_back({dimension, json["scale"].integer(), json["offset"].integer()});
  }

  [[noreturn]] static void refuse(const Input& input, const std::string& expected, const std::string& got) {
    fail(LB_VALUE_ERROR, "argument '%s': expected %s, but got %s", input.name.c_str(), expected.c_str(),
         got.c_str());
  }

  static void check_type(const Input& input, const lb_value& value) {
    if (value.dtype != input.dtype)
      refuse(input, std::string("dtype ") + kDtypes[input.dtype].name,
             value.dtype >= 0 && value.dtype < LB_OPAQUE ? kDtypes[value.dtype].name : "an unknown dtype");
    if (value.rank != input.rank())
      refuse(input, "rank " + std::to_string(greater(input.rank(), 0)), "rank " + std::to_string(value.rank));
  }

  const Extent& extent_at(Place place) const { return inputs[place.input].extents[place.axis]; }

  i64 given_at(const lb_value* given, Place place) const {
    return inputs[place.input].is_integer ? given[place.input].integer : given[place.input].sizes[place.axis];
  }

  std::string describe(Place place) const {
    return inputs[place.input].is_integer ? "the value"
                                          : "the size of dimension " + std::to_string(place.axis);
  }

  void check_extent(const lb_value* given, Place place) const {
    using std::to_string;
    const Input& input = inputs[place.input];
    const Extent& extent = extent_at(place);
    const i64 actual = given_at(given, place);
    const auto expected = [&](const std::string& what) {
      refuse(input, describe(place) + " to be " + what, to_string(actual));
    };
    const auto size_for = [&](i64 n) { return extent.scale * n + extent.offset; };
    if (actual < 0 && !input.is_integer) expected("at least 0");
    if (extent.is_static()) return actual == extent.offset ? void() : expected(to_string(extent.offset));

    const Dimension& dimension = dimensions_[extent.dimension];
    const Place first = dimension.first;
    const i64 n = (given_at(given, first) - extent_at(first).offset) / extent_at(first).scale;
    if (first.input != place.input || first.axis != place.axis) {
      if (actual == size_for(n)) return;
      expected(to_string(size_for(n)) + ", to match " + describe(first) + " of '" + inputs[first.input].name +
               "'");
    }
    if (n < dimension.min) expected("at least " + to_string(size_for(dimension.min)));
    if (n > dimension.max) expected("at most " + to_string(size_for(dimension.max)));
    if (actual != size_for(n))
      expected("a multiple of " + to_string(extent.scale) +
               (extent.offset ? " plus " + to_string(extent.offset) : ""));
  }

  static void check_memory(const Input& input, const lb_value& tensor) {
    const i64 bytes = byte_count(tensor);
    if (bytes < 0) refuse(input, "a tensor that fits in memory", "sizes whose product overflows");
    if (bytes > 0 && !tensor.data) refuse(input, "a tensor with data", "a null pointer");
    if (!input.not_contiguous.empty() && !is_contiguous(tensor))
      fail(LB_RUNTIME_ERROR, "%s", input.not_contiguous.c_str());
  }

  // The program was traced with a mutated input apart from the others.
  void check_writable(const lb_value* given, size_t position) const {
    const lb_value& tensor = given[position];
    if (byte_count(tensor) == 0) return;
    const auto expected = "memory of its own, since the model writes to it";
    if (repeats_elements(tensor))
      refuse(inputs[position], expected, "an expanded tensor, or another whose elements overlap");
    for (size_t n = 0; n < inputs.size(); ++n) {
      if (n == position || inputs[n].is_integer || byte_count(given[n]) == 0) continue;
      if (overlap(tensor, given[n]))
        refuse(inputs[position], expected, "a tensor that overlaps '" + inputs[n].name + "'");
    }
  }

  std::vector<Dimension> dimensions_;
};

}  // namespace lb::package
