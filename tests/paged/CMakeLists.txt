kvkeep_test(paged
  SOURCES paged_cache_test.cc paged_constants_test.cc paged_overflow_test.cc paged_tiers_test.cc
  LIBRARIES kvkeep_paged)
