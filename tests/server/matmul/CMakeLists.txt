kvkeep_test(matmul LIBRARIES kvkeep_matmul kvkeep_highway)
set_tests_properties(matmul PROPERTIES PROCESSORS 2) # Its threads spin at barriers.
