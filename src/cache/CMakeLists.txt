kvkeep_library(cache
  SOURCES block_keys.cc block_pool.cc lru_policy.cc prompt_history.cc sequence.cc
  PUBLIC kvkeep_layout)
