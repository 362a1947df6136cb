// A mutex, without the time that <mutex> takes to compile.
#pragma once

#include <pthread.h>

namespace lb {

struct Mutex {
  pthread_mutex_t handle = PTHREAD_MUTEX_INITIALIZER;
};

class Lock {
 public:
  explicit Lock(Mutex& mutex) : mutex_(mutex) { pthread_mutex_lock(&mutex_.handle); }
  Lock(const Lock&) = delete;
  ~Lock() { pthread_mutex_unlock(&mutex_.handle); }

 private:
  Mutex& mutex_;
};

}  // namespace lb
