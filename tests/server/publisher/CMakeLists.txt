find_package(cppzmq REQUIRED)

kvkeep_test(publisher LIBRARIES kvkeep_publisher cppzmq)
