kvkeep_test(plan
  SOURCES config_test.cc hostile_config_test.cc module_patterns_test.cc plan_test.cc
  LIBRARIES kvkeep_plan kvkeep_fakes)
