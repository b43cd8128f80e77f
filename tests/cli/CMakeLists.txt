kvkeep_test(cli LIBRARIES kvkeep_cli)
