kvkeep_test(cache LIBRARIES kvkeep_cache kvkeep_fakes)
