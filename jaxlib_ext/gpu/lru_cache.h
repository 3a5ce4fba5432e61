#ifndef JAXLIB_EXT_GPU_LRU_CACHE_H_
#define JAXLIB_EXT_GPU_LRU_CACHE_H_

#include <algorithm>
#include <list>
#include <utility>

namespace jax_ext::gpu {

// Keeps the most recently used values. Searches linearly: for tens of entries.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // Returns the key's value, default-constructed if it is new.
  Value& operator[](const Key& key) {
    const auto found =
        std::find_if(entries_.begin(), entries_.end(),
                     [&](const auto& entry) { return entry.first == key; });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      if (entries_.size() == capacity_) entries_.pop_back();
      entries_.emplace_front(key, Value());
    }
    return entries_.front().second;
  }

 private:
  size_t capacity_;
  std::list<std::pair<Key, Value>> entries_;
};

}  // namespace jax_ext::gpu

#endif  // JAXLIB_EXT_GPU_LRU_CACHE_H_
