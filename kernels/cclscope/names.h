// cclscope: turns a string literal in a kernel into a 32-bit key, and tells the runtime the string before `main`.
#ifndef CCLSCOPE_NAMES_H
#define CCLSCOPE_NAMES_H

#include "backend.h"
#include "loader.h"

namespace cclscope {
namespace detail {

// Eight characters of a literal, so that it can be passed as template arguments.
template <unsigned N>
CCLSCOPE_INLINE constexpr uint64_t pack(const char (&text)[N], unsigned first, unsigned count = 8) {
  static_assert(N <= 65, "cclscope: a name has at most 64 bytes");
  return count == 0 || first >= N ? 0 : uint8_t(text[first]) | pack(text, first + 1, count - 1) << 8;
}

CCLSCOPE_INLINE constexpr uint64_t mix(uint64_t hash) { return hash; }
template <typename... Rest>
CCLSCOPE_INLINE constexpr uint64_t mix(uint64_t hash, uint64_t word, Rest... rest) {
  return mix((hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15u + 1, rest...);
}

// Whether this program or library has a probe with a name.
inline bool& has_names() {
  static bool has = false;
  return has;
}

template <const bool*>
struct Instantiate {};

template <uint64_t... Words>
struct Name {
  static constexpr uint32_t key = uint32_t(mix(0, Words..., uint64_t(0)) >> 32) | 1u << 31;

  static bool announce() {
    const uint64_t text[] = {Words..., 0};
    if (api()) api()->name(key, reinterpret_cast<const char*>(text));
    return has_names() = true;
  }
  // Whoever needs this class complete also gets the initialiser of `announced`.
  static const bool announced;
  typedef Instantiate<&announced> Announced;
};
template <uint64_t... Words>
const bool Name<Words...>::announced = Name<Words...>::announce();

// nvcc's host pass never sees the body of a device function. It does register the device variables and the kernels
// that the body mentions, and for that it needs their types complete. NCCL before 2.27 is C++11.
#if defined(__NVCC__) && __cplusplus >= 201402L
template <uint64_t... Words>
__device__ Name<Words...> anchor;
#elif defined(__NVCC__)
template <uint64_t... Words>
__global__ void anchor(Name<Words...>) {}
#endif

template <uint64_t... Words>
CCLSCOPE_INLINE uint32_t key() {
#if defined(__NVCC__)
  (void)&anchor<Words...>;
#endif
  return Name<Words...>::key;
}

}  // namespace detail
}  // namespace cclscope

#define CCLSCOPE_PACK_(text, first) ::cclscope::detail::pack(text, first), ::cclscope::detail::pack(text, first + 8)
#define CCLSCOPE_KEY_(text)                                                                             \
  ::cclscope::detail::key<CCLSCOPE_PACK_(text, 0), CCLSCOPE_PACK_(text, 16), CCLSCOPE_PACK_(text, 32), \
                          CCLSCOPE_PACK_(text, 48)>()
#endif
