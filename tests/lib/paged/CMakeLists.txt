kvkeep_test(paged LIBRARIES kvkeep_paged)
