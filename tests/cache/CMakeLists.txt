kvkeep_test(cache
  SOURCES block_keys_test.cc block_pool_test.cc learned_policy_test.cc
          prompt_history_test.cc sequence_test.cc
  LIBRARIES kvkeep_cache kvkeep_fakes)
