// Reads a manifest: JSON in UTF-8, whose numbers are all 64-bit integers.
#pragma once

#include <charconv>
#include <string>
#include <string_view>
#include <vector>

#include "latebind/program/core.h"

namespace lb::package {

[[noreturn]] inline void malformed(const char* what) {
  fail(LB_RUNTIME_ERROR, "the package's manifest is malformed (%s)", what);
}

class Json {
 public:
  static Json parse(std::string_view text) { return read(text, 0); }

  bool is_null() const { return kind_ == kNull; }
  bool is_integer() const { return kind_ == kInteger; }
  i64 integer() const { return as(kInteger).integer_; }
  bool boolean() const { return as(kBoolean).integer_; }
  const std::string& string() const { return as(kString).string_; }
  const std::vector<Json>& items() const { return as(kArray).items_; }

  const Json* find(const char* key) const {
    for (const Json& member : as(kObject).items_)
      if (member.key_ == key) return &member;
    return nullptr;
  }

  const Json& operator[](const char* key) const {
    if (const Json* member = find(key)) return *member;
    malformed(key);
  }

  // An integer in [0, count).
  size_t index(size_t count) const {
    if (integer() < 0 || size_t(integer()) >= count) malformed("a number is out of range");
    return size_t(integer());
  }

 private:
  enum Kind { kNull, kBoolean, kInteger, kString, kArray, kObject };
  static constexpr int kDeepest = 256;

  const Json& as(Kind kind) const {
    if (kind != kind_) malformed(key_.empty() ? "an item has the wrong type" : key_.c_str());
    return *this;
  }

  // These consume the start of `text`.

  static bool take(std::string_view& text, std::string_view token) {
    while (!text.empty() && static_cast<unsigned char>(text[0]) <= ' ') text.remove_prefix(1);
    if (text.substr(0, token.size()) != token) return false;
    text.remove_prefix(token.size());
    return true;
  }

  static void expect(std::string_view& text, std::string_view token) {
    if (!take(text, token)) malformed("it is not JSON");
  }

  static char next(std::string_view& text) {
    if (text.empty()) malformed("a string does not end");
    const char first = text[0];
    text.remove_prefix(1);
    return first;
  }

  // Only control characters are escaped by number.
  static char read_escape(std::string_view& text) {
    const char letter = next(text);
    if (const size_t at = std::string_view("bfnrt").find(letter); at != text.npos) return "\b\f\n\r\t"[at];
    if (letter != 'u') return letter;
    const char digits[] = {next(text), next(text), next(text), next(text)};
    unsigned code = '?';
    std::from_chars(digits, digits + 4, code, 16);
    return code < 128 ? char(code) : '?';
  }

  static std::string read_string(std::string_view& text) {
    std::string string;
    for (char each; (each = next(text)) != '"';) string += each == '\\' ? read_escape(text) : each;
    return string;
  }

  void read_items(std::string_view& text, std::string_view closing, int depth) {
    if (depth > kDeepest) malformed("it is nested too deeply");
    while (!take(text, closing)) {
      if (!items_.empty()) expect(text, ",");
      std::string key;
      if (kind_ == kObject) expect(text, "\""), key = read_string(text), expect(text, ":");
      items_.push_back(read(text, depth + 1));
      items_.back().key_ = std::move(key);
    }
  }

  static Json read(std::string_view& text, int depth) {
    Json value;
    if (take(text, "{")) value.kind_ = kObject, value.read_items(text, "}", depth);
    else if (take(text, "[")) value.kind_ = kArray, value.read_items(text, "]", depth);
    else if (take(text, "\"")) value.kind_ = kString, value.string_ = read_string(text);
    else if (take(text, "true")) value.kind_ = kBoolean, value.integer_ = 1;
    else if (take(text, "false")) value.kind_ = kBoolean;
    else if (!take(text, "null")) {
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value.integer_);
      if (error != std::errc()) malformed("it is not JSON");
      value.kind_ = kInteger;
      text.remove_prefix(end - text.data());
    }
    return value;
  }

  Kind kind_ = kNull;
  i64 integer_ = 0;
  std::string key_, string_;
  std::vector<Json> items_;
};

}  // namespace lb::package
