// cclscope: turns a string literal in a kernel into a 32-bit key, and tells the runtime the string before `main`.
#ifndef CCLSCOPE_NAMES_H
#define CCLSCOPE_NAMES_H

#include "backend.h"
#include "loader.h"

namespace cclscope {
namespace detail {

// Eight characters of a literal, so that it can be passed as template arguments.
template <unsigned N>
CCLSCOPE_INLINE constexpr uint64_t pack(const char (&text)[N], unsigned first) {
  static_assert(N <= 65, "cclscope: a name has at most 64 bytes");
  uint64_t word = 0;
  for (unsigned i = 0; i < 8 && first + i < N; i++) word |= uint64_t(uint8_t(text[first + i])) << 8 * i;
  return word;
}

CCLSCOPE_INLINE constexpr uint64_t mix(uint64_t hash) { return hash; }
template <typename... Rest>
CCLSCOPE_INLINE constexpr uint64_t mix(uint64_t hash, uint64_t word, Rest... rest) {
  return mix((hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15u + 1, rest...);
}

template <const bool*>
struct Instantiate {};

template <uint64_t... Words>
struct Name {
  static constexpr uint32_t key = uint32_t(mix(0, Words..., uint64_t(0)) >> 32) | 1u << 31;

  static bool announce() {
    const uint64_t text[] = {Words..., 0};
    if (api()) api()->name(key, reinterpret_cast<const char*>(text));
    return true;
  }
  // Whoever needs this class complete also gets the initialiser of `announced`.
  static const bool announced;
  typedef Instantiate<&announced> Announced;
};
template <uint64_t... Words>
const bool Name<Words...>::announced = Name<Words...>::announce();

#if defined(__NVCC__)
// nvcc's host pass never sees the body of a device function. It does register the device variables that the body
// mentions, and for that it needs their types complete.
template <uint64_t... Words>
__device__ Name<Words...> anchor;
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
