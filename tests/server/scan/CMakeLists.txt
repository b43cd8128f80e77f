kvkeep_test(scan LIBRARIES kvkeep_scan kvkeep_highway)
set_tests_properties(scan PROPERTIES PROCESSORS 2) # Its threads spin at barriers.
