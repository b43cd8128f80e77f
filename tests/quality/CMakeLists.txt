kvkeep_test(quality
  SOURCES assess_test.cc fit_test.cc loss_test.cc measure_test.cc toy_model.cc
  LIBRARIES kvkeep_quality)
