/* Defines the BLAS and LAPACK symbols that motune's LD_PRELOAD library exports, under every name that BLAS libraries
 * give them.
 *
 * The ENTRY macro makes two functions for each name. The exported one only picks where to jump, and leaves its
 * arguments where the caller put them. A small call goes straight to the program's own BLAS. Any other goes to
 * `take_NAME`, which packs the arguments into a `struct request`, and lets dispatch.c choose between motune's kernels
 * and that BLAS.
 *
 * One name serves both 32-bit and 64-bit integers. Those passed by value are declared as 64 bits, of which a 32-bit
 * BLAS reads the lower half. The test for a small call reads only that half, which comes first in memory on every
 * supported CPU.
 *
 * Fortran passes a hidden length for each character argument after the other arguments, and callers in C often leave
 * those out. So the exported function does not declare the ones on the stack: its tail call would store them again,
 * into what may be the caller's variables. `take_NAME` forwards four more words, whatever they hold. */
#include "interposer.h"

#define LIST(...) __VA_ARGS__
#define LENGTHS size_t l1, size_t l2, size_t l3, size_t l4

/* `volume` is an expression that bounds the call's m n k. The variadic arguments initialise its request. */
#define ENTRY(name, prefix, suffix, parameters, arguments, volume, ...)                                                \
    static struct entry entry_##name = {#name, #prefix, #suffix, NULL};                                                \
    static __attribute__((noinline)) void take_##name(LIST parameters, LENGTHS) {                                      \
        void *caller = __builtin_return_address(0);                                                                    \
        const struct binding *blas = find_binding(&entry_##name, caller);                                              \
        const int bytes = blas->integer_bytes;                                                                         \
        struct execution execution = {.request = __VA_ARGS__, .blas = blas};                                           \
        for (bool passes = begin_execution(&execution, caller); passes; passes = continue_execution(&execution))       \
            ((void (*)(LIST parameters, LENGTHS))blas->routine)(LIST arguments, l1, l2, l3, l4);                       \
    }                                                                                                                  \
    __attribute__((visibility("default"))) void name parameters {                                                      \
        const struct binding *blas = known_binding(&entry_##name, __builtin_return_address(0));                        \
        const int bytes = 4;                                                                                           \
        void(*next) parameters = (void *)take_##name;                                                                  \
        if (blas && (volume) < small_volume) {                                                                         \
            count_small_call();                                                                                        \
            next = blas->routine;                                                                                      \
        }                                                                                                              \
        next arguments;                                                                                                \
    }

/* AT reads an integer argument that is passed by reference, and OF one that is passed by value. It is `bytes` wide. */
#define AT(pointer) load_integer(pointer, 0, bytes)
#define OF(value) (bytes == 8 ? (value) : (int32_t)(value))

static inline uint64_t product(uint64_t m, uint64_t n, uint64_t k) { return m * n * k; }

/* Returns an upper bound on m n k, for a routine in which k equals m or n. */
static inline uint64_t bound(uint64_t m, uint64_t n) { return m * n * (m > n ? m : n); }

/* The Fortran interface. Only potrf has so few arguments that a hidden character length arrives in a register. */

typedef const char *letter;
typedef void *ref;

static char upper(letter x) { return *x >= 'a' && *x <= 'z' ? *x - 'a' + 'A' : *x; }

#define FORTRAN_GEMM(name, prefix, suffix, type)                                                                       \
    ENTRY(name, prefix, suffix,                                                                                        \
          (letter ta, letter tb, ref m_, ref n_, ref k_, ref x, ref a, ref lda, ref b, ref ldb, ref y, ref c,          \
           ref ldc),                                                                                                   \
          (ta, tb, m_, n_, k_, x, a, lda, b, ldb, y, c, ldc), product(AT(m_), AT(n_), AT(k_)),                         \
          {GEMM, type, .transa = upper(ta), .transb = upper(tb), .m = AT(m_), .n = AT(n_), .k = AT(k_), .alpha = x,    \
           .beta = y, .operands = {{a, AT(lda)}, {b, AT(ldb)}, {c, AT(ldc)}}})

#define FORTRAN_SYRK(name, prefix, suffix, type)                                                                       \
    ENTRY(name, prefix, suffix,                                                                                        \
          (letter u, letter t, ref n_, ref k_, ref x, ref a, ref lda, ref y, ref c, ref ldc),                          \
          (u, t, n_, k_, x, a, lda, y, c, ldc), product(AT(n_), AT(n_), AT(k_)),                                       \
          {SYRK, type, .uplo = upper(u), .transa = upper(t), .n = AT(n_), .k = AT(k_), .alpha = x, .beta = y,          \
           .operands = {{a, AT(lda)}, [C] = {c, AT(ldc)}}})

#define FORTRAN_TRSM(name, prefix, suffix, type)                                                                       \
    ENTRY(name, prefix, suffix,                                                                                        \
          (letter s, letter u, letter t, letter d, ref m_, ref n_, ref x, ref a, ref lda, ref b, ref ldb),             \
          (s, u, t, d, m_, n_, x, a, lda, b, ldb), bound(AT(m_), AT(n_)),                                              \
          {TRSM, type, .side = upper(s), .uplo = upper(u), .transa = upper(t), .diag = upper(d), .m = AT(m_),          \
           .n = AT(n_), .alpha = x, .operands = {{a, AT(lda)}, {b, AT(ldb)}}})

#define FORTRAN_POTRF(name, prefix, suffix, type)                                                                      \
    ENTRY(name, prefix, suffix, (letter u, ref n_, ref a, ref lda, ref status, size_t length),                         \
          (u, n_, a, lda, status, length), bound(AT(n_), AT(n_)),                                                      \
          {POTRF, type, .uplo = upper(u), .n = AT(n_), .operands = {{a, AT(lda)}}, .info = status})

#define FORTRAN_GETRF(name, prefix, suffix, type)                                                                      \
    ENTRY(name, prefix, suffix, (ref m_, ref n_, ref a, ref lda, ref ipiv, ref status),                                \
          (m_, n_, a, lda, ipiv, status), bound(AT(m_), AT(n_)),                                                       \
          {GETRF, type, .m = AT(m_), .n = AT(n_), .operands = {{a, AT(lda)}}, .pivots = ipiv, .info = status})

#define FORTRAN_POSV(name, prefix, suffix, type)                                                                       \
    ENTRY(name, prefix, suffix, (letter u, ref n_, ref nrhs, ref a, ref lda, ref b, ref ldb, ref status),              \
          (u, n_, nrhs, a, lda, b, ldb, status), product(AT(n_), AT(n_), (uint64_t)AT(n_) + AT(nrhs)),                 \
          {POSV, type, .uplo = upper(u), .n = AT(n_), .k = AT(nrhs), .operands = {{a, AT(lda)}, {b, AT(ldb)}},         \
           .info = status})

#define FORTRAN_GESV(name, prefix, suffix, type)                                                                       \
    ENTRY(name, prefix, suffix, (ref n_, ref nrhs, ref a, ref lda, ref ipiv, ref b, ref ldb, ref status),              \
          (n_, nrhs, a, lda, ipiv, b, ldb, status), product(AT(n_), AT(n_), (uint64_t)AT(n_) + AT(nrhs)),              \
          {GESV, type, .n = AT(n_), .k = AT(nrhs), .operands = {{a, AT(lda)}, {b, AT(ldb)}}, .pivots = ipiv,           \
           .info = status})

/* The CBLAS interface. Its enums are converted to Fortran's letters, and an invalid one to '?', which no routine
 * accepts. */

enum { ROW_MAJOR = 101, COLUMN_MAJOR, FIRST_TRANS = 111, FIRST_UPLO = 121, FIRST_DIAG = 131, FIRST_SIDE = 141 };

static char transpose(unsigned x) { return x - FIRST_TRANS < 3 ? "NTC"[x - FIRST_TRANS] : '?'; }

static char triangle(unsigned x) { return x - FIRST_UPLO < 2 ? "UL"[x - FIRST_UPLO] : '?'; }

static char diagonal(unsigned x) { return x - FIRST_DIAG < 2 ? "NU"[x - FIRST_DIAG] : '?'; }

static char side_of(unsigned x) { return x - FIRST_SIDE < 2 ? "LR"[x - FIRST_SIDE] : '?'; }

/* Swaps the letters `first` and `second`, and leaves any other as it is. */
static char other(char x, char first, char second) { return x == first ? second : x == second ? first : x; }

/* Converts a CBLAS request to column-major terms. A row-major matrix is its own transpose in column-major order, so the
 * whole equation is transposed. An invalid layout makes the request invalid. */
static struct request in_layout(int layout, struct request x) {
    if (layout != ROW_MAJOR) {
        if (layout != COLUMN_MAJOR) x.transa = '?';
        return x;
    }
    struct request y = x;
    y.uplo = other(x.uplo, 'U', 'L');
    y.side = other(x.side, 'L', 'R');
    if (x.routine == SYRK) {
        y.transa = other(x.transa == 'C' ? 'T' : x.transa, 'N', 'T');
        return y;
    }
    y.m = x.n, y.n = x.m;
    if (x.routine == GEMM) {
        y.transa = x.transb, y.transb = x.transa;
        y.operands[A] = x.operands[B], y.operands[B] = x.operands[A];
    }
    return y;
}

/* A real scalar is passed by value, and a complex one by reference. */
#define SCALAR_SINGLE float
#define SCALAR_DOUBLE double
#define SCALAR_COMPLEX_SINGLE ref
#define SCALAR_COMPLEX_DOUBLE ref
#define ADDRESS(scalar) _Generic(scalar, ref: scalar, default: &scalar)

#define CBLAS_GEMM(name, prefix, suffix, type)                                                                         \
    ENTRY(name, prefix, suffix,                                                                                        \
          (int layout, int ta, int tb, int64_t m_, int64_t n_, int64_t k_, SCALAR_##type x, ref a, int64_t lda, ref b, \
           int64_t ldb, SCALAR_##type y, ref c, int64_t ldc),                                                          \
          (layout, ta, tb, m_, n_, k_, x, a, lda, b, ldb, y, c, ldc), product(OF(m_), OF(n_), OF(k_)),                 \
          in_layout(layout, (struct request){GEMM, type, .transa = transpose(ta), .transb = transpose(tb),             \
                                             .m = OF(m_), .n = OF(n_), .k = OF(k_), .alpha = ADDRESS(x),               \
                                             .beta = ADDRESS(y),                                                       \
                                             .operands = {{a, OF(lda)}, {b, OF(ldb)}, {c, OF(ldc)}}}))

#define CBLAS_SYRK(name, prefix, suffix, type)                                                                         \
    ENTRY(name, prefix, suffix,                                                                                        \
          (int layout, int u, int t, int64_t n_, int64_t k_, SCALAR_##type x, ref a, int64_t lda, SCALAR_##type y,     \
           ref c, int64_t ldc),                                                                                        \
          (layout, u, t, n_, k_, x, a, lda, y, c, ldc), product(OF(n_), OF(n_), OF(k_)),                               \
          in_layout(layout, (struct request){SYRK, type, .uplo = triangle(u), .transa = transpose(t), .n = OF(n_),     \
                                             .k = OF(k_), .alpha = &x, .beta = &y,                                     \
                                             .operands = {{a, OF(lda)}, [C] = {c, OF(ldc)}}}))

#define CBLAS_TRSM(name, prefix, suffix, type)                                                                         \
    ENTRY(name, prefix, suffix,                                                                                        \
          (int layout, int s, int u, int t, int d, int64_t m_, int64_t n_, SCALAR_##type x, ref a, int64_t lda, ref b, \
           int64_t ldb),                                                                                               \
          (layout, s, u, t, d, m_, n_, x, a, lda, b, ldb), bound(OF(m_), OF(n_)),                                      \
          in_layout(layout, (struct request){TRSM, type, .side = side_of(s), .uplo = triangle(u),                      \
                                             .transa = transpose(t), .diag = diagonal(d), .m = OF(m_), .n = OF(n_),    \
                                             .alpha = &x, .operands = {{a, OF(lda)}, {b, OF(ldb)}}}))

/* The exported names. OpenBLAS can add a suffix for 64-bit integers, and NumPy's and SciPy's wheels add a prefix. */

#define NAMED(DEFINE, prefix, routine, suffix, type) DEFINE(prefix##routine##suffix, prefix, suffix, type)

#define FORTRAN(DEFINE, routine, type)                                                                                 \
    NAMED(DEFINE, , routine, _, type)                                                                                  \
    NAMED(DEFINE, , routine, _64_, type)                                                                               \
    NAMED(DEFINE, scipy_, routine, _, type)                                                                            \
    NAMED(DEFINE, scipy_, routine, _64_, type)

#define CBLAS(DEFINE, routine, type)                                                                                   \
    NAMED(DEFINE, cblas_, routine, , type)                                                                             \
    NAMED(DEFINE, cblas_, routine, 64_, type)                                                                          \
    NAMED(DEFINE, scipy_cblas_, routine, , type)                                                                       \
    NAMED(DEFINE, scipy_cblas_, routine, 64_, type)

#define REAL(INTERFACE, DEFINE, routine) INTERFACE(DEFINE, s##routine, SINGLE) INTERFACE(DEFINE, d##routine, DOUBLE)

#define COMPLEX(INTERFACE, DEFINE, routine)                                                                            \
    INTERFACE(DEFINE, c##routine, COMPLEX_SINGLE) INTERFACE(DEFINE, z##routine, COMPLEX_DOUBLE)

REAL(FORTRAN, FORTRAN_GEMM, gemm)
REAL(FORTRAN, FORTRAN_SYRK, syrk)
REAL(FORTRAN, FORTRAN_TRSM, trsm)
REAL(FORTRAN, FORTRAN_POTRF, potrf)
REAL(FORTRAN, FORTRAN_GETRF, getrf)
REAL(FORTRAN, FORTRAN_POSV, posv)
REAL(FORTRAN, FORTRAN_GESV, gesv)
REAL(CBLAS, CBLAS_GEMM, gemm)
REAL(CBLAS, CBLAS_SYRK, syrk)
REAL(CBLAS, CBLAS_TRSM, trsm)
COMPLEX(FORTRAN, FORTRAN_GEMM, gemm)
COMPLEX(CBLAS, CBLAS_GEMM, gemm)
