kvkeep_test(base LIBRARIES kvkeep_base)
