// Cuts PTX into words and punctuation. A word keeps its dots, so `ld.global.b32` is one.
#pragma once

#include <cctype>
#include <string>
#include <string_view>

#include "base.h"

class Tokens {
 public:
  explicit Tokens(const char* text) : rest_(text) { advance(); }

  // Empty at the end of the text.
  std::string_view peek() const { return next_; }
  int line() const { return line_; }

  std::string_view take() {
    if (next_.empty()) fail(INVALID_PTX, "the text ends too soon");
    std::string_view token = next_;
    advance();
    return token;
  }

  bool accept(std::string_view token) {
    if (next_ != token) return false;
    advance();
    return true;
  }

  void expect(const char* token) {
    if (!accept(token)) fail(INVALID_PTX, "expected %s before %s", token, std::string(next_).c_str());
  }

  bool at_number() const { return next_ == "-" || (!next_.empty() && isdigit(next_[0])); }

  u64 integer() {
    bool negative = accept("-");
    std::string word(take());
    char* end;
    u64 value = strtoull(word.c_str(), &end, 0);
    if (!isdigit(word[0]) || (*end && strcmp(end, "U"))) fail(INVALID_PTX, "%s is no integer", word.c_str());
    return negative ? -value : value;
  }

 private:
  static bool in_word(char c) { return isalnum(u8(c)) || c == '_' || c == '$' || c == '%' || c == '.'; }

  void skip_to(const char* end) {
    const char* found = strstr(rest_, end);
    const char* stop = found ? found + strlen(end) : rest_ + strlen(rest_);
    for (; rest_ < stop; ++rest_) line_ += *rest_ == '\n';
  }

  void advance() {
    for (;;) {
      if (isspace(u8(*rest_))) line_ += *rest_++ == '\n';
      else if (!strncmp(rest_, "//", 2)) skip_to("\n");
      else if (!strncmp(rest_, "/*", 2)) skip_to("*/");
      else break;
    }
    const char* start = rest_;
    while (in_word(*rest_) || !strncmp(rest_, "::", 2)) rest_ += *rest_ == ':' ? 2 : 1;
    if (rest_ == start && *rest_ && *rest_++ == '"') skip_to("\"");
    next_ = {start, size_t(rest_ - start)};
  }

  const char* rest_;
  std::string_view next_;
  int line_ = 1;
};
