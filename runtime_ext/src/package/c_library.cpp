// liblatebind.so, which runs any package.
#include "package/c_api.h"
#include "package/loaded_code.h"
