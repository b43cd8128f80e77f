kvkeep_test(policy LIBRARIES kvkeep_policy)
