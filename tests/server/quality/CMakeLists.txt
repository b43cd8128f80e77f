kvkeep_test(quality LIBRARIES kvkeep_quality)
