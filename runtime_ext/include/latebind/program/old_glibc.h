// Code that goes into a file asks for the first version of each function that glibc has since replaced, so
// that it loads on glibc 2.28. The later versions differ in how they report errors, which we do not read.
#pragma once

#include <stdint.h>  // for __GLIBC__

#if defined(LB_OLD_GLIBC) && defined(__GLIBC__)
#define LB_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@" LB_OLD_GLIBC);
#define LB_FIRST_VERSIONS(name) LB_FIRST_VERSION(name) LB_FIRST_VERSION(name##f)
LB_FIRST_VERSION(exp) LB_FIRST_VERSION(exp2) LB_FIRST_VERSION(log) LB_FIRST_VERSION(log2) LB_FIRST_VERSION(pow)
LB_FIRST_VERSIONS(fmod) LB_FIRST_VERSIONS(hypot)
#endif
