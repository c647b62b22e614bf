"""Which of the compiled instruction sets this processor and operating system can run."""

cdef extern from *:
    """
    #ifdef __x86_64__
    #define HAS(feature) __builtin_cpu_supports(#feature)
    #else
    #define HAS(feature) 0
    #endif
    #define HAS_AVX2 (HAS(avx2) && HAS(fma) && HAS(bmi) && HAS(bmi2) && HAS(popcnt))
    #define HAS_AVX512 (HAS_AVX2 && HAS(avx512f) && HAS(avx512dq) && HAS(avx512bw) && HAS(avx512vl))
    """
    const bint HAS_AVX2, HAS_AVX512


def instruction_sets():
    """The usable sets, slowest first."""
    return ["baseline"] + (["avx2"] if HAS_AVX2 else []) + (["avx512"] if HAS_AVX512 else [])
