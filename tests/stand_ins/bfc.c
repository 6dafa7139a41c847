/* Preloaded, this gives TensorFlow's BFC allocator on the CPU the options of one on a GPU.
 *
 * The allocator is the real one. Only the options of its constructor are changed: growth as
 * TF_FORCE_GPU_ALLOW_GROWTH says, and the fraction that the stand-in backend found in TensorFlow's
 * GPU options. It also refuses at once, where it would wait 10 s for memory to be freed.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* The start of tsl::BFCAllocator::Options. */
typedef struct { bool allow_growth, allow_retry, garbage_collection; double fragmentation; } Options;
typedef void Constructor(void *self, void *source, size_t limit, void *name, Options *options);

#define CONSTRUCTOR "_ZN3tsl12BFCAllocatorC1ESt10unique_ptrINS_12SubAllocatorESt14default_delete" \
    "IS2_EEmRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKNS0_7OptionsE"

Constructor construct __asm__(CONSTRUCTOR);

void construct(void *self, void *source, size_t limit, void *name, Options *options) {
    const char *growth = getenv("TF_FORCE_GPU_ALLOW_GROWTH");
    const char *fragmentation = getenv("STAND_IN_FRAGMENTATION");
    if (growth && fragmentation) {
        options->allow_growth = !strcmp(growth, "true");
        options->allow_retry = false;
        options->fragmentation = atof(fragmentation);
    }
    void *library = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
    ((Constructor *)dlsym(library, CONSTRUCTOR))(self, source, limit, name, options);
}
