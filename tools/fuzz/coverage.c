/* libFuzzer reads Clang's coverage counters but not GCC's callback, so this turns one into the other. */
#include <stdint.h>

enum { EDGES = 1 << 16 };

const uintptr_t ferrule_edge_count = EDGES;
uint8_t ferrule_edges[EDGES];
uintptr_t ferrule_edge_table[2 * EDGES];

void __sanitizer_cov_trace_pc(void) {
    uintptr_t caller = (uintptr_t)__builtin_return_address(0);
    ferrule_edges[(caller * 0x9E3779B97F4A7C15u) >> 48]++;
}
