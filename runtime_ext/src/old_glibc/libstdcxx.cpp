// What newer compilers call in libstdc++ that the one beside glibc 2.28 lacks. Each library has its own copy.
#include <exception>
#include <new>

#define LB_OWN_COPY extern "C" __attribute__((visibility("hidden"), noreturn))

LB_OWN_COPY void _ZSt28__throw_bad_array_new_lengthv() { throw std::bad_array_new_length(); }
LB_OWN_COPY void __cxa_call_terminate(void*) noexcept { std::terminate(); }
