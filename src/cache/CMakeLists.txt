kvkeep_library(cache
  SOURCES accounts.cc block_keys.cc block_pool.cc context_bound.cc drop_memo.cc drop_record.cc
          drop_schedule.cc learned_policy.cc left_behind.cc lru_policy.cc prompt_history.cc
          retention.cc reuse_model.cc runs.cc sequence.cc
  PUBLIC kvkeep_layout)
