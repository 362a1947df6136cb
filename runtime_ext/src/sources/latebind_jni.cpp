// The native methods of latebind.Model. They call nothing back in Java, so a shrinker needs no rules.
// Strings cross as bytes, because JNI's own encoding is not UTF-8.
#include <jni.h>
#include <string.h>

#include <new>
#include <string>
#include <vector>

#include "latebind/package.h"

namespace {

template <class T>
T* held_by(jlong handle) { return reinterpret_cast<T*>(intptr_t(handle)); }

jlong handle_of(const void* pointer) { return jlong(reinterpret_cast<intptr_t>(pointer)); }

std::string text_of(JNIEnv* java, jbyteArray bytes) {
  std::string text(java->GetArrayLength(bytes), '\0');
  java->GetByteArrayRegion(bytes, 0, jsize(text.size()), reinterpret_cast<jbyte*>(text.data()));
  return text;
}

// What was made goes into `made`. No C++ exception may reach Java.
template <class T, class Body>
jint making(JNIEnv* java, jlongArray made, const Body& body) try {
  T* result = nullptr;
  const lbp_status status = body(&result);
  const jlong handle = handle_of(result);
  java->SetLongArrayRegion(made, 0, 1, &handle);
  return status;
} catch (const std::bad_alloc&) {
  return LBP_OUT_OF_MEMORY;
}

}  // namespace

#define METHOD(result, name) extern "C" JNIEXPORT result JNICALL Java_latebind_Model_##name

METHOD(jint, loadFile)(JNIEnv* java, jclass, jbyteArray path, jint threads, jlongArray made) {
  return making<lbp_package>(java, made, [&](lbp_package** package) {
    return lbp_load(text_of(java, path).c_str(), threads, package);
  });
}

METHOD(jint, loadMemory)(JNIEnv* java, jclass, jobject bytes, jint threads, jlongArray made) {
  return making<lbp_package>(java, made, [&](lbp_package** package) {
    return lbp_load_memory(java->GetDirectBufferAddress(bytes), java->GetDirectBufferCapacity(bytes), threads, package);
  });
}

METHOD(jlong, ownContext)(JNIEnv*, jclass, jlong package) {
  return handle_of(lbp_own_context(held_by<lbp_package>(package)));
}

METHOD(jint, makeContext)(JNIEnv* java, jclass, jlong package, jlongArray made) {
  return making<lbp_context>(java, made, [&](lbp_context** context) {
    return lbp_new_context(held_by<lbp_package>(package), context);
  });
}

// A layout is a dtype followed by sizes. Java has checked that each buffer holds that much.
METHOD(jint, callMethod)(JNIEnv* java, jclass, jlong context, jbyteArray method, jobjectArray layouts,
                         jobjectArray buffers, jlongArray made) {
  return making<lbp_results>(java, made, [&](lbp_results** results) {
    std::vector<lbp_tensor> inputs(java->GetArrayLength(layouts));
    for (jsize n = 0; n < jsize(inputs.size()); ++n) {
      const auto layout = static_cast<jlongArray>(java->GetObjectArrayElement(layouts, n));
      const jobject buffer = java->GetObjectArrayElement(buffers, n);
      const jsize rank = java->GetArrayLength(layout) - 1;
      jlong numbers[1 + LBP_MAX_RANK];
      java->GetLongArrayRegion(layout, 0, 1 + rank, numbers);
      inputs[n] = {java->GetDirectBufferAddress(buffer), int32_t(numbers[0]), rank, {}, nullptr};
      for (jsize dim = 0; dim < rank; ++dim) inputs[n].sizes[dim] = numbers[1 + dim];
      java->DeleteLocalRef(layout), java->DeleteLocalRef(buffer);
    }
    return lbp_call(held_by<lbp_context>(context), method ? text_of(java, method).c_str() : nullptr, inputs.data(),
                    int32_t(inputs.size()), results);
  });
}

METHOD(jint, resultCount)(JNIEnv*, jclass, jlong results) { return held_by<lbp_results>(results)->count; }

METHOD(jlongArray, resultLayout)(JNIEnv* java, jclass, jlong results, jint index) {
  const lbp_tensor& tensor = held_by<lbp_results>(results)->tensors[index];
  jlong numbers[1 + LBP_MAX_RANK] = {tensor.dtype};
  for (int32_t dim = 0; dim < tensor.rank; ++dim) numbers[1 + dim] = tensor.sizes[dim];
  const jlongArray layout = java->NewLongArray(1 + tensor.rank);
  if (layout) java->SetLongArrayRegion(layout, 0, 1 + tensor.rank, numbers);
  return layout;
}

METHOD(void, copyResult)(JNIEnv* java, jclass, jlong results, jint index, jobject buffer) {
  if (const jlong bytes = java->GetDirectBufferCapacity(buffer); bytes > 0)
    memcpy(java->GetDirectBufferAddress(buffer), held_by<lbp_results>(results)->tensors[index].data, bytes);
}

METHOD(jbyteArray, lastError)(JNIEnv* java, jclass) {
  const jsize length = jsize(strlen(lbp_last_error()));
  const jbyteArray bytes = java->NewByteArray(length);
  if (bytes) java->SetByteArrayRegion(bytes, 0, length, reinterpret_cast<const jbyte*>(lbp_last_error()));
  return bytes;
}

METHOD(void, resetContext)(JNIEnv*, jclass, jlong context) { lbp_reset(held_by<lbp_context>(context)); }
METHOD(void, cancelCalls)(JNIEnv*, jclass, jlong context) { lbp_cancel(held_by<lbp_context>(context)); }
METHOD(void, freeResults)(JNIEnv*, jclass, jlong results) { lbp_free_results(held_by<lbp_results>(results)); }
METHOD(void, freeContext)(JNIEnv*, jclass, jlong context) { lbp_free_context(held_by<lbp_context>(context)); }
METHOD(void, freePackage)(JNIEnv*, jclass, jlong package) { lbp_free(held_by<lbp_package>(package)); }
