kvkeep_test(plan LIBRARIES kvkeep_plan kvkeep_fakes)
