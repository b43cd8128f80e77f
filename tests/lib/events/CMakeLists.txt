kvkeep_test(events LIBRARIES kvkeep_fakes)
