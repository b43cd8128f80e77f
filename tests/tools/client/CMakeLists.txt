kvkeep_test(client LIBRARIES kvkeep_client)
