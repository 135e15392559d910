// Compiling makes millions of small objects, and takes less than half as long with mimalloc as with
// the C library's allocator. The sanitizers need their own.

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <mimalloc-new-delete.h>
#endif
