kvkeep_test(layout LIBRARIES kvkeep_layout)
