// What NVRTC gives a kernel without any header.
#define __device__ static
#define __forceinline__
#define __global__
#define __shared__
#define __align__(n)
#define __launch_bounds__(...)

typedef unsigned long long Word;
struct Index { unsigned x; };
extern "C" {
extern Index threadIdx, blockIdx;
const Word* mock_exchange(unsigned mask, Word value, int place);
void mock_barrier();
void mock_yield();
}

template <class T> static T min(T a, T b) { return b < a ? b : a; }
template <class T> static T max(T a, T b) { return a < b ? b : a; }

#define MATHS(name) \
    extern "C" float name##f(float); \
    extern "C" double name(double);
MATHS(sqrt) MATHS(floor) MATHS(ceil) MATHS(trunc) MATHS(rint) MATHS(fabs)
MATHS(exp) MATHS(exp2) MATHS(tanh)
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define __expf __builtin_expf
#define __logf __builtin_logf
#define __log2f __builtin_log2f
#define __sinf __builtin_sinf
#define __cosf __builtin_cosf
#define rsqrtf(x) (1 / sqrtf(x))

#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __clz(x) ((x) ? __builtin_clz(x) : 32)
#define __clzll(x) ((x) ? __builtin_clzll(x) : 64)
#define __brev(x) unsigned(__brevll(unsigned(x)) >> 32)
#define __mulhi(a, b) int((long long)(a) * (b) >> 32)
#define __umulhi(a, b) unsigned(Word(a) * (b) >> 32)
#define __mul64hi(a, b) (long long)((__int128)(a) * (b) >> 64)
#define __umul64hi(a, b) Word((unsigned __int128)(a) * (b) >> 64)
static inline Word __brevll(Word x) {
    Word r = 0;
    for (int k = 0; k < 64; k++) r = r << 1 | (x >> k & 1);
    return r;
}

template <class T, class F> static T saturated(F x) {
    const T least = T(-1) < 0 ? T(Word(1) << (8 * sizeof(T) - 1)) : 0, most = ~least;
    if (x != x) return sizeof(T) + sizeof(F) == 8 ? 0 : T(Word(1) << (8 * sizeof(T) - 1));
    return x <= F(least) ? least : x >= F(most) ? most : T(x);
}
#define __float2int_rz saturated<int>
#define __float2uint_rz saturated<unsigned>
#define __float2ll_rz saturated<long long>
#define __float2ull_rz saturated<Word>
#define __double2int_rz saturated<int>
#define __double2uint_rz saturated<unsigned>
#define __double2ll_rz saturated<long long>
#define __double2ull_rz saturated<Word>

// Each statement of PTX computes `r` from `a`, and perhaps `b`.
static const float b = 0;
#define asm(...) r = ptx<decltype(r)>(#__VA_ARGS__, a, b)
static unsigned narrowed(float value, bool brain) {
    if (!brain) return __builtin_bit_cast(unsigned short, _Float16(value));
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class R, class A> static R ptx(const char* text, A a, float b) {
    if (__builtin_strstr(text, "mov.b32")) return a;
    if (__builtin_strstr(text, "ex2.approx")) return exp2f(a);
    if (__builtin_strstr(text, "min.NaN.f32")) return a != a || a < b ? a : b;
    if (__builtin_strstr(text, "max.NaN.f32")) return a != a || a > b ? a : b;
    if (__builtin_strstr(text, "cvt.f32.f16"))
        return __builtin_bit_cast(_Float16, (unsigned short)a);
    const bool brain = __builtin_strstr(text, "cvt.rn.bf16");
    if (!brain && !__builtin_strstr(text, "cvt.rn.f16")) __builtin_trap();
    // Of a pair, the first source goes to the upper half.
    if (__builtin_strstr(text, "x2.f32 %0, %2, %1;"))
        return narrowed(b, brain) << 16 | narrowed(a, brain);
    if (__builtin_strstr(text, "x2.f32 %0, %1, 0f00000000;")) return narrowed(a, brain) << 16;
    if (__builtin_strstr(text, "x2")) __builtin_trap();
    return narrowed(a, brain);
}

#define ATOMIC(name, result) \
    template <class T> static T name(T* p, T v, T w = 0) { \
        mock_yield(); \
        const T old = *p; \
        return *p = result, old; \
    }
ATOMIC(atomicExch, v) ATOMIC(atomicCAS, old == v ? w : old) ATOMIC(atomicAdd, old + v)
ATOMIC(atomicMin, min(old, v)) ATOMIC(atomicMax, max(old, v))
ATOMIC(atomicAnd, old & v) ATOMIC(atomicOr, old | v) ATOMIC(atomicXor, old ^ v)
#define __threadfence mock_yield
#define __threadfence_block mock_yield

// Lanes must meet at the very same operation, which `__COUNTER__` tells.
template <class T> static T shuffle(int place, unsigned mask, T v, unsigned lane) {
    Word word = 0;
    __builtin_memcpy(&word, &v, sizeof v);
    __builtin_memcpy(&v, mock_exchange(mask, word, place) + lane % 32, sizeof v);
    return v;
}
template <class T, class F> static T fold(int place, unsigned mask, T v, F combine) {
    const Word* all = mock_exchange(mask, v, place);
    v = all[__ffs(mask) - 1];
    while (mask &= mask - 1) v = combine(v, T(all[__ffs(mask) - 1]));
    return v;
}
#define __shfl_sync(...) shuffle(__COUNTER__, __VA_ARGS__)
#define __shfl_xor_sync(mask, v, m) __shfl_sync(mask, v, threadIdx.x ^ m)
#define FOLD(mask, v, both) fold(__COUNTER__, mask, v, [](auto a, auto b) { return both; })
#define __reduce_add_sync(mask, v) FOLD(mask, v, unsigned(a) + b)
#define __reduce_min_sync(mask, v) FOLD(mask, v, min(a, b))
#define __reduce_max_sync(mask, v) FOLD(mask, v, max(a, b))
#define __ballot_sync(mask, vote) FOLD(mask, unsigned(bool(vote)) << threadIdx.x % 32, a | b)
#define __any_sync(mask, vote) (__ballot_sync(mask, vote) != 0)
#define __syncwarp(mask) mock_exchange(mask, 0, __COUNTER__)
#define __syncthreads mock_barrier
