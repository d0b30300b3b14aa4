#include "base.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

Counters counters;

void fail(Status status, const char* format, ...) {
  Fault fault{status, {}};
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault.message, sizeof fault.message, format, arguments);
  va_end(arguments);
  throw fault;
}

int setting(const char* name, int otherwise) {
  char variable[64];
  snprintf(variable, sizeof variable, "CUDA_EMULATOR_%s", name);
  const char* value = getenv(variable);
  return value ? atoi(value) : otherwise;
}
