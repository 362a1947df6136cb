/* What an application may ask latebind's ExecuTorch delegate. Every model's library defines it. */
#ifndef LATEBIND_DELEGATE_H
#define LATEBIND_DELEGATE_H

#ifdef __cplusplus
extern "C" {
#endif

/* Why this thread's latest load or call of a model failed in the delegate, or "" if it did not.
   ExecuTorch passes on only a code, and its release builds drop the log. */
__attribute__((visibility("default"))) const char* latebind_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
