kvkeep_library(cache
  SOURCES block_keys.cc block_pool.cc lru_policy.cc prompt_history.cc sequence.cc
          context_bound.cc drop_memo.cc drop_record.cc drop_schedule.cc left_behind.cc
  PUBLIC kvkeep_layout)
